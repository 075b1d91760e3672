//! Finds the one cause, from what became of a pod's calls and from what it would get now.
//!
//! What would fail now comes before what has failed, unless the fault lies in the calls themselves
//! and no later call has got past it.
//! Silence is a cause only if the pod was watched from its start.

use std::time::Duration;

use super::{Assignment, Entry, Lease};
use crate::{
    formats::{
        Cause, Finding, Route,
        history::{CallGroup, History},
        report::Diagnosis,
    },
    model::Pod,
    policy::{Decision, MetadataPath, Platform, Policy, secret},
    support::clock,
};

/// A failure that keeps coming back between calls that work is another client's, for as long as this.
const RECURRING_FOR: Duration = Duration::from_secs(60);
const RELAPSES: u32 = 2;
/// How long a blocked path is the cause for a pod that has its credentials.
const BLOCKED_FOR: Duration = Duration::from_secs(600);

/// All that a verdict rests on.
pub struct Evidence<'a> {
    /// `None` if the pod has been deleted.
    pub entry: Option<&'a Entry>,
    /// The worst [`prospect`] of the containers in question. `None` if the pod has ended.
    pub prospect: Option<Finding>,
    /// What in their environment would keep an SDK from calling.
    pub bypass: Option<Cause>,
    pub history: &'a History,
}

/// Of all the pod's containers, the [`prospect`] that most needs attention.
pub fn worst_prospect(policy: &Policy, entry: &Entry, history: &History) -> Option<Finding> {
    let ranked = entry.assignments().map(|(container, assignment)| {
        let finding = prospect(policy, entry, assignment);
        let has_asked = |call: &CallGroup| {
            call.finding.cause == Cause::NoRole && call.container.as_deref() == container
        };
        // To have no role is no fault in a container, until it asks for one.
        let is_missed = finding.cause == Cause::NoRole && history.groups.iter().any(has_asked);
        let rank = if is_missed {
            Diagnosis::NeverCalled
        } else {
            finding.cause.verdict()
        };
        let detail = container.map_or(finding.detail.clone(), |name| {
            format!("in {name}, {}", finding.detail)
        });
        (
            (rank, finding.cause != Cause::Served),
            Finding { detail, ..finding },
        )
    });
    ranked
        .max_by_key(|(rank, _)| *rank)
        .map(|(_, finding)| finding)
}

/// What a fetch would bring now.
pub fn prospect(policy: &Policy, entry: &Entry, assignment: &Assignment) -> Finding {
    let pod = &entry.pod;
    match (&assignment.decision, assignment.leased()) {
        (Decision::Exempt(rule), _) => {
            let finding =
                Finding::new(Cause::Exempt, format!("it uses the node's role, by {rule}"));
            match policy.overridden_role(pod, rule) {
                Some(_) => finding.fixed_by("narrow the exemption, or remove the annotation"),
                None => finding,
            }
        }
        (Decision::Refused(refusal), _) => refusal.finding(pod),
        (Decision::Granted(_), Some(lease)) if !lease.has_no_role() => {
            of_lease(entry, assignment, lease)
        }
        (Decision::Granted(_), None) => Cause::TooManySessions.into(),
        _ if assignment.is_given_none => Cause::NoRoleByChoice.into(),
        _ => Finding::from(Cause::NoRole).fixed_by(asking_for_role(policy, pod)),
    }
}

/// The fix for a pod that asks for no role.
pub(super) fn asking_for_role(policy: &Policy, pod: &Pod) -> String {
    let misspelt = pod
        .annotations
        .keys()
        .find_map(|key| Some((key, policy.keys.misspelling(key)?)));
    match misspelt {
        Some((key, meant)) => format!("rename the annotation {key} to {meant}"),
        None if pod.bypasses.iter().filter_map(Cause::of_bypass).any(|cause| matches!(cause, Cause::Irsa | Cause::PodIdentity)) => {
            Cause::FellBack.usual_fix().unwrap_or_default().into()
        }
        None if Platform::any_has(pod) => {
            "it is an add-on that uses the node's role: set the chart value `platform` to one that has it, list it in `exempt`, or give it a role by a rule".into()
        }
        None => format!(
            "put {} on the pod template (one on the Deployment itself does not count)",
            policy.role_key
        ),
    }
}

fn of_lease(entry: &Entry, assignment: &Assignment, lease: &Lease) -> Finding {
    match (lease.session(), lease.failure()) {
        (Some(session), None) => {
            let role = &session.role;
            Finding::new(
                Cause::Served,
                format!("it is served valid credentials for {role}"),
            )
            .fixed_by(format!(
                "an AccessDenied from another service comes from the permissions of {}",
                role.name()
            ))
        }
        (Some(session), Some((failure, _))) => {
            let detail = format!(
                "its valid credentials expire at {:.0}, and cannot be renewed: {failure}",
                session.expires
            );
            let trust_policy = failure.trust_policy.map(Box::new);
            Finding {
                trust_policy,
                ..Finding::new(Cause::RenewalFailing, detail)
            }
        }
        (None, Some((failure, _))) => entry.finding_of(assignment, failure),
        (None, None) => Finding::new(Cause::NoSession, "its first session is still being fetched"),
    }
}

