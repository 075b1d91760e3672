//! This node's workloads: what each has called, what it gets, and what it would need.

use std::collections::BTreeMap;

use clap::ValueEnum;

use super::Inspector;
use crate::{
    broker::{Lease, usage},
    formats::{
        inventory::{Calls, Inventory, Workload},
        report::Mode,
    },
    model::Pod,
    policy::{self, Decision, OwnDecision, ROLES},
};

impl Inspector {
    /// Those that run, and those that have called and gone.
    pub(super) async fn inventory(&self) -> Inventory {
        let nodes_role = self.metadata.nodes_role().await.unwrap_or_default();
        let remembered = self.broker.usage.all().into_iter();
        let mut workloads: BTreeMap<_, _> = remembered
            .map(|(pod, calls)| (usage::key_of(&pod), (pod, calls, 0)))
            .collect();
        let is_agent = |pod: &Pod| self.flags.on_node.run_dir().socket_of(&pod.uid).exists();
        let running = self.roster().select(|pod| !pod.finished);
        for entry in running.iter().filter(|entry| !is_agent(&entry.pod)) {
            let (pod, _, count) = workloads.entry(entry.workload_key.clone()).or_default();
            pod.clone_from(&entry.pod);
            *count += 1;
        }
        let describe = |(pod, calls, pods)| Workload {
            pods,
            ..self.describe(&pod, calls, &nodes_role)
        };
        Inventory {
            workloads: workloads.into_values().map(describe).collect(),
            blocked_host_cgroups: self.observer.blocked_host_cgroups(),
            coverage: [(self.node.clone(), self.broker.usage.coverage.lock().clone())].into(),
            unseen_calls: self.datapath.kernel.maps.counters().unseen,
        }
    }

    fn describe(&self, pod: &Pod, calls: Calls, nodes_role: &str) -> Workload {
        let roster = self.roster();
        let policy = &roster.policy;
        let (decisions, metadata, named) = roster.with_facts(pod, |facts| {
            let named = policy
                .asked_role(facts, None)
                .ok()
                .flatten()
                .filter(|(_, rule)| rule.is_none());
            (
                policy.own_decisions(facts),
                policy.matched(facts).metadata(),
                named.map(|(role, _)| role),
            )
        });
        let holds =
            |wanted: fn(&Decision) -> bool| decisions.iter().any(|own| wanted(&own.decision));
        let is_exempt = holds(|decision| matches!(decision, Decision::Exempt(_)));
        let from_server = roster
            .get(pod.cgroup_uid())
            .and_then(|entry| entry.leases().find_map(Lease::session))
            .filter(|_| policy.delegate);
        let has_session = from_server.is_some() || holds(|decision| decision.role().is_some());
        let would_get = from_server.filter(|_| decisions.len() == 1).map_or_else(
            || OwnDecision::tell(&decisions),
            |session| session.role.to_string(),
        );
        let fetched: Vec<_> = calls
            .keys()
            .filter_map(|item| item.strip_prefix(ROLES)?.strip_prefix('/'))
            .collect();
        let uses_node_role = usage::fetch_node_role(&calls, nodes_role);

        let mut workload = Workload {
            namespace: pod.namespace.clone(),
            workload: pod.workload(),
            service_account: pod.service_account.clone(),
            label: pod.app_label.clone(),
            is_static: pod.mirror_of.is_some(),
            nodes: [self.node.clone()].into(),
            refusal: OwnDecision::refusal(&decisions).map(|refusal| refusal.cause()),
            has_role: has_session || policy.names_a_role(pod),
            lacks_role: named
                .filter(|role| {
                    !has_session && !is_exempt && fetched.iter().any(|name| role.is_called(name))
                })
                .map(|role| role.relative_to(policy.base()).into()),
            last_call: calls.values().map(|called| called.last).max(),
            uses_node_role,
            is_exempt,
            is_denied: roster.with_facts(pod, |facts| policy.matched(facts).denial().is_some()),
            ..Workload::default()
        };
        workload.roles_now = match self.mode() {
            Mode::Standby if uses_node_role => [Decision::NODE_ROLE.into()].into(),
            Mode::Standby => fetched.iter().map(|&name| name.into()).collect(),
            _ => [would_get.clone()].into(),
        };
        let for_all = self.flags.imds.allow_list();
        for item in calls.keys() {
            let path = usage::metadata_path(item);
            let is_answered = match &path {
                Some(path) => metadata.upstream_path(path).is_some(),
                None => has_session || !item.starts_with(ROLES),
            };
            if !is_answered && !is_exempt {
                workload.would_fail.insert(item.clone());
            }
            if path.is_none_or(|path| for_all.upstream_path(&path).is_some()) {
                continue;
            }
            match policy::secret(&item.to_lowercase()).and_then(|secret| secret.to_possible_value())
            {
                Some(secret) => workload.node_secrets.insert(secret.get_name().into()),
                None => workload.metadata.insert(item.clone()),
            };
        }
        Workload {
            would_get,
            calls,
            ..workload
        }
    }
}
