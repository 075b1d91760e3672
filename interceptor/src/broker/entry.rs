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
    model::Pod,
    policy::{Decision, Refusal, Ruling},
};

/// How many different sessions one pod can have fetched in a window, by changing its annotations.
const SESSIONS: u32 = 32;
const WINDOW: Duration = Duration::from_secs(600);

/// It never changes: a change to the pod or the decision makes a new entry.
pub struct Entry {
    pub pod: Pod,
    /// One for the whole pod, or one for each container, by name.
    assignments: Vec<(Option<String>, Assignment)>,
    /// It passes from each entry of a pod to the next.
    allowance: Arc<Mutex<SessionAllowance>>,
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
            return Err(Refusal::TooManyRoles(SESSIONS));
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
        let assignments = match ruling {
            Ruling::Pod(decision) => vec![(None, assignment(decision))],
            Ruling::Containers(all) => all
                .into_iter()
                .map(|(name, decision)| (Some(name), assignment(decision)))
                .collect(),
        };
        let allowance = before.map_or_else(
            || Arc::new(SessionAllowance::full().into()),
            |before| before.allowance.clone(),
        );
        Self {
            pod,
            assignments,
            allowance,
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

    /// The lease of an assignment that was granted a request.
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
