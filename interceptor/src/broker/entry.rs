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
    cluster::Pod,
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
    /// When the pod's window began, and the sessions leased in it.
    leased: Arc<Mutex<(Instant, u32)>>,
}

pub struct Assignment {
    pub decision: Decision,
    lease: OnceLock<Lease>,
}

impl Assignment {
    pub fn leased(&self) -> Option<&Lease> {
        self.lease.get()
    }
}

impl Entry {
    pub fn new(pod: Pod, ruling: Ruling, before: Option<&Entry>) -> Self {
        let earlier = before.iter().filter(|_| !pod.finished).flat_map(|before| before.assignments());
        let leases: HashMap<_, _> = earlier
            .filter_map(|(_, assignment)| assignment.leased())
            .map(|lease| (lease.request(), lease))
            .collect();
        let assignment = |decision: Decision| {
            let lease = match &decision {
                Decision::Granted(request) if let Some(&lease) = leases.get(request) => lease.clone().into(),
                _ => OnceLock::new(),
            };
            Assignment { decision, lease }
        };
        let assignments = match ruling {
            Ruling::Pod(decision) => vec![(None, assignment(decision))],
            Ruling::Containers(all) => {
                all.into_iter().map(|(name, decision)| (Some(name), assignment(decision))).collect()
            }
        };
        let leased = before.map_or_else(|| Arc::new(Mutex::new((Instant::now(), 0))), |it| it.leased.clone());
        Self { pod, assignments, leased }
    }

    pub fn assignments(&self) -> impl Iterator<Item = (Option<&str>, &Assignment)> {
        self.assignments.iter().map(|(container, assignment)| (container.as_deref(), assignment))
    }

    /// The assignment of the container with this runtime ID. `None` if that matters and the kubelet has
    /// not reported the ID yet.
    pub fn assignment_of(&self, id: Option<&str>) -> Option<&Assignment> {
        let id_of = |name: &str| self.pod.containers.get(name)?.as_deref();
        self.assignments()
            .find(|(name, _)| name.is_none_or(|name| id.is_some() && id_of(name) == id))
            .map(|(_, assignment)| assignment)
    }

    pub fn is_served(&self) -> bool {
        self.assignments()
            .any(|(_, assignment)| assignment.leased().is_some_and(|lease| lease.session().is_some()))
    }

    pub fn exemption(&self) -> Option<&str> {
        self.assignments().find_map(|(_, assignment)| match &assignment.decision {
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
            let mut leased = self.leased.lock();
            if leased.0.elapsed() > WINDOW {
                *leased = (Instant::now(), 0);
            }
            if leased.1 >= SESSIONS {
                return Err(Refusal::TooManyRoles(SESSIONS));
            }
            leased.1 += 1;
        }
        Ok(Some(assignment.lease.get_or_init(|| cache.lease(request, delay))))
    }
}
