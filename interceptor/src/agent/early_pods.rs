//! The pods that ran before a node's first guard: on a new node, after a reboot, or at a first install.
//!
//! Each may hold the node's credentials. Some are add-ons, which the node cannot do without.

use std::collections::BTreeSet;

use anyhow::Result;

use super::ledger::Ledger;
use crate::{
    formats::ledger::{EarlyPod, Entries, FirstGuard},
    identity::Callers,
    kernel::{Pins, boot_block, rules},
    policy::Platform,
    settings::AgentFlags,
};

/// Begins the record, if this agent is to guard a node that has no hooks.
pub fn note_first(flags: &AgentFlags, ledger: &Ledger, callers: &Callers) -> Result<()> {
    if flags.may_stand_by() || Pins::at(&flags.on_node.bpf_mount)?.has_hooks() {
        return Ok(());
    }
    let mut first_guard = FirstGuard {
        // The recipes of 0.2.0, which nodes' images may still have, add routing rules.
        had_boot_guard: boot_block::is_installed() || rules::are_installed().unwrap_or(false),
        ..FirstGuard::default()
    };
    add_running(&mut first_guard, callers);
    ledger.edit(|entries| entries.first_guard = Some(first_guard));
    Ok(())
}

/// Ends the record, now that the node is active.
pub fn note_last(ledger: &Ledger, callers: &Callers) {
    edit(ledger, |first_guard| {
        if !std::mem::replace(&mut first_guard.is_up, true) {
            add_running(first_guard, callers);
        }
    });
}

/// Notes that an administrator knows of them.
pub fn acknowledge(ledger: &Ledger) {
    edit(ledger, |first_guard| first_guard.is_acknowledged = true);
}

/// Notes what this agent's settings say of add-ons, so that no later agent spares them again.
pub fn note_decision(flags: &AgentFlags, ledger: &Ledger) {
    edit(ledger, |first_guard| {
        first_guard.are_add_ons_decided |= decides_add_ons(flags)
    });
}

/// The UIDs of those that keep the node's role if they are add-ons, until an administrator decides.
pub fn spared(flags: &AgentFlags, entries: &Entries) -> Option<BTreeSet<String>> {
    let first_guard = entries.first_guard.as_ref()?;
    let is_decided = first_guard.are_add_ons_decided || decides_add_ons(flags);
    (!is_decided).then(|| {
        first_guard
            .unguarded()
            .map(|(uid, _)| uid.clone())
            .collect()
    })
}

fn decides_add_ons(flags: &AgentFlags) -> bool {
    let mut accepted = flags.common.accept_loss.iter();
    flags.common.policy.platform.is_some() || accepted.any(|loss| loss.covers(Platform::SYSTEM))
}

fn edit(ledger: &Ledger, edit: impl FnOnce(&mut FirstGuard)) {
    ledger.edit(|entries| {
        if let Some(first_guard) = &mut entries.first_guard {
            edit(first_guard);
        }
    });
}

fn add_running(first_guard: &mut FirstGuard, callers: &Callers) {
    for (pod, _) in callers.pods() {
        if let Some(started) = callers.start_of(&pod) {
            let host_network = callers.is_on_host_network(&pod);
            let early = EarlyPod {
                started,
                host_network,
            };
            first_guard.early_pods.entry(pod.uid).or_insert(early);
        }
    }
}
