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
    seats: Vec<(Option<String>, Seat)>,
    /// When the pod's window began, and the sessions leased in it.
    leased: Arc<Mutex<(Instant, u32)>>,
}

pub struct Seat {
    pub decision: Decision,
    lease: OnceLock<Lease>,
}

impl Seat {
    pub fn leased(&self) -> Option<&Lease> {
        self.lease.get()
    }
}

impl Entry {
    pub fn new(pod: Pod, ruling: Ruling, before: Option<&Entry>) -> Self {
        let earlier = before.iter().filter(|_| !pod.finished).flat_map(|before| before.seats());
        let leases: HashMap<_, _> =
            earlier.filter_map(|(_, seat)| seat.leased()).map(|lease| (lease.request(), lease)).collect();
        let seat = |decision: Decision| {
            let lease = match &decision {
                Decision::Granted(request) if let Some(&lease) = leases.get(request) => lease.clone().into(),
                _ => OnceLock::new(),
            };
            Seat { decision, lease }
        };
        let seats = match ruling {
            Ruling::Pod(decision) => vec![(None, seat(decision))],
            Ruling::Containers(all) => {
                all.into_iter().map(|(name, decision)| (Some(name), seat(decision))).collect()
            }
        };
        let leased = before.map_or_else(|| Arc::new(Mutex::new((Instant::now(), 0))), |it| it.leased.clone());
        Self { pod, seats, leased }
    }

    pub fn seats(&self) -> impl Iterator<Item = (Option<&str>, &Seat)> {
        self.seats.iter().map(|(container, seat)| (container.as_deref(), seat))
    }

    /// The seat of the container with this runtime ID. `None` if that matters and the kubelet has
    /// not reported the ID yet.
    pub fn seat_by_id(&self, id: Option<&str>) -> Option<&Seat> {
        let id_of = |name: &str| self.pod.containers.get(name)?.as_deref();
        self.seats()
            .find(|(name, _)| name.is_none_or(|name| id.is_some() && id_of(name) == id))
            .map(|(_, seat)| seat)
    }

    pub fn is_served(&self) -> bool {
        self.seats().any(|(_, seat)| seat.leased().is_some_and(|lease| lease.session().is_some()))
    }

    pub fn exemption(&self) -> Option<&str> {
        self.seats().find_map(|(_, seat)| match &seat.decision {
            Decision::Exempt(rule) => Some(rule.as_str()),
            _ => None,
        })
    }

    /// The lease of a seat that was granted a request.
    pub fn lease<'a>(
        &self,
        seat: &'a Seat,
        cache: &Arc<Cache>,
        delay: Duration,
    ) -> Result<Option<&'a Lease>, Refusal> {
        let request = match &seat.decision {
            Decision::Granted(request) if !self.pod.finished => request,
            Decision::Refused(refusal) => return Err(refusal.clone()),
            _ => return Ok(None),
        };
        if seat.lease.get().is_none() {
            let mut leased = self.leased.lock();
            if leased.0.elapsed() > WINDOW {
                *leased = (Instant::now(), 0);
            }
            if leased.1 >= SESSIONS {
                return Err(Refusal::TooManyRoles(SESSIONS));
            }
            leased.1 += 1;
        }
        Ok(Some(seat.lease.get_or_init(|| cache.lease(request, delay))))
    }
}
