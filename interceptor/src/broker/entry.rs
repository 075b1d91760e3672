//! One pod in the roster.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Cache, Lease, usage};
use crate::{
    formats::{Cause, Finding},
    model::{Failure, FailureKind, Pod, Session},
    policy::{Decision, Facts, MetadataAccess, OwnDecision, Pending, Policy, Refusal, RuleName},
};

/// How many different sessions one pod can have fetched in a window, by changing its annotations.
const SESSIONS: u32 = 32;
const WINDOW: Duration = Duration::from_secs(600);

/// A pod that had no session gains nothing by haste after an edit, unless it calls.
const UNASKED: Duration = Duration::from_secs(1);

/// It never changes: a change to the pod or the decision makes a new entry.
pub struct Entry {
    pub pod: Arc<Pod>,
    /// One for the whole pod, or one for each container, by name.
    assignments: Vec<(Option<String>, Assignment)>,
    /// It passes from each entry of a pod to the next.
    allowance: Arc<Mutex<SessionAllowance>>,
    /// The same for all pods of its workload.
    pub workload_key: String,
    /// What it was decided on, as an agent names that to the server.
    pub annotations_digest: String,
    pub rules_digest: String,
    /// What it may read of the node's metadata.
    pub metadata: MetadataAccess,
    /// Why its calls by the wire get no role.
    pub refusal_on_wire: Option<Refusal>,
}

struct SessionAllowance {
    window_began: Instant,
    used: u32,
}

impl SessionAllowance {
    fn full() -> Self {
        Self {
            window_began: Instant::now(),
            used: 0,
        }
    }

    fn take_one(&mut self) -> Result<(), Refusal> {
        if self.window_began.elapsed() > WINDOW {
            *self = Self::full();
        }
        if self.used >= SESSIONS {
            return Err(Refusal::TooManySessions(SESSIONS));
        }
        self.used += 1;
        Ok(())
    }
}

/// The decision about a pod or a container, and the session that follows from it.
pub struct Assignment {
    pub decision: Decision,
    /// Its container is to have no role.
    pub is_given_none: bool,
    /// With the server, the decision is only to ask it. This is the agent's own reading.
    pub own: Option<Box<OwnDecision>>,
    lease: OnceLock<Lease>,
}

impl Assignment {
    /// `None` until [`Entry::lease`] has granted it.
    pub fn leased(&self) -> Option<&Lease> {
        self.lease.get()
    }
}

impl Entry {
    /// It keeps those leases of the entry `before` whose requests are still granted.
    pub fn decided(policy: &Policy, pod: Arc<Pod>, facts: Facts, before: Option<&Entry>) -> Self {
        let matched = policy.matched(facts);
        let earlier = before
            .iter()
            .filter(|_| !pod.finished)
            .flat_map(|before| before.leases());
        let leases: HashMap<_, _> = earlier.map(|lease| (lease.request(), lease)).collect();
        let given_none = policy.containers_given_none(&pod);
        let own = policy.delegate.then(|| policy.own_decisions(facts));
        let mut own = own.into_iter().flatten().map(Box::new);
        let mut assignment = |container: Option<&String>, decision: Decision| {
            let lease = match &decision {
                Decision::Granted(request) if let Some(&lease) = leases.get(request) => {
                    lease.clone().into()
                }
                _ => OnceLock::new(),
            };
            Assignment {
                decision,
                is_given_none: container.is_some_and(|name| given_none.contains(name)),
                own: own.next(),
                lease,
            }
        };
        let decisions = policy.decide(facts);
        let refusal_on_wire = decisions.refusal_on_wire();
        let assignments = decisions
            .into_list()
            .into_iter()
            .map(|(container, decision)| {
                (container.clone(), assignment(container.as_ref(), decision))
            })
            .collect();
        let allowance = before.map_or_else(
            || Arc::new(SessionAllowance::full().into()),
            |before| before.allowance.clone(),
        );
        Self {
            pod,
            assignments,
            allowance,
            workload_key: usage::key_of(facts.pod),
            annotations_digest: policy.digest(facts),
            rules_digest: matched.fingerprint(),
            metadata: matched.metadata(),
            refusal_on_wire,
        }
    }

    /// Each with its container's name, if containers have roles of their own.
    pub fn assignments(&self) -> impl Iterator<Item = (Option<&str>, &Assignment)> {
        self.assignments
            .iter()
            .map(|(container, assignment)| (container.as_deref(), assignment))
    }

    /// The assignment of the container with this runtime ID. `None` if that matters and the kubelet has
    /// not reported the ID yet.
    pub fn assignment_of(&self, id: Option<&str>) -> Option<&Assignment> {
        let id_of = |name: &str| self.pod.containers.get(name)?.as_deref();
        self.assignments()
            .find(|(name, _)| name.is_none_or(|name| id.is_some() && id_of(name) == id))
            .map(|(_, assignment)| assignment)
    }

