//! What is kept about each pod that calls: its limits, so that it cannot starve the others, and its
//! recent calls.

use std::{collections::VecDeque, num::NonZeroU32, sync::Arc, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    roster::Search,
    telemetry::{Outcome, Route},
};

const CONNECTIONS: usize = 1024;
/// A burst may take this many seconds' worth of requests.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(4).unwrap();
/// Requests that are not in the cache and so reach the real service.
const UPSTREAM: Quota =
    Quota::per_second(NonZeroU32::new(10).unwrap()).allow_burst(NonZeroU32::new(100).unwrap());
const REMEMBERED_CALLS: usize = 8;
const EVENT_GAP: Duration = Duration::from_secs(10);
const SAME_EVENT_GAP: Duration = Duration::from_secs(300);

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
    pub(super) requests: DefaultDirectRateLimiter,
    pub(super) upstream_requests: DefaultDirectRateLimiter,
    pub(super) connections: Arc<Semaphore>,
    pub(super) search: Search,
    pub history: Mutex<History>,
}

#[derive(Clone, Default)]
pub struct History {
    pub calls: VecDeque<Call>,
    pub used_imdsv1: bool,
    pub asked_for_role: bool,
    /// Why its calls were last held without a listener, unless one has arrived since.
    pub cannot_listen: Option<String>,
    /// The last few access keys that it was given.
    keys: VecDeque<String>,
    last_event: Option<(Instant, Outcome)>,
}

impl Visitor {
    pub(super) fn new(per_second: NonZeroU32) -> Self {
        let requests = Quota::per_second(per_second).allow_burst(per_second.saturating_mul(BURST_SECONDS));
        Self {
            requests: RateLimiter::direct(requests),
            upstream_requests: RateLimiter::direct(UPSTREAM),
            connections: Arc::new(Semaphore::new(CONNECTIONS)),
            search: Search::default(),
            history: Mutex::default(),
        }
    }
}

impl History {
    pub(super) fn record(&mut self, call: Call) {
        self.used_imdsv1 |= !call.imdsv2;
        self.asked_for_role |= matches!(call.route, Route::RoleName | Route::Credentials);
        self.cannot_listen = None;
        remember(&mut self.calls, call);
    }

    pub(super) fn is_new_key(&mut self, key: &str) -> bool {
        let new = !self.keys.iter().any(|known| known == key);
        if new {
            remember(&mut self.keys, key.into());
        }
        new
    }

    pub(super) fn may_warn(&mut self, outcome: Outcome) -> bool {
        let gap = |last| if last == outcome { SAME_EVENT_GAP } else { EVENT_GAP };
        let due = self.last_event.is_none_or(|(at, last)| at.elapsed() > gap(last));
        if due {
            self.last_event = Some((Instant::now(), outcome));
        }
        due
    }
}

fn remember<T>(recent: &mut VecDeque<T>, item: T) {
    if recent.len() == REMEMBERED_CALLS {
        recent.pop_front();
    }
    recent.push_back(item);
}
