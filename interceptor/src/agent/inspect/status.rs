//! The agent's state, for `interceptor status` and for the gauges.

use std::{collections::BTreeSet, sync::Arc};

use super::Inspector;
use crate::{
    agent::supervisor,
    broker::{Assignment, Entry, Lease},
    formats::report::{Mode, Status},
    kernel::boot_block,
    model::Pod,
    policy::Decision,
    support::clock,
};

impl Inspector {
    /// What `interceptor status` shows of this agent.
    pub(super) fn status(&self) -> Status {
        let entries = self.roster().select(|pod| !pod.finished);
        let leases = self.roster().cache.leases();
        let duty = self.duty.now();
        let waiting_for = self.outstanding();
        let errors: BTreeSet<_> = leases.iter().filter_map(Lease::trouble).collect();
        let lifetimes = leases
            .iter()
            .filter_map(Lease::expiry)
            .map(|expiry| clock::until(expiry).as_secs());
        let uses_imdsv1 = |entry: &Entry| {
            self.broker
                .records
                .read(entry.pod.cgroup_uid(), |history| history.used_imdsv1)
                == Some(true)
        };
        let label_warning = duty
            .intent
            .as_ref()
            .and_then(|intent| intent.warning())
            .map(String::from);
        let mut warnings = self.flags.warnings();
        warnings.extend(label_warning);
        warnings.extend(self.early_host_network_warning());
        warnings.extend(self.cut_off_add_ons_warning());
        warnings.extend(self.imdsv1_warning());
        warnings.extend(self.roster().cache.source().warning());
        warnings.extend(self.checkpoints.fault.get());
        warnings.extend(self.record.key_fault.get());
        warnings.extend(self.record.inventory_fault.get());
        if self.flags.takeover_label.is_some() && !self.observer.sees_previous_tool() {
            warnings.push("no kube2iam or kiam agent listens on this node, so in standby its pods have the node's role".into());
        }
        if self.mode() == Mode::Standby && boot_block::is_installed() {
            warnings.push("a boot guard keeps pods from the metadata address, though this agent serves none: take it out of the node's image or user data, and reboot".into());
        }
        warnings.extend(self.broker.resolver.static_pods.warning.get());
        warnings.extend(self.broker.containers.warning.get());
        let ingress = self.datapath.ingress();
        let wire_faults = self.datapath.wire_faults();
        warnings.extend(wire_faults.iter().filter_map(|(uid, why)| {
            Some(format!("{}: {why}", self.roster().get(uid)?.pod.title()))
        }));
        Status {
            node: self.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            mode: self.mode(),
            hooks: !duty.hooks_fail() && !duty.host_listener_fails(),
            ready: waiting_for.is_empty(),
            waiting_for,
            watches: self.watch_health(),
            pods: entries.len(),
            namespaces: self.roster().known_namespaces().len(),
            pods_served: entries.iter().filter(|entry| entry.is_served()).count(),
            sessions: leases.iter().filter(|lease| !lease.has_no_role()).count(),
            lowest_lifetime_seconds: lifetimes.min(),
            session_errors: errors.into_iter().collect(),
            refused_pods: titles(&entries, |entry| {
                entry
                    .assignments()
                    .any(|(_, assignment)| is_refused(assignment))
            }),
            imdsv1_pods: titles(&entries, uses_imdsv1),
            node_role_pods: titles(&entries, |entry| {
                entry.exemption().is_some() && !self.metadata.is_made_up()
            }),
            refuses_imdsv1: Some(
                self.mode() != Mode::Standby && self.admission.requires_tokens() != Some(false),
            ),
            metadata_options: self.instance.known(),
            boot_gap: self.boot_gap(),
            boot_guard_fault: self.datapath.boot_guard_fault.get(),
            unguarded_pods: self.unguarded_pods(),
            listeners: ingress
                .as_ref()
                .map_or(0, |ingress| ingress.listeners.count()),
            wires: ingress.as_ref().map_or(0, |ingress| ingress.wires.count()),
            wires_missing: wire_faults.len(),
            runtime_unreachable: self.broker.containers.warning.get().is_some(),
            kernel: self.datapath.kernel.maps.counters(),
            uplinks: self.datapath.guarded_uplinks(),
            rules: self.rules.health(),
            audit: self.flags.audit,
            uses_server: self.roster().policy.delegate,
            blocked_host_cgroups: self.observer.blocked_host_cgroups().into_iter().collect(),
            crashes: supervisor::crashes().unwrap_or_default(),
            warnings,
        }
    }

    fn imdsv1_warning(&self) -> Option<String> {
        let serves_more =
            self.instance.known()?.requires_tokens && !self.admission.requires_tokens()?;
        serves_more.then(|| {
            "the instance requires IMDSv2, and with requireImdsv2=false pods are served without it".into()
        })
    }

    /// The UIDs of the pods that get their role by the wire.
    pub(super) fn wired_pods(&self) -> BTreeSet<String> {
        let uses_wire = |entry: &&Arc<Entry>| {
            let uid = entry.pod.cgroup_uid();
            let has_called =
                self.broker.records.read(uid, |history| history.used_wire) == Some(true);
            self.datapath.has_wire(uid)
                && entry.refusal_on_wire.is_none()
                && (has_called || entry.pod.sandbox().is_some())
        };
        let entries = self.roster().select(Pod::needs_wire);
        entries
            .iter()
            .filter(uses_wire)
            .map(|entry| entry.pod.cgroup_uid().into())
            .collect()
    }
}

/// The `wanted` pods as `namespace/name`, sorted.
fn titles(entries: &[Arc<Entry>], wanted: impl Fn(&Entry) -> bool) -> Vec<String> {
    let titles: BTreeSet<_> = entries
        .iter()
        .filter(|entry| wanted(entry))
        .map(|entry| entry.pod.title())
        .collect();
    titles.into_iter().collect()
}

/// By our own policy, or by the server's.
fn is_refused(assignment: &Assignment) -> bool {
    matches!(assignment.decision, Decision::Refused(_))
        || assignment.leased().is_some_and(Lease::is_refused)
}
