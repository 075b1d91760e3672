//! Puts the calls that were answered so far before this agent's settings, to see who would be refused.

use std::collections::HashMap;

use super::predecessor::Account;
use crate::{
    agent::checkpoint,
    broker::{Entry, Roster, usage},
    formats::{
        Cause,
        inventory::{Called, Workload},
        report::Mode,
    },
    gate::Loss,
    imds::{Admission, Habits},
    settings::{AgentFlags, CommonFlags},
};

/// Never called. A new flag does not compile until it is said here how the gate sees what it takes away.
#[expect(dead_code, reason = "the compiler is its only reader")]
fn every_flag_is_gated(flags: &AgentFlags) {
    let AgentFlags {
        // The replay below, by way of `Admission`.
        imds: _,
        // `Gate::losses` decides about each served pod with these, and tries its session.
        common:
            CommonFlags {
                policy: _,
                rules_config_map: _,
                rule_sources: _,
                aws: _,
                ..
            },
        web_identity: _,
        server_directory: _,
        server_token: _,
        server_ca: _,
        server_name: _,
        // `Datapath::host_losses`.
        host_cgroup: _,
        runtime_socket: _,
        kubelet_dir: _,
        // `Gate::losses_without_wire`.
        wire: _,
        // `Proofs::of_opening`, and the proof of a takeover.
        audit: _,
        takeover_label: _,
        // With a wrong one, the agent is never listed, or fails its test call and gives the node back.
        node: _,
        on_node: _,
        listener_port: _,
        kubepods: _,
        // These refuse no call.
        host_ip: _,
        uplink_guard: _,
        pod_logs: _,
        inherited_address: _,
        startup_taint: _,
        startup_spread: _,
        supervise: _,
        hang_timeout: _,
    } = flags;
}

/// What the node's pods have asked for and got, by the word of the agent on duty.
pub struct PastCalls<'a> {
    account: &'a Account,
    /// By [`Entry::workload_key`].
    workloads: HashMap<String, &'a Workload>,
    was_imdsv1_refused: bool,
    real_service_requires_tokens: bool,
}

impl<'a> PastCalls<'a> {
    /// Reads nothing but the `account`, unless that is of a release which says less.
    pub fn new(
        account: &'a Account,
        flags: &AgentFlags,
        real_service_requires_tokens: bool,
    ) -> Self {
        let keyed = |workload: &'a Workload| {
            let Workload {
                namespace,
                service_account,
                workload: name,
                ..
            } = workload;
            (usage::key(namespace, service_account, name), workload)
        };
        let has_refused_one = || {
            let histories = checkpoint::histories(&flags.on_node.run_dir());
            let mut groups = histories.iter().flat_map(|history| &history.groups);
            groups.any(|group| group.finding.cause == Cause::TokenRequired)
        };
        Self {
            account,
            workloads: account.inventory.workloads.iter().map(keyed).collect(),
            was_imdsv1_refused: account
                .status
                .refuses_imdsv1
                .unwrap_or_else(has_refused_one),
            real_service_requires_tokens,
        }
    }

    /// Whether the real service has given this pod's workload the node's credentials.
    pub fn used_node_role(&self, entry: &Entry) -> bool {
        let workload = self.workloads.get(&entry.workload_key);
        workload.is_some_and(|workload| workload.uses_node_role)
    }

    /// The running pods that would be refused something which they get now.
    pub fn losses(&self, roster: &Roster, admission: &Admission) -> Vec<Loss> {
        let is_takeover = self.account.status.mode == Mode::Standby;
        let running = roster.select(|pod| !pod.finished).into_iter();
        running
            .filter(|entry| entry.denial().is_none())
            // On an open node any pod can call, and only one that is to have a role may hold it open.
            .filter(|entry| !is_takeover || entry.is_served())
            .filter_map(|entry| {
                let cause = admission.objection(&entry, &self.habits(&entry)?)?;
                Some(Loss::of_pod(entry, cause))
            })
            .collect()
    }

    fn habits(&self, entry: &Entry) -> Option<Habits> {
        let Account {
            status, serving, ..
        } = self.account;
        let workload = self.workloads.get(&entry.workload_key)?;
        let answered = || {
            let calls = workload.calls.iter();
            calls.filter(|(item, _)| !workload.is_denied && !workload.would_fail.contains(*item))
        };
        let was_answered_without_token = |called: &Called| {
            let was_refused = if called.real_service {
                self.real_service_requires_tokens
            } else {
                self.was_imdsv1_refused
            };
            called.imdsv1 && !was_refused
        };
        Some(Habits {
            paths: answered()
                .filter_map(|(item, _)| usage::metadata_path(item))
                .collect(),
            // The workload's record outlasts the pods that made it, and the pod's does not.
            uses_imdsv1: status.imdsv1_pods.contains(&entry.pod.title())
                && answered().any(|(_, called)| was_answered_without_token(called)),
            requests_per_second: serving
                .rates
                .get(entry.pod.cgroup_uid())
                .copied()
                .unwrap_or(0),
        })
    }
}
