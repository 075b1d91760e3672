//! This node's workloads: what each has called, what it gets, and what it would need.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use clap::ValueEnum;

use super::Inspector;
use crate::{
    aws::REDISCOVERY,
    broker::{Lease, usage},
    formats::{
        Route,
        inventory::{Calls, CredentialSource, Inventory, StsAnswer, Workload},
        report::Mode,
    },
    model::Pod,
    policy::{self, Decision, OwnDecision, Platform, ROLES},
};

impl Inspector {
    /// Those that run, and those that have called and gone.
    pub(super) async fn inventory(&self) -> Inventory {
        let nodes_role = self
            .metadata
            .nodes_role(REDISCOVERY)
            .await
            .unwrap_or_default();
        let remembered = self.broker.usage.all().into_iter();
        let mut workloads: BTreeMap<_, _> = remembered
            .map(|(pod, calls)| (usage::key_of(&pod), (pod, calls, Vec::new())))
            .collect();
        let is_agent = |pod: &Pod| self.flags.on_node.run_dir().socket_of(&pod.uid).exists();
        let running = self.roster().select(|pod| !pod.finished);
        for entry in running.iter().filter(|entry| !is_agent(&entry.pod)) {
            let (pod, _, pods) = workloads.entry(entry.workload_key.clone()).or_default();
            pod.clone_from(&entry.pod);
            pods.push(entry.pod.clone());
        }
        let early = self.early_add_ons();
        let server = self.server_of_address();
        let describe = |(last, calls, running): (Pod, Calls, Vec<Arc<Pod>>)| {
            let mut workload = self.describe(&last, calls, &nodes_role);
            workload.sources = sources(&workload, &last, &running, server);
            self.add_running(&mut workload, &running, &early);
            workload
        };
        Inventory {
            workloads: workloads.into_values().map(describe).collect(),
            blocked_host_cgroups: self.observer.blocked_host_cgroups(),
            coverage: [(self.node.clone(), self.broker.usage.coverage.lock().clone())].into(),
            unseen_calls: self.datapath.kernel.maps.counters().unseen,
            base_role_arn: self.roster().policy.base().map(|base| base.as_str().into()),
            ..Inventory::default()
        }
    }

    /// The UIDs of the pods that may be add-ons, and started before the record did.
    fn early_add_ons(&self) -> HashSet<String> {
        let callers = &self.datapath.kernel.callers;
        let since = self.broker.usage.coverage.lock().since;
        let may_be_add_on = |pod: &Pod| pod.namespace == Platform::SYSTEM || Platform::any_has(pod);
        let mut pods = callers.pods();
        pods.retain(|(cgroup, _)| {
            self.roster()
                .get(&cgroup.uid)
                .is_some_and(|entry| may_be_add_on(&entry.pod))
                && callers.start_of(cgroup) < since
        });
        pods.into_iter().map(|(cgroup, _)| cgroup.uid).collect()
    }

    /// Adds what differs from pod to pod.
    fn add_running(&self, workload: &mut Workload, running: &[Arc<Pod>], early: &HashSet<String>) {
        if running.is_empty() {
            return;
        }
        workload.pods = running.len();
        let entries = running
            .iter()
            .filter_map(|pod| self.roster().get(pod.cgroup_uid()));
        workload.sts_answer = entries
            .filter_map(|entry| entry.leases().filter_map(sts_answer).max())
            .max();
        workload.still_calls = running
            .iter()
            .any(|pod| pod.brings_credentials() && self.has_asked_for_role(pod));
        workload.start_unseen = workload.sources == [CredentialSource::None].into()
            && running.iter().all(|pod| early.contains(pod.cgroup_uid()))
            && !(workload.has_role || workload.is_exempt || workload.is_denied);
    }

    fn has_asked_for_role(&self, pod: &Pod) -> bool {
        let has_asked = self.broker.records.read(pod.cgroup_uid(), |history| {
            history
                .groups
                .iter()
                .any(|calls| matches!(calls.route, Route::RoleName | Route::Credentials))
        });
        has_asked == Some(true)
    }

    /// Who answers pods at the metadata address.
    fn server_of_address(&self) -> CredentialSource {
        match self.mode() {
            Mode::Standby if self.observer.sees_previous_tool() => CredentialSource::PreviousTool,
            Mode::Standby => CredentialSource::Node,
            Mode::Draining | Mode::Active => CredentialSource::Interceptor,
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
            rules: decisions
                .iter()
                .filter(|own| own.decision.role().is_some())
                .filter_map(|own| own.rule.clone())
                .collect(),
            uses_node_role,
            // For one whose pods have all ended, as a CronJob's mostly have.
            still_calls: pod.brings_credentials() && !fetched.is_empty(),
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

/// Where its pods get their credentials. The `last` one is among the `running`, if any run.
fn sources(
    workload: &Workload,
    last: &Pod,
    running: &[Arc<Pod>],
    server: CredentialSource,
) -> BTreeSet<CredentialSource> {
    let roles = &workload.roles_now;
    let at_address = if roles
        .iter()
        .all(|role| *role == Decision::NoRole.to_string())
    {
        CredentialSource::None
    } else if roles.contains(Decision::NODE_ROLE) {
        CredentialSource::Node
    } else {
        server
    };
    let pods = running.iter().map(Arc::as_ref).chain([last]);
    pods.map(|pod| CredentialSource::own(pod).unwrap_or(at_address))
        .collect()
}

fn sts_answer(lease: &Lease) -> Option<StsAnswer> {
    if lease.is_denied() {
        return Some(StsAnswer::Denied);
    }
    lease.session().map(|_| StsAnswer::Granted)
}