    /// The assignment of the container with this name, if containers have roles of their own.
    pub fn assignment_named(&self, name: &str) -> Option<&Assignment> {
        self.assignments()
            .find(|(container, _)| *container == Some(name))
            .map(|(_, assignment)| assignment)
    }

    /// Each assignment's decision by this process's own reading, even where the server has the last word.
    pub fn own_reading(&self) -> impl Iterator<Item = &Decision> {
        self.assignments().map(|(_, assignment)| {
            let own = assignment.own.as_ref();
            own.map_or(&assignment.decision, |own| &own.decision)
        })
    }

    /// Whether each container has a decision of its own.
    pub fn has_container_roles(&self) -> bool {
        self.assignments().any(|(container, _)| container.is_some())
    }

    /// Why an assignment has no session. A server says only that it refuses, so the fix comes from our own reading.
    pub fn finding_of(&self, assignment: &Assignment, failure: Failure) -> Finding {
        match assignment.own.as_ref().map(|own| &own.decision) {
            Some(Decision::Refused(refusal)) if failure.kind == FailureKind::Refused => Finding {
                detail: failure.message,
                ..refusal.finding(&self.pod)
            },
            _ if failure.kind == FailureKind::NoRole && assignment.is_given_none => {
                Cause::NoRoleByChoice.into()
            }
            _ => failure.into(),
        }
    }

    /// The leases that have been taken for it.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.assignments()
            .filter_map(|(_, assignment)| assignment.leased())
    }

    /// Whether it, or one of its containers, has a valid session.
    pub fn is_served(&self) -> bool {
        self.leases().any(|lease| lease.session().is_some())
    }

    /// What has yet to be read before it can be decided about.
    pub fn pending(&self) -> Option<&Pending> {
        self.assignments()
            .find_map(|(_, assignment)| match &assignment.decision {
                Decision::Refused(Refusal::Pending(pending)) => Some(pending),
                _ => None,
            })
    }

    /// Why it gets nothing at all, if a rule denies it.
    pub fn denial(&self) -> Option<&Refusal> {
        self.assignments()
            .find_map(|(_, assignment)| match &assignment.decision {
                Decision::Refused(denial @ Refusal::Denied(_)) => Some(denial),
                _ => None,
            })
    }

    /// The rule by which the pod is exempt, if it is.
    pub fn exemption(&self) -> Option<&RuleName> {
        self.assignments()
            .find_map(|(_, assignment)| match &assignment.decision {
                Decision::Exempt(rule) => Some(rule),
                _ => None,
            })
    }

    /// Whether the guard lets its packets through. Other exempt pods are relayed, since theirs would be forwarded.
    pub fn is_exempt_on_host(&self) -> bool {
        self.exemption().is_some() && self.pod.host_network
    }

    /// A change of rules is not the pod's doing, so the sessions that it causes must not count against it.
    pub(super) fn refill_allowance(&self) {
        *self.allowance.lock() = SessionAllowance::full();
    }

    /// With the server, an edit of the namespace or of the rules makes a pod's requests new ones. This
    /// leases them at no cost to the pod. The server may be down, so the agent's own reading says which
    /// of the sessions from `before` can stay.
    pub(super) fn carry_over(&self, before: &Entry, cache: &Arc<Cache>) {
        let earlier: HashMap<_, _> = before.assignments().collect();
        for (container, now) in self.assignments() {
            if let Some(earlier) = earlier.get(&container) {
                self.carry_over_one(earlier, now, cache);
            }
        }
    }

    fn carry_over_one(&self, earlier: &Assignment, now: &Assignment, cache: &Arc<Cache>) {
        if let (Some(lease), Some(then)) = (earlier.leased(), &earlier.own)
            && let (Decision::Granted(request), Some(after)) = (&now.decision, &now.own)
        {
            now.lease.get_or_init(|| {
                match lease.session().filter(|_| then.may_keep_session(after)) {
                    Some(session) => {
                        cache.carry_over(request, &self.pod.namespace, Session::clone(&session))
                    }
                    None => cache.lease(request, &self.pod.namespace, UNASKED),
                }
            });
        }
    }

    /// The lease of an assignment that was granted a request. This is where a pod is refused: by its
    /// decision, or for asking for too many sessions.
    pub fn lease<'a>(
        &self,
        assignment: &'a Assignment,
        cache: &Arc<Cache>,
        delay: Duration,
    ) -> Result<Option<&'a Lease>, Refusal> {
        let request = match &assignment.decision {
            Decision::Granted(request) if !self.pod.finished => request,
            Decision::Refused(refusal) => return Err(refusal.clone()),
            _ => return Ok(None),
        };
        // A server makes an entry for each look-up, and those must not each count.
        if assignment.lease.get().is_none() && !cache.has(request) {
            self.allowance.lock().take_one()?;
        }
        Ok(Some(assignment.lease.get_or_init(|| {
            cache.lease(request, &self.pod.namespace, delay)
        })))
    }
}
