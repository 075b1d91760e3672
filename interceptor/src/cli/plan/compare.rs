//! Decides about each workload twice: as it is done today, and as we would.

use anyhow::Result;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::{
    network_policies::denying_policy,
    rule_change,
    world::{self, Side, Workload},
};
use crate::{
    compat::Profile,
    formats::report::PlannedWorkload,
    model::{Bypass, Pod},
    policy::Standing,
};

const NODE_ROLE: &str = "the node's role";
const NO_ROLE: &str = "none";

/// What gives pods their roles today.
pub enum Today {
    /// Nothing does, so each has the node's.
    Nothing,
    PreviousTool(Profile, Side),
    /// We do, with the rules that are in force.
    Interceptor(Side),
}

/// One row for each workload, differences first.
pub(super) fn compare(
    objects: &[Value],
    workloads: &[Workload],
    today: &Today,
    planned: &Side,
) -> Result<Vec<PlannedWorkload>> {
    let network_policies =
        world::of_kind(objects, "NetworkPolicy").map(|object| world::parse(object, object));
    let network_policies: Vec<NetworkPolicy> = network_policies.collect::<Result<_>>()?;
    let row = |workload: &Workload| {
        let pod = &workload.pod;
        let (planned_role, reason) = role(planned, pod);
        let mut warnings = warnings(workload, planned, &planned_role, &network_policies);
        let mut changes = Vec::new();
        let today = match today {
            Today::Interceptor(side) => {
                let (role, _) = role(side, pod);
                // What is so today is not this change's doing.
                let known = self::warnings(workload, side, &role, &network_policies);
                warnings.retain(|warning| !known.contains(warning));
                changes = rule_change::changes(pod, side, planned);
                role
            }
            Today::PreviousTool(tool, side) if !pod.host_network => role_under(*tool, side, pod),
            _ => NODE_ROLE.into(),
        };
        let matched = planned.policy.matched(planned.facts(pod));
        PlannedWorkload {
            namespace: pod.namespace.clone(),
            workload: world::title(workload.object),
            differs: today != planned_role || !changes.is_empty(),
            today,
            planned: planned_role,
            rules: matched.names().map(Into::into).collect(),
            changes,
            reason,
            warnings,
        }
    };
    let mut rows: Vec<_> = workloads.iter().map(row).collect();
    rows.sort_by_key(|row| {
        (
            !row.differs,
            row.warnings.is_empty(),
            row.namespace.clone(),
            row.workload.clone(),
        )
    });
    Ok(rows)
}

/// What we give the pod, and why we would refuse it.
fn role(side: &Side, pod: &Pod) -> (String, Option<String>) {
    let (role, reason) = decided(side, pod);
    let is_sandboxed = pod
        .bypasses
        .iter()
        .any(|bypass| matches!(bypass, Bypass::Sandbox(_)));
    (if is_sandboxed { NO_ROLE.into() } else { role }, reason)
}

fn decided(side: &Side, pod: &Pod) -> (String, Option<String>) {
    let standings = side.policy.standings(side.facts(pod));
    (
        Standing::tell(&standings),
        Standing::refusal(&standings).map(ToString::to_string),
    )
}

fn role_under(tool: Profile, side: &Side, pod: &Pod) -> String {
    tool.view_of(pod, &side.policy)
        .map_or(NO_ROLE.into(), |pod| decided(side, &pod).0)
}

fn warnings(
    Workload { object, pod }: &Workload,
    side: &Side,
    role: &str,
    network_policies: &[NetworkPolicy],
) -> Vec<String> {
    let policy = &side.policy;
    let facts = side.facts(pod);
    let matched = policy.matched(facts);
    let mut warnings = Vec::new();
    if pod.host_network {
        warnings.push(match role {
            NODE_ROLE => "it is on the host's network, and keeps the node's role".into(),
            _ => {
                "it is on the host's network, and loses the node's role: exempt it if it needs that"
                    .into()
            }
        });
    }
    warnings.extend(pod.bypasses.iter().filter_map(|bypass| match bypass {
        Bypass::Sandbox(class) => Some(format!(
            "the sandboxed runtime {class} would be blocked, not served"
        )),
        _ => None,
    }));
    let of_namespace = facts
        .namespace
        .iter()
        .flat_map(|namespace| namespace.annotations.keys());
    let misspelt = |key: &String| {
        Some(format!(
            "{key} looks like a misspelling of {}",
            policy.keys.misspelling(key)?
        ))
    };
    warnings.extend(
        pod.annotations
            .keys()
            .chain(of_namespace)
            .filter_map(misspelt),
    );
    warnings.extend(
        matched
            .exemption()
            .and_then(|rule| policy.overridden_role(pod, rule)),
    );
    let annotated = pod.annotations.contains_key(&policy.role_key);
    if !annotated && object["metadata"]["annotations"][&policy.role_key].is_string() {
        let kind = object["kind"].as_str().unwrap_or_default();
        warnings.push(format!(
            "{} is on the {kind}, not on its pod template",
            policy.role_key
        ));
    }
    let needs_namespace =
        annotated && policy.permissions.enforced && role == NO_ROLE || matched.undecided.is_some();
    if needs_namespace && facts.namespace.is_none() {
        warnings.push(format!(
            "the namespace {} is not among the manifests, so its rules are unknown",
            pod.namespace
        ));
    }
    warnings.extend(denying_policy(network_policies, pod).filter(|_| role != NO_ROLE));
    warnings
}
