//! Finds the service accounts that can take over their workloads' role, with nobody gaining anything.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::Serialize;

use super::Target;
use crate::{
    cli::objects::{Side, workloads::Workload},
    formats::inventory::StsAnswer,
    model::{AssumeRole, Base, Few, Narrowing, Pod, Request, RoleArn, is_object_name},
    policy::{AccessRule, Decision, IRSA_ROLE, OwnDecision, Tag},
};

/// One service account, and the role that it is to have.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    pub namespace: String,
    pub service_account: String,
    pub role: String,
    pub workloads: Vec<String>,
    /// An agent has a session of that role for one of them.
    pub is_granted_today: bool,
}

/// Why one workload must stay as it is.
#[derive(Serialize)]
pub struct Obstacle {
    pub namespace: String,
    pub workload: String,
    pub why: String,
}

/// How pods get their roles before the move.
pub struct Today {
    pub side: Side,
    /// By namespace and service account, as far as agents know.
    pub sts_answers: BTreeMap<(String, String), StsAnswer>,
}

impl Today {
    fn sts_answer(&self, namespace: &str, account: &str) -> Option<StsAnswer> {
        self.sts_answers
            .get(&(namespace.into(), account.into()))
            .copied()
    }
}

/// Why a service account may not be given the role of its workloads.
#[derive(thiserror::Error, Debug)]
enum Widening<'a> {
    #[error("its service account {account} {difference}: give each an account of its own")]
    Shared {
        account: &'a str,
        difference: String,
    },
    #[error("its service account {account} names another role for IRSA, {other}")]
    OtherRole { account: &'a str, other: &'a str },
    #[error(
        "it uses the service account default, so every later pod of its namespace would get the role: give it an account of its own"
    )]
    DefaultAccount,
    #[error("its role rests on its labels, and every pod of the service account {0} would get it")]
    ByLabels(&'a str),
    #[error("STS denies it its role today, and the new trust statement would let it in")]
    DeniedBySts,
}

/// What one workload has, as far as a service account could hold it.
enum Holding {
    NoRole,
    Plain(RoleArn),
    /// With the reason why no account can.
    Other(String),
}

/// What can move, and what cannot. A workload that asks for no role is in neither.
pub fn sort(workloads: &[Workload], today: &Today, to: Target) -> (Vec<Move>, Vec<Obstacle>) {
    let mut by_account = BTreeMap::<_, Vec<_>>::new();
    for workload in workloads {
        let Pod {
            namespace,
            service_account,
            ..
        } = &workload.pod;
        let of_account = by_account.entry((namespace, service_account)).or_default();
        of_account.push((workload, holding(workload, &today.side, to)));
    }
    let (mut moves, mut obstacles) = (Vec::new(), Vec::new());
    for ((namespace, account), all) in by_account {
        let shared = shared_role(&all, today);
        for (workload, holding) in &all {
            let why = match (holding, &shared) {
                (Holding::Other(why), _) => why.clone(),
                (Holding::Plain(_), Err(widening)) => widening.to_string(),
                _ => continue,
            };
            obstacles.push(Obstacle {
                namespace: namespace.clone(),
                workload: workload.title.clone(),
                why,
            });
        }
        moves.extend(shared.ok().flatten().map(|role| {
            Move {
                namespace: namespace.clone(),
                service_account: account.clone(),
                role: role.to_string(),
                is_granted_today: today.sts_answer(namespace, account) == Some(StsAnswer::Granted),
                workloads: all
                    .iter()
                    .map(|(workload, _)| workload.title.clone())
                    .collect(),
            }
        }));
    }
    (moves, obstacles)
}

/// The one role of `all` the workloads of an account, if any has one.
fn shared_role<'a>(
    all: &'a [(&Workload, Holding)],
    today: &'a Today,
) -> Result<Option<&'a RoleArn>, Widening<'a>> {
    let plain = all.iter().find_map(|(workload, holding)| match holding {
        Holding::Plain(role) => Some((*workload, role)),
        _ => None,
    });
    let Some((first, role)) = plain else {
        return Ok(None);
    };
    let account = &first.pod.service_account;
    for (other, holding) in all {
        let (first, other) = (&first.title, &other.title);
        let difference = match holding {
            Holding::Plain(theirs) if theirs == role => continue,
            Holding::Plain(theirs) => {
                format!("has two roles, {role} in {first} and {theirs} in {other}")
            }
            Holding::NoRole => format!("is also used by {other}, which would gain the role"),
            Holding::Other(_) => format!("is also used by {other}, which cannot move"),
        };
        return Err(Widening::Shared {
            account,
            difference,
        });
    }
    if today.sts_answer(&first.pod.namespace, account) == Some(StsAnswer::Denied) {
        return Err(Widening::DeniedBySts);
    }
    check_later_pods(&first.pod, role, &today.side).map(|()| Some(role))
}