impl Evidence<'_> {
    /// The cause that most needs attention.
    pub fn conclude(&self) -> Finding {
        let faulty_call = self.last(|failure| {
            failure.finding.cause.lies_in_call() && stands(failure) && !self.is_overtaken(failure)
        });
        if let Some(failure) = faulty_call {
            return failure.finding.clone();
        }
        let has_asked = self
            .last(|call| matches!(call.route, Route::RoleName | Route::Credentials))
            .is_some();
        let blocked = self
            .last(|call| self.is_still_blocked(call))
            .map(|call| call.finding.clone());
        let bypass = self.bypass.filter(|_| !has_asked).map(Finding::from);
        match &self.prospect {
            Some(exempt) if exempt.cause == Cause::Exempt => exempt.clone(),
            Some(no_role) if no_role.cause == Cause::NoRole && !has_asked => {
                blocked.or(bypass).unwrap_or(no_role.clone())
            }
            Some(no_role)
                if no_role.cause == Cause::NoRole
                    && let Some(how) = self.fell_back() =>
            {
                Finding::new(Cause::FellBack, format!("{how}, where it has no role"))
            }
            Some(failing) if failing.cause.verdict() != Diagnosis::Fine => {
                bypass.unwrap_or(failing.clone())
            }
            _ => self
                .lasting_failure()
                .or_else(|| self.service())
                .or(blocked)
                .or_else(|| self.unused_tokens())
                .or(bypass)
                .unwrap_or_else(|| self.silence()),
        }
    }

    /// For a pod that has asked us, if it has a source of its own that should have come first.
    fn fell_back(&self) -> Option<String> {
        let source = match self.bypass? {
            Cause::Irsa => "IRSA",
            Cause::PodIdentity => "EKS Pod Identity",
            _ => return None,
        };
        Some(format!(
            "it is set up for {source}, but its SDK fell back to the metadata address"
        ))
    }

    /// Whether it is of a path that the pod still may not read.
    pub fn is_still_blocked(&self, group: &CallGroup) -> bool {
        let path = group.path.as_deref().and_then(MetadataPath::parse);
        let running = self.entry.filter(|_| self.prospect.is_some());
        path.is_some_and(|path| {
            running.is_none_or(|entry| {
                entry.exemption().is_none() && entry.metadata.upstream_path(&path).is_none()
            })
        })
    }

    fn last(&self, wanted: impl Fn(&CallGroup) -> bool) -> Option<&CallGroup> {
        let groups = self.history.groups.iter();
        groups
            .filter(|group| wanted(group))
            .max_by_key(|group| group.last)
    }

    /// Whether its container has since made a sound call, which still got no role.
    fn is_overtaken(&self, failure: &CallGroup) -> bool {
        let got_no_role = |call: &CallGroup| match call.finding.cause {
            Cause::Served | Cause::PathBlocked => false,
            cause => !cause.lies_in_call() && !call.is_mended,
        };
        self.history.groups.iter().any(|call| {
            call.last > failure.last && call.shares_container(failure) && got_no_role(call)
        })
    }

    /// A fetch that failed, and was not tried again.
    fn lasting_failure(&self) -> Option<Finding> {
        let failure = self.last(|group| match group.finding.cause {
            Cause::Served | Cause::PathBlocked | Cause::NoRoleByChoice => false,
            _ => !group.is_mended && !self.is_overtaken(group),
        })?;
        let finding = failure.finding.clone();
        if self.prospect.is_none() {
            return Some(finding);
        }
        let detail = format!(
            "its last fetch, at {:.0}, failed: {}",
            failure.last, finding.detail
        );
        Some(
            Finding::new(finding.cause, detail)
                .fixed_by("it would be served now; restart it if its SDK does not try again"),
        )
    }

    /// The finding for a pod that has been served.
    fn service(&self) -> Option<Finding> {
        let served = self.last(|group| group.finding.cause == Cause::Served)?;
        // That the node's secrets are kept from a pod is no fault of its set-up.
        let is_missed = |group: &CallGroup| {
            let path = group.path.as_deref().and_then(MetadataPath::parse);
            let is_secret = path.is_some_and(|path| secret(&path.item.to_lowercase()).is_some());
            let is_recent = self.prospect.is_none() || group.last + BLOCKED_FOR > clock::now();
            self.is_still_blocked(group) && is_recent && !is_secret
        };
        let blocked = self.last(is_missed).map(|group| group.finding.clone());
        let ended = || {
            Finding::new(
                Cause::Served,
                format!("it was last served at {:.0}, and has ended", served.last),
            )
        };
        let finding = blocked.or(self.prospect.clone()).unwrap_or_else(ended);
        Some(
            match self.fell_back().filter(|_| finding.cause == Cause::Served) {
                Some(how) => Finding {
                    cause: Cause::Served,
                    ..Finding::new(Cause::FellBack, format!("{how}, where {}", finding.detail))
                },
                None => finding,
            },
        )
    }

    /// If it takes tokens, and has lately presented none.
    fn unused_tokens(&self) -> Option<Finding> {
        let mut by_imdsv2 = self.history.calls.iter().filter(|call| call.imdsv2);
        let last = by_imdsv2.clone().next_back()?;
        by_imdsv2.all(|call| call.route == Route::Token).then(|| {
            let detail = format!(
                "it took an IMDSv2 token, last at {:.0}, and has not used one",
                last.time
            );
            Finding::new(Cause::TokenUnused, detail)
        })
    }

    fn silence(&self) -> Finding {
        let ready = if self.prospect.is_some() {
            "its credentials are ready, but "
        } else {
            ""
        };
        if self.history.is_partial {
            let detail = format!(
                "{ready}it ran before any agent kept a record of its calls, and has not asked for a role since"
            );
            return Finding::new(Cause::NotKnown, detail);
        }
        Finding::new(
            Cause::NeverCalled,
            format!("{ready}it has never asked for a role"),
        )
    }
}

fn stands(failure: &CallGroup) -> bool {
    !failure.is_mended
        || failure.relapses >= RELAPSES && failure.last + RECURRING_FOR > clock::now()
}

#[cfg(test)]
mod tests;
