//! What would surprise the owner of a workload, besides its role.

use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::{
    compare::{NO_ROLE, NODE_ROLE},
    network_policies::denying_policy,
    previous_tool,
};
use crate::{
    cli::objects::{Side, workloads::Workload},
    formats::Cause,
    model::Bypass,
    policy::Platform,
};

/// One thing to be told.
#[derive(PartialEq)]
pub struct Remark {
    pub text: String,
    /// It keeps the workload from what it asks for, and fails `--check`.
    pub is_finding: bool,
}

impl Remark {
    /// It may be as it was meant.
    pub fn note(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            is_finding: false,
        }
    }

    fn finding(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            is_finding: true,
        }
    }
}

/// Of a workload to which this side gives `role`.
pub fn about(
    workload: &Workload,
    side: &Side,
    role: &str,
    network_policies: &[NetworkPolicy],
) -> Vec<Remark> {
    let pod = &workload.pod;
    let mut remarks = Vec::from_iter(of_node_role(workload, side, role));
    if role != NO_ROLE {
        remarks.extend(denying_policy(network_policies, pod).map(Remark::note));
    }
    if ![NO_ROLE, NODE_ROLE].contains(&role) {
        remarks.extend(pod.bypasses.iter().filter_map(of_bypass));
    }
    remarks.extend(of_annotations(workload, side));

    let facts = side.facts(pod);
    let asks = pod.annotations.contains_key(&side.policy.role_key);
    let needs_namespace = asks && side.policy.permissions.enforced && role == NO_ROLE
        || side.policy.matched(facts).undecided.is_some();
    if needs_namespace && facts.namespace.is_none() {
        remarks.push(Remark::note(format!(
            "the namespace {} is not among the manifests, so its rules are unknown",
            pod.namespace
        )));
    }
    remarks
}

/// Credentials of its own may be meant, as on the way to IRSA.
fn of_bypass(bypass: &Bypass) -> Option<Remark> {
    let cause = Cause::of_bypass(bypass)?;
    Some(match cause {
        Cause::HttpProxy | Cause::MetadataDisabled => {
            Remark::finding(format!("{}: {}", cause.summary(), cause.usual_fix()?))
        }
        _ => Remark::note(cause.summary()),
    })
}

fn of_node_role(workload: &Workload, side: &Side, role: &str) -> Option<Remark> {
    let pod = &workload.pod;
    let is_left_out = role == NO_ROLE && side.policy.matched(side.facts(pod)).denial().is_none();
    Some(match role {
        _ if is_left_out
            && Platform::any_has(pod)
            && !side.policy.has_preset()
            && !pod.brings_credentials() =>
        {
            Remark::finding(
                "it is an add-on, which needs the node's role: set `platform`, or give --platform here too",
            )
        }
        _ if is_left_out && previous_tool::is_kiam_server(workload) => Remark::finding(
            "it is kiam's server, which needs the node's role until the last node has moved: exempt it",
        ),
        _ if !pod.host_network => return None,
        NODE_ROLE => Remark::note("it is on the host's network, and keeps the node's role"),
        _ => Remark::note(
            "it is on the host's network, and loses the node's role: exempt it if it needs that",
        ),
    })
}

fn of_annotations(workload: &Workload, side: &Side) -> Vec<Remark> {
    let Workload { object, pod, .. } = workload;
    let (policy, facts) = (&side.policy, side.facts(pod));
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
    let misspelt = pod
        .annotations
        .keys()
        .chain(of_namespace)
        .filter_map(misspelt);
    let overridden = policy
        .matched(facts)
        .exemption()
        .and_then(|rule| policy.overridden_role(pod, rule));
    let mut remarks: Vec<_> = misspelt.chain(overridden).map(Remark::finding).collect();

    let key = &policy.role_key;
    let kind = object["kind"].as_str().unwrap_or_default();
    let of_object = object["metadata"]["annotations"][key].as_str();
    let of_pod = pod.annotations.get(key).map(String::as_str);
    remarks.extend(match (kind, of_object) {
        ("ServiceAccount", Some(_)) => Some(Remark::finding(format!(
            "{key} is on the ServiceAccount, and counts only on a pod template"
        ))),
        ("ConfigMap", None) => Some(Remark::note(format!(
            "{key} is in a text of it, so the pod's namespace and account are a guess"
        ))),
        (_, Some(_)) if workload.is_guessed && of_object == of_pod => Some(Remark::note(format!(
            "{key} is on the {kind}, and counts only if that passes it on to pods"
        ))),
        (_, Some(_)) if of_object != of_pod => Some(Remark::finding(format!(
            "{key} is on the {kind}, not on its pod template"
        ))),
        _ => None,
    });
    remarks
}
