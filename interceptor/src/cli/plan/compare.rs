//! Decides about each workload twice: as it is done today, and as we would.

use anyhow::Result;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::{network_policies::denying_policy, rule_change};
use crate::{
    cli::objects::{self, Side, workloads::Workload},
    compat::Profile,
    formats::report::PlannedWorkload,
    model::{Bypass, Pod, Request},
    policy::{Decision, OwnDecision, Permitted, Platform},
};

const NODE_ROLE: &str = Decision::NODE_ROLE;
const NO_ROLE: &str = "none";

/// What gives pods their roles today.
pub enum Today {
    /// Nothing does, so each has the node's.
    Nothing,
    PreviousTool(Profile, Side),
    /// We do, under another profile.
    OtherProfile(Side),
    /// We do, with other rules.
    OtherRules(Side),
}

/// What one side gives a pod.
#[derive(Default)]
struct Lot {
    role: String,
    session_name: Option<String>,
    refusal: Option<String>,
}

impl Lot {
    fn named(role: &str) -> Self {
        Self {
            role: role.into(),
            ..Self::default()
        }
    }

    fn decided(side: &Side, pod: &Pod) -> Self {
        let decisions = side.policy.own_decisions(side.facts(pod));
        let session_name = |own: &OwnDecision| match &own.decision {
            Decision::Granted(request) if let Request::AssumeRole(request) = &**request => {
                Some(request.session_name.clone())
            }
            _ => None,
        };
        Self {
            role: OwnDecision::tell(&decisions),
            session_name: decisions.iter().find_map(session_name),
            refusal: OwnDecision::refusal(&decisions).map(ToString::to_string),
        }
    }

    /// As we serve it. A sandbox's calls come by the wire, which refuses some that others would get.
    fn ours(side: &Side, pod: &Pod) -> Self {
        let decisions = side.policy.decide(side.facts(pod));
        if let Some(refusal) = pod.sandbox().and_then(|_| decisions.refusal_on_wire()) {
            return Self {
                refusal: Some(refusal.to_string()),
                ..Self::named(NO_ROLE)
            };
        }
        Self::decided(side, pod)
    }
}

impl Today {
    fn lot(&self, pod: &Pod) -> Lot {
        match self {
            Self::OtherProfile(side) | Self::OtherRules(side) => Lot::ours(side, pod),
            Self::PreviousTool(tool, side) if !pod.host_network => tool
                .view_of(pod, &side.policy)
                .map_or(Lot::named(NO_ROLE), |pod| Lot::decided(side, &pod)),
            _ => Lot::named(NODE_ROLE),
        }
    }
}

/// One row for each workload, differences first.
pub(super) fn compare(
    objects: &[Value],
    workloads: &[Workload],
    today: &Today,
    planned: &Side,
) -> Result<Vec<PlannedWorkload>> {
    let network_policies =
        objects::of_kind(objects, "NetworkPolicy").map(|object| objects::parse(object, object));
    let network_policies: Vec<NetworkPolicy> = network_policies.collect::<Result<_>>()?;
    let as_kiam_v3 = as_kiam_v3(planned, objects)?;
    let row = |workload: &Workload| {
        let pod = &workload.pod;
        let now = today.lot(pod);
        let then = Lot::ours(planned, pod);
        let mut warnings = warnings(workload, planned, &then.role, &network_policies);
        let mut changes = Vec::new();
        if let Today::OtherRules(side) = today {
            // What is so today is not this change's doing.
            let known = self::warnings(workload, side, &now.role, &network_policies);
            warnings.retain(|warning| !known.contains(warning));
            changes = rule_change::changes(pod, side, planned);
        } else if then.refusal.is_some()
            && as_kiam_v3
                .as_ref()
                .is_some_and(|side| Lot::ours(side, pod).refusal.is_none())
        {
            warnings.push("its namespace's expression allows the role only as kiam v3 read it: anchor that, or add --permitted-format=kiam-v3".into());
        }
        if let (Some(old), Some(new)) = (&now.session_name, &then.session_name)
            && old != new
            && now.role == then.role
        {
            warnings.push(format!("its session's name changes from {old} to {new}, which breaks MSK clients and policies that match on it"));
        }
        let matched = planned.policy.matched(planned.facts(pod));
        PlannedWorkload {
            namespace: pod.namespace.clone(),
            workload: workload.title.clone(),
            differs: now.role != then.role || !changes.is_empty(),
            today: now.role,
            planned: then.role,
            rules: matched.names().map(Into::into).collect(),
            changes,
            reason: then.refusal,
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

/// The same side with `permitted` matched anywhere in the name, if it is read in another way.
fn as_kiam_v3(side: &Side, objects: &[Value]) -> Result<Option<Side>> {
    let mut policy = side.policy.clone();
    let format = std::mem::replace(&mut policy.permissions.permitted, Permitted::KiamV3);
    let is_stricter = !matches!(format, Permitted::KiamV3 | Permitted::Ignore);
    is_stricter
        .then(|| Side::new(policy, side.rules.clone(), objects))
        .transpose()
}

fn warnings(
    workload: &Workload,
    side: &Side,
    role: &str,
    network_policies: &[NetworkPolicy],
) -> Vec<String> {
    let Workload { object, pod, .. } = workload;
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
    if role == NO_ROLE
        && matched.denial().is_none()
        && Platform::any_has(pod)
        && !policy.has_preset()
    {
        warnings.push("it is an add-on, which has the node's role if the agents have --platform: give that flag here too".into());
    }
    if pod.bypasses.contains(&Bypass::HttpProxy) && role != NO_ROLE {
        warnings
            .push("HTTP_PROXY sends its calls to a proxy: add 169.254.169.254 to NO_PROXY".into());
    }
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

    let key = &policy.role_key;
    let kind = object["kind"].as_str().unwrap_or_default();
    let of_object = object["metadata"]["annotations"][key].as_str();
    let of_pod = pod.annotations.get(key).map(String::as_str);
    match of_object {
        Some(_) if workload.is_guessed && of_object == of_pod => warnings.push(format!(
            "{key} is on the {kind}, and counts only if that passes it on to pods"
        )),
        Some(_) if of_object != of_pod => {
            warnings.push(format!("{key} is on the {kind}, not on its pod template"))
        }
        _ => {}
    }
    let needs_namespace = of_pod.is_some() && policy.permissions.enforced && role == NO_ROLE
        || matched.undecided.is_some();
    if needs_namespace && facts.namespace.is_none() {
        warnings.push(format!(
            "the namespace {} is not among the manifests, so its rules are unknown",
            pod.namespace
        ));
    }
    warnings.extend(denying_policy(network_policies, pod).filter(|_| role != NO_ROLE));
    warnings
}
