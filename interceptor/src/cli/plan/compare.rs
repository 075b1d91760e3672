//! Decides about each workload twice: as it is done today, and as we would.

use anyhow::Result;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::{
    previous_tool,
    remarks::{self, Remark},
    rule_change,
    sides::Sides,
};
use crate::{
    cli::{
        daemon_flags::DISCOVERED_ROLE,
        objects::{self, Side, workloads::Workload},
    },
    compat::Profile,
    formats::report::PlannedWorkload,
    model::{Pod, Request},
    policy::{Decision, OwnDecision, Permitted, Refusal},
};

/// In the columns of roles.
pub const NODE_ROLE: &str = Decision::NODE_ROLE;
pub const NO_ROLE: &str = "none";
const UNKNOWN: &str = "unknown";
/// The namespace and the workload of the row for settings and rules.
pub const ANY: &str = "*";

/// What gives pods their roles today.
pub enum Today<T> {
    /// Only manifests are given, and none of them is ours.
    Unknown,
    /// Nothing does, so each has the node's.
    Nothing,
    PreviousTool(Profile, T),
    /// We do, under another profile.
    OtherProfile(T),
    /// We do, perhaps with other settings or rules.
    Ours(T),
}

/// What one side gives a pod.
#[derive(Default)]
struct Lot {
    role: String,
    session_name: Option<String>,
    refusal: Option<Refusal>,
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
        let role = OwnDecision::tell(&decisions);
        Self {
            role: if role.ends_with(DISCOVERED_ROLE) {
                NODE_ROLE.into()
            } else {
                role
            },
            session_name: decisions.iter().find_map(session_name),
            refusal: OwnDecision::refusal(&decisions).cloned(),
        }
    }

    /// As we serve it. A sandbox's calls come by the wire, which refuses some that others would get.
    fn ours(side: &Side, pod: &Pod) -> Self {
        let decisions = side.policy.decide(side.facts(pod));
        match pod.sandbox().and_then(|_| decisions.refusal_on_wire()) {
            None => Self::decided(side, pod),
            refusal => Self {
                refusal,
                ..Self::named(NO_ROLE)
            },
        }
    }
}

impl Today<Side> {
    fn lot(&self, workload: &Workload) -> Lot {
        let pod = &workload.pod;
        // It runs where kiam's agent does not.
        let is_server = || previous_tool::is_kiam_server(workload);
        match self {
            Self::Unknown => Lot::named(UNKNOWN),
            Self::OtherProfile(side) | Self::Ours(side) => Lot::ours(side, pod),
            Self::PreviousTool(tool, side) if !pod.host_network && !is_server() => tool
                .view_of(pod, &side.policy)
                .map_or(Lot::named(NO_ROLE), |pod| Lot::decided(side, &pod)),
            _ => Lot::named(NODE_ROLE),
        }
    }
}

/// One for each workload, and one for the settings and rules if they change. What widens access is first.
pub fn rows(
    objects: &[Value],
    workloads: &[Workload],
    sides: &Sides,
) -> Result<Vec<PlannedWorkload>> {
    let network_policies =
        objects::of_kind(objects, "NetworkPolicy").map(|object| objects::parse(object, object));
    let comparison = Comparison {
        sides,
        network_policies: network_policies.collect::<Result<_>>()?,
        as_kiam_v3: as_kiam_v3(&sides.planned, objects)?,
    };
    let of_workloads = workloads.iter().map(|workload| comparison.row(workload));
    let mut rows: Vec<_> = of_any_pod(sides).into_iter().chain(of_workloads).collect();
    rows.sort_by_key(|row| {
        let is_quiet = row.findings.is_empty() && row.warnings.is_empty();
        (
            row.widens.is_empty(),
            !row.differs,
            is_quiet,
            row.namespace.clone(),
            row.workload.clone(),
        )
    });
    Ok(rows)
}