/// Every pod that is ever given the account gets its role.
fn check_later_pods<'a>(pod: &'a Pod, role: &RoleArn, side: &'a Side) -> Result<(), Widening<'a>> {
    let account = &pod.service_account;
    let bare = |annotations| Pod {
        namespace: pod.namespace.clone(),
        service_account: account.clone(),
        annotations,
        ..Pod::default()
    };
    let gets_role = |pod: Pod| match &decisions(&pod, side)[..] {
        [
            OwnDecision {
                decision: Decision::Granted(request),
                ..
            },
        ] => request.role() == Some(role) && *narrowing_of(request) == Narrowing::default(),
        _ => false,
    };
    let named = side
        .facts(pod)
        .service_account
        .and_then(|account| account.annotations.get(IRSA_ROLE));
    if let Some(other) = named.filter(|named| named.trim() != role.as_str()) {
        return Err(Widening::OtherRole { account, other });
    }
    if gets_role(bare(Few::new())) {
        return Ok(());
    }
    if account == "default" {
        return Err(Widening::DefaultAccount);
    }
    if !gets_role(bare(Few::from_iter([(
        side.policy.role_key.clone(),
        role.to_string(),
    )]))) {
        return Err(Widening::ByLabels(account));
    }
    Ok(())
}

fn decisions(pod: &Pod, side: &Side) -> Vec<OwnDecision> {
    side.with_bare_facts(pod, |facts| side.policy.own_decisions(facts))
}

fn holding(workload: &Workload, side: &Side, to: Target) -> Holding {
    let pod = &workload.pod;
    let reads_labels = |rule: &AccessRule| !rule.namespace_label_keys().is_empty();
    if !side.namespaces.contains_key(&pod.namespace) && side.rules.all().any(reads_labels) {
        return Holding::Other(
            "a rule reads namespaces' labels, and its Namespace is not among the manifests".into(),
        );
    }
    let decisions = decisions(pod, side);
    if let Some(refusal) = OwnDecision::refusal(&decisions) {
        return Holding::Other(format!("it is refused today: {refusal}"));
    }
    let Some(Decision::Granted(request)) = decisions
        .iter()
        .map(|own| &own.decision)
        .find(|decision| decision.role().is_some())
    else {
        return Holding::NoRole;
    };
    let is_alike = |own: &OwnDecision| own.decision == decisions[0].decision;
    let of_pod = [
        (
            !decisions.iter().all(is_alike),
            "its containers differ in their roles, and an account gives all of them one",
        ),
        (
            workload.is_guessed,
            "its role stands in no pod template, so its service account is not known",
        ),
        (
            pod.mirror_of.is_some(),
            "it is a static pod, which can have no service account",
        ),
        (
            !is_object_name(&pod.namespace) || !is_object_name(&pod.service_account),
            "its namespace or its service account has no valid name",
        ),
        (
            *narrowing_of(request) != Narrowing::default(),
            "a session policy narrows its role, and it would get the whole role",
        ),
    ];
    let of_session = match &**request {
        Request::AssumeRole(request) => lost_terms(request, side.policy.base(), to),
        _ => Vec::new(),
    };
    let reasons = of_pod.into_iter().chain(of_session);
    let reasons: Vec<_> = reasons
        .filter_map(|(applies, why)| applies.then_some(why))
        .collect();
    match request.role() {
        Some(role) if reasons.is_empty() => Holding::Plain(role.clone()),
        _ => Holding::Other(reasons.join("; ")),
    }
}

/// Whether the target would drop each thing that is sent to STS today. `nodes_base` is in the cluster's account.
fn lost_terms(
    request: &AssumeRole,
    nodes_base: Option<&Base>,
    to: Target,
) -> Vec<(bool, &'static str)> {
    let is_kept = |key: &String| {
        to == Target::PodIdentity && Tag::value_variants().iter().any(|tag| tag.key() == key)
    };
    let account = Base::of_account(request.role.as_str()).ok();
    let known = nodes_base.filter(|base| **base != Base::unknown_account());
    let is_elsewhere = known
        .zip(account)
        .is_some_and(|(ours, its)| ours.account_id() != its.account_id());
    vec![
        (request.via.is_some(), "its role comes by a chain of roles"),
        (
            request.external_id.is_some(),
            "it sends an external ID, which its role's trust policy would no longer ask for",
        ),
        (
            !request.tags.keys().all(is_kept),
            "its session has tags that it would lose, and policies may rest on them",
        ),
        (
            request.source_identity.is_some(),
            "its session has a source identity, which it would lose",
        ),
        (
            to == Target::PodIdentity && is_elsewhere,
            "its role is in another account, which Pod Identity reaches only by a chain of roles",
        ),
    ]
}

fn narrowing_of(request: &Request) -> &Narrowing {
    static NONE: Narrowing = Narrowing {
        policy: None,
        arns: Vec::new(),
    };
    match request {
        Request::AssumeRole(request) => &request.narrowing,
        Request::WebIdentity(request) => &request.narrowing,
        Request::Delegated(_) => &NONE,
    }
}
