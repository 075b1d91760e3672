//! What pods could get before the node was guarded, and what they could after a reboot.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::Inspector;
use crate::{
    agent::datapath::boot_guard,
    broker::Entry,
    formats::{boot::BootGap, ledger::EarlyPod, report::Mode},
    policy::{Platform, Policy, ROLES},
};

impl Inspector {
    /// Whether pods could reach the node's role after the next boot.
    pub(super) fn boot_gap(&self) -> BootGap {
        let has_hand_made_guard = self.ledger.read(|entries| {
            let first_guard = entries.first_guard.as_ref();
            first_guard.is_some_and(|first_guard| first_guard.had_boot_guard)
        }) && self.datapath.boot_guard_fault.get().is_some();
        match self.instance.known() {
            Some(options) if !options.leave_gap() => BootGap::None,
            _ if boot_guard::is_in_place() || has_hand_made_guard => BootGap::Guarded,
            Some(_) => BootGap::Open,
            None => BootGap::Unknown,
        }
    }

    /// Those with their own network that could reach the node's role before the guard.
    pub(super) fn unguarded_pods(&self) -> Vec<String> {
        let has_gap = self
            .instance
            .known()
            .is_none_or(|options| options.leave_gap());
        self.early_pods(|entry| has_gap && !entry.pod.host_network)
    }

    /// Nothing can guard a hostNetwork pod before the agent runs, and every node has some, so this only warns.
    pub(super) fn early_host_network_warning(&self) -> Option<String> {
        let pods = self
            .early_pods(|entry| entry.pod.host_network && entry.pod.namespace != Platform::SYSTEM);
        (!pods.is_empty()).then(|| {
            format!(
                "these hostNetwork pods started before the guard, and may hold the node's credentials: {}",
                pods.join(", ")
            )
        })
    }

    /// What the probe waits for while an add-on has the node's role only because nobody has decided.
    pub(super) fn spared_add_ons(&self) -> Option<(String, String)> {
        let sparing = Policy::sparing();
        let running = self.roster().select(|pod| !pod.finished).into_iter();
        let spared = titles(running.filter(|entry| entry.exemption() == Some(&sparing)));
        (!spared.is_empty()).then(|| {
            let why = format!(
                "these add-ons keep the node's role only until they restart: {}. \
                 Upgrade the release with --set platform=eks or --set platform=kops, or list them in `exempt`. \
                 To cut them off instead, --set 'acceptLoss={{{}}}'",
                spared.join(", "),
                Platform::SYSTEM
            );
            ("platform".into(), why)
        })
    }

    /// An add-on that starts after the guard is not spared, and the node may not work without it.
    pub(super) fn cut_off_add_ons_warning(&self) -> Option<String> {
        let add_ons = self
            .roster()
            .select(|pod| !pod.finished && Platform::any_has(pod));
        let cut_off = titles(add_ons.into_iter().filter(|entry| {
            let has_asked = self.broker.usage.of(entry).contains_key(ROLES);
            let is_decided = entry.exemption().is_some() || entry.denial().is_some();
            has_asked && !is_decided && !entry.is_served()
        }));
        (!cut_off.is_empty() && self.mode() == Mode::Active).then(|| {
            format!(
                "these add-ons ask for credentials, and get none: {}. Set the `platform` that has them, list them in `exempt`, or give them roles",
                cut_off.join(", ")
            )
        })
    }

    /// Pods from before the release was installed are no news to anyone.
    fn early_pods(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<String> {
        // The API server cuts its times down to whole seconds.
        let installed = self
            .rules
            .installed()
            .map(|second| second + Duration::from_secs(1));
        let is_news = |pod: &EarlyPod| installed.is_none_or(|installed| pod.started > installed);
        let uids: Vec<_> = self.ledger.read(|entries| {
            let first_guard = entries
                .first_guard
                .iter()
                .filter(|first| !first.is_acknowledged);
            let unguarded = first_guard.flat_map(|first| first.unguarded());
            unguarded
                .filter(|(_, pod)| is_news(pod))
                .map(|(uid, _)| uid.clone())
                .collect()
        });
        let entries = uids.iter().filter_map(|uid| self.roster().get(uid));
        titles(entries.filter(|entry| {
            let is_agent = self
                .flags
                .on_node
                .run_dir()
                .socket_of(&entry.pod.uid)
                .exists();
            !entry.pod.finished && entry.exemption().is_none() && !is_agent && is_wanted(entry)
        }))
    }
}

fn titles(entries: impl Iterator<Item = Arc<Entry>>) -> Vec<String> {
    let titles: BTreeSet<_> = entries.map(|entry| entry.pod.title()).collect();
    titles.into_iter().collect()
}
