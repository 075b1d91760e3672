//! What is kept about each pod that calls: its limits, so that it cannot starve the others, and its
//! recent calls.

use std::{
    collections::VecDeque,
    num::NonZeroU32,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Search;
use crate::model::{Outcome, Route};

/// A burst may take this many seconds' worth of requests.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(4).unwrap();
/// One pod's requests that are not in the cache, and so reach the real service.
const UNCACHED: Quota = quota(10, 100);
/// One exempt pod's requests. 200 workers that start at once make 600.
const RELAYED: Quota = quota(50, 600);
/// All pods' together: half of what EC2's 1,024 packets a second allow, so that the host keeps the rest.
const NODE_UPSTREAM: Quota = quota(100, 1000);
/// What a pod gets even when the others have used that up.
const ASSURED_UPSTREAM: Quota = quota(1, 20);
const REMEMBERED_CALLS: usize = 8;
/// More than the paths that an add-on polls, so that each is audited once.
const REMEMBERED_AUDITS: usize = 32;
const EVENT_GAP: Duration = Duration::from_secs(10);
const SAME_EVENT_GAP: Duration = Duration::from_secs(300);

const fn quota(per_second: u32, at_once: u32) -> Quota {
    let per_second = NonZeroU32::new(per_second).expect("a rate is not zero");
    Quota::per_second(per_second).allow_burst(NonZeroU32::new(at_once).expect("a burst is not zero"))
}

/// What all pods together may ask of the real service.
pub struct UpstreamBudget(DefaultDirectRateLimiter);

impl Default for UpstreamBudget {
    fn default() -> Self {
        Self(RateLimiter::direct(NODE_UPSTREAM))
    }
}

impl UpstreamBudget {
    /// Counts a request for metadata that is not cached, and tells whether it may go.
    pub fn may_read(&self, visitor: &Visitor) -> bool {
        visitor.uncached.check().is_ok() && self.has_room_for(visitor)
    }

    /// The same for an exempt pod's request.
    pub fn may_relay(&self, visitor: &Visitor) -> bool {
        visitor.relayed.check().is_ok() && self.has_room_for(visitor)
    }

    fn has_room_for(&self, visitor: &Visitor) -> bool {
        self.0.check().is_ok() || visitor.assured.check().is_ok()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    pub time: Timestamp,
    pub cgroup: u64,
    pub route: Route,
    pub outcome: Outcome,
    pub status: u16,
    pub imdsv2: bool,
    pub reason: Option<String>,
}

pub struct Visitor {
    pub requests: DefaultDirectRateLimiter,
    uncached: DefaultDirectRateLimiter,
    relayed: DefaultDirectRateLimiter,
    assured: DefaultDirectRateLimiter,
    /// Tells it from every other visitor.
    pub serial: u64,
    pub search: Search,
    pub history: Mutex<CallHistory>,
}

#[derive(Clone, Default)]
pub struct CallHistory {
    pub calls: VecDeque<Call>,
    pub used_imdsv1: bool,
    pub asked_for_role: bool,
    /// Why its calls were last held without a listener, unless one has arrived since.
    pub cannot_listen: Option<String>,
    /// The last access keys and relayed paths that have an audit record.
    audited: VecDeque<String>,
    last_event: Option<(Instant, Outcome)>,
}

impl Visitor {
    pub fn new(per_second: NonZeroU32) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let requests = Quota::per_second(per_second).allow_burst(per_second.saturating_mul(BURST_SECONDS));
        Self {
            requests: RateLimiter::direct(requests),
            uncached: RateLimiter::direct(UNCACHED),
            relayed: RateLimiter::direct(RELAYED),
            assured: RateLimiter::direct(ASSURED_UPSTREAM),
            serial: MADE.fetch_add(1, Relaxed),
            search: Search::default(),
            history: Mutex::default(),
        }
    }
}

impl CallHistory {
    pub fn record(&mut self, call: Call) {
        self.used_imdsv1 |= !call.imdsv2;
        self.asked_for_role |= matches!(call.route, Route::RoleName | Route::Credentials);
        self.cannot_listen = None;
        remember(&mut self.calls, call, REMEMBERED_CALLS);
    }

    /// True the first time that it is asked about an access key or a path.
    pub fn is_unaudited(&mut self, what: &str) -> bool {
        let new = !self.audited.iter().any(|known| known == what);
        if new {
            remember(&mut self.audited, what.into(), REMEMBERED_AUDITS);
        }
        new
    }

    pub fn may_warn(&mut self, outcome: Outcome) -> bool {
        let gap = |last| if last == outcome { SAME_EVENT_GAP } else { EVENT_GAP };
        let due = self.last_event.is_none_or(|(at, last)| at.elapsed() > gap(last));
        if due {
            self.last_event = Some((Instant::now(), outcome));
        }
        due
    }
}

fn remember<T>(recent: &mut VecDeque<T>, item: T, most: usize) {
    if recent.len() == most {
        recent.pop_front();
    }
    recent.push_back(item);
}
