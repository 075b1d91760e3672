//! One pod in the roster.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Cache, Lease};
use crate::{
    model::{Pod, Session},
    policy::{Decision, Refusal, Ruling},
};

/// How many different sessions one pod can have fetched in a window, by changing its annotations.
const SESSIONS: u32 = 32;
const WINDOW: Duration = Duration::from_secs(600);

/// A pod that had no session gains nothing by haste after an edit, unless it calls.
const UNASKED: Duration = Duration::from_secs(1);

/// It never changes: a change to the pod or the decision makes a new entry.
pub struct Entry {
    pub pod: Pod,
    /// One for the whole pod, or one for each container, by name.
    assignments: Vec<(Option<String>, Assignment)>,
    /// It passes from each entry of a pod to the next.
    allowance: Arc<Mutex<SessionAllowance>>,
    /// With the server: the containers, or the pod, that this agent's own policy would refuse.
    pub(super) forbidden: Vec<Option<String>>,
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
    pub fn new(pod: Pod, ruling: Ruling, before: Option<&Entry>) -> Self {
        let earlier = before
            .iter()
            .filter(|_| !pod.finished)
            .flat_map(|before| before.leases());
        let leases: HashMap<_, _> = earlier.map(|lease| (lease.request(), lease)).collect();
        let assignment = |decision: Decision| {
            let lease = match &decision {
                Decision::Granted(request) if let Some(&lease) = leases.get(request) => {
                    lease.clone().into()
                }
                _ => OnceLock::new(),
            };
            Assignment { decision, lease }
        };
        let decisions = ruling.into_decisions().into_iter();
        let assignments = decisions
            .map(|(container, decision)| (container, assignment(decision)))
            .collect();
        let allowance = before.map_or_else(
            || Arc::new(SessionAllowance::full().into()),
            |before| before.allowance.clone(),
        );
        Self {
            pod,
            assignments,
            allowance,
            forbidden: Vec::new(),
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

    /// The leases that have been taken for it.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.assignments()
            .filter_map(|(_, assignment)| assignment.leased())
    }

    /// Whether it, or one of its containers, has a valid session.
    pub fn is_served(&self) -> bool {
        self.leases().any(|lease| lease.session().is_some())
    }

    /// The flag by which the pod is exempt, if it is.
    pub fn exemption(&self) -> Option<&str> {
        self.assignments()
            .find_map(|(_, assignment)| match &assignment.decision {
                Decision::Exempt(rule) => Some(rule.as_str()),
                _ => None,
            })
    }

    /// With the server, an edit of the namespace makes each of its pods' requests a new one. This
    /// leases them at no cost to the pod, with the sessions from `before` that `may_keep` allows.
    pub fn follow_namespace(
        &self,
        before: &Entry,
        cache: &Arc<Cache>,
        may_keep: impl Fn(Option<&str>) -> bool,
    ) {
        for ((container, now), (_, earlier)) in self.assignments().zip(before.assignments()) {
            let (Decision::Granted(request), Some(lease)) = (&now.decision, earlier.leased())
            else {
                continue;
            };
            now.lease
                .get_or_init(|| match lease.session().filter(|_| may_keep(container)) {
                    Some(session) => cache.carry_over(request, Session::clone(&session)),
                    None => cache.lease(request, UNASKED),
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
        if assignment.lease.get().is_none() {
            self.allowance.lock().take_one()?;
        }
        Ok(Some(
            assignment.lease.get_or_init(|| cache.lease(request, delay)),
        ))
    }
}
