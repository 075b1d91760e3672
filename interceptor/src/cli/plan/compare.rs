//! Decides about each workload twice: as the previous tool does, and as we would.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{manifests, network_policies::denying_policy};
use crate::{
    cluster::{Everything, Object, SharedInterest},
    compat::Profile,
    formats::report::PlannedWorkload,
    model::{Bypass, Namespace, Pod},
    policy::{Decision, Facts, NamespaceRules, Policy, Ruling},
};

const NODE_ROLE: &str = "the node's role";
const NO_ROLE: &str = "none";
/// One row for each workload among `objects`, differences first.
pub(super) fn compare(
    objects: &[Value],
    today: Option<&(Profile, Policy)>,
    planned: &Policy,
) -> Result<Vec<PlannedWorkload>> {
    let of_kind = |kind| objects.iter().filter(move |object| object["kind"] == kind);
    let namespaces = of_kind("Namespace").map(|object| read::<Namespace>(object, object));
    let namespaces: Vec<_> = namespaces.collect::<Result<_>>()?;
    // Each policy compiles them in its own way.
    let rules = || -> HashMap<_, _> {
        let of = |namespace: &Namespace| {
            (
                namespace.name.clone(),
                NamespaceRules::new(namespace.annotations.clone()),
            )
        };
        namespaces.iter().map(of).collect()
    };
    let rules_today = rules();
    let namespaces = rules();
    let network_policies = of_kind("NetworkPolicy").map(|object| parse(object, object));
    let network_policies: Vec<NetworkPolicy> = network_policies.collect::<Result<_>>()?;
    let mut rows = Vec::new();
    for (object, template) in objects
        .iter()
        .filter_map(|object| Some((object, manifests::template(object)?)))
    {
        let mut pod: Pod = read(template, object)?;
        pod.namespace = object["metadata"]["namespace"]
            .as_str()
            .unwrap_or("default")
            .into();
        let facts = Facts {
            pod: &pod,
            namespace: namespaces.get(&pod.namespace),
            service_account: None,
        };
        let (planned_role, reason) = role(planned, facts);
        let sandboxed = pod
            .bypasses
            .iter()
            .any(|bypass| matches!(bypass, Bypass::Sandbox(_)));
        let planned_role = if sandboxed {
            NO_ROLE.into()
        } else {
            planned_role
        };
        let today =
            today
                .filter(|_| !pod.host_network)
                .map_or(NODE_ROLE.into(), |(tool, policy)| {
                    role_under(
                        *tool,
                        policy,
                        Facts {
                            namespace: rules_today.get(&pod.namespace),
                            ..facts
                        },
                    )
                });
        let mut warnings = warnings(object, facts, planned, &planned_role);
        warnings
            .extend(denying_policy(&network_policies, &pod).filter(|_| planned_role != NO_ROLE));
        let differs = today != planned_role;
        let workload = title(object);
        rows.push(PlannedWorkload {
            namespace: pod.namespace,
            workload,
            today,
            planned: planned_role,
            differs,
            reason,
            warnings,
        });
    }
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

fn title(object: &Value) -> String {
    format!(
        "{}/{}",
        object["kind"].as_str().unwrap_or_default(),
        object["metadata"]["name"].as_str().unwrap_or_default()
    )
}

fn parse<T: DeserializeOwned>(part: &Value, of: &Value) -> Result<T> {
    T::deserialize(part).with_context(|| format!("reading {}", title(of)))
}

fn read<T: Object>(part: &Value, of: &Value) -> Result<T> {
    let everything: SharedInterest = Arc::new(Everything);
    Ok(T::from_raw(parse(part, of)?, &everything))
}

fn role(policy: &Policy, facts: Facts) -> (String, Option<String>) {
    let one = |decision: &Decision| match decision {
        Decision::Granted(request) => (
            request.role().map(ToString::to_string).unwrap_or_default(),
            None,
        ),
        Decision::Exempt(_) => (NODE_ROLE.to_owned(), None),
        Decision::NoRole => (NO_ROLE.into(), None),
        Decision::Refused(refusal) => (NO_ROLE.into(), Some(refusal.to_string())),
    };
    match policy.rule(facts) {
        Ruling::Pod(decision) => one(&decision),
        Ruling::Containers(all) => {
            let each: Vec<_> = all
                .iter()
                .map(|(name, decision)| format!("{name}: {}", one(decision).0))
                .collect();
            (
                each.join(", "),
                all.values().find_map(|decision| one(decision).1),
            )
        }
    }
}

fn role_under(tool: Profile, policy: &Policy, facts: Facts) -> String {
    tool.view_of(facts.pod, policy)
        .map_or(NO_ROLE.into(), |pod| {
            role(policy, Facts { pod: &pod, ..facts }).0
        })
}

fn warnings(object: &Value, facts: Facts, policy: &Policy, planned: &str) -> Vec<String> {
    let pod = facts.pod;
    let mut warnings = Vec::new();
    if pod.host_network {
        warnings.push(match planned {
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
    let keys = pod.annotations.keys().chain(
        facts
            .namespace
            .iter()
            .flat_map(|namespace| namespace.annotations.keys()),
    );
    warnings.extend(keys.filter_map(|key| {
        Some(format!(
            "{key} looks like a misspelling of {}",
            policy.keys.misspelling(key)?
        ))
    }));
    warnings.extend(policy.overridden_role(pod));
    let annotated = pod.annotations.contains_key(&policy.role_key);
    if !annotated && object["metadata"]["annotations"][&policy.role_key].is_string() {
        warnings.push(format!(
            "{} is on the {}, not on its pod template",
            policy.role_key,
            object["kind"].as_str().unwrap_or_default()
        ));
    }
    if annotated && facts.namespace.is_none() && policy.permissions.enforced {
        warnings.push(format!(
            "the namespace {} is not among the manifests, so its rules are unknown",
            pod.namespace
        ));
    }
    warnings
}