fn of_any_pod(sides: &Sides) -> Option<PlannedWorkload> {
    let Today::Ours(today) = &sides.today else {
        return None;
    };
    let settings = |widening| {
        let chosen = sides
            .setting_changes
            .iter()
            .filter(move |change| change.widens == widening);
        chosen.map(|change| change.told.clone())
    };
    let widens: Vec<_> = settings(true)
        .chain(rule_change::widenings(today, &sides.planned))
        .collect();
    let changes: Vec<_> = settings(false).collect();
    (!widens.is_empty() || !changes.is_empty()).then(|| PlannedWorkload {
        namespace: ANY.into(),
        workload: ANY.into(),
        differs: true,
        changes,
        widens,
        ..PlannedWorkload::default()
    })
}

struct Comparison<'a> {
    sides: &'a Sides,
    network_policies: Vec<NetworkPolicy>,
    as_kiam_v3: Option<Side>,
}

impl Comparison<'_> {
    fn row(&self, workload: &Workload) -> PlannedWorkload {
        let Sides { today, planned, .. } = self.sides;
        let pod = &workload.pod;
        let (now, then) = match workload.object["kind"].as_str() {
            Some("ServiceAccount") => (Lot::named(NO_ROLE), Lot::named(NO_ROLE)),
            _ => (today.lot(workload), Lot::ours(planned, pod)),
        };
        let mut remarks = remarks::about(workload, planned, &then.role, &self.network_policies);
        remarks.extend(self.of_change(pod, &now, &then));
        let matched = planned.policy.matched(planned.facts(pod));
        let reason = then.refusal.as_ref().map(ToString::to_string);
        // A denial is as it was meant for a pod that names no role, and a guess may be no pod at all.
        let asks =
            matched.denial().is_none() || pod.annotations.contains_key(&planned.policy.role_key);
        let refused = reason.clone().filter(|_| asks && !workload.is_guessed);
        let faults = remarks.iter().filter(|remark| remark.is_finding);
        let mut row = PlannedWorkload {
            namespace: pod.namespace.clone(),
            workload: workload.title.clone(),
            rules: matched.names().map(Into::into).collect(),
            findings: refused
                .into_iter()
                .chain(faults.map(|remark| remark.text.clone()))
                .collect(),
            reason,
            ..PlannedWorkload::default()
        };
        if let Today::Ours(side) = today {
            // What is so today is not this change's doing.
            let known = remarks::about(workload, side, &now.role, &self.network_policies);
            remarks.retain(|remark| !known.contains(remark));
            row.changes = rule_change::changes(pod, side, planned);
            if now.role != then.role && now.role != NODE_ROLE && then.role != NO_ROLE {
                row.widens.push(format!("it would get {}", then.role));
            }
            if now.role != NO_ROLE && then.role == NO_ROLE && then.refusal.is_none() {
                row.findings.push(format!(
                    "it would lose {}: if that is meant, deny it by a rule",
                    now.role
                ));
            }
        }
        PlannedWorkload {
            differs: now.role != then.role && now.role != UNKNOWN || !row.changes.is_empty(),
            warnings: remarks.into_iter().map(|remark| remark.text).collect(),
            today: now.role,
            planned: then.role,
            ..row
        }
    }

    /// What neither side shows by itself.
    fn of_change(&self, pod: &Pod, now: &Lot, then: &Lot) -> Option<Remark> {
        if let (Some(old), Some(new)) = (&now.session_name, &then.session_name)
            && old != new
            && now.role == then.role
        {
            return Some(Remark::note(format!(
                "its session's name changes from {old} to {new}, which breaks MSK clients and policies that match on it"
            )));
        }
        let is_migration = !matches!(self.sides.today, Today::Ours(_));
        let as_v3 = self
            .as_kiam_v3
            .as_ref()
            .filter(|_| is_migration && then.refusal.is_some())?;
        Lot::ours(as_v3, pod).refusal.is_none().then(|| {
            Remark::note("its namespace's expression allows the role only as kiam v3 read it: anchor that, or add --permitted-format=kiam-v3")
        })
    }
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
