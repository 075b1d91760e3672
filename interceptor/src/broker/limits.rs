//! What one pod, and all pods together, may use. `docs/security.md` lists these for operators.

use std::{
    num::NonZeroU32,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use governor::Quota;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::support::{
    clock,
    fair_share::{FairShare, Place},
    limiter::{self, Limiter},
};

/// For all pods together. A slow one costs a few KiB.
const CONNECTIONS: usize = 1024;
/// Those of them that have sent more than any SDK does. Each of these costs up to 32 KiB more, and takes longer to read.
const BULKY_CONNECTIONS: usize = 64;
/// See [`BULKY_CONNECTIONS`].
pub const USUAL_BYTES: usize = 2048;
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

const fn quota(per_second: u32, at_once: u32) -> Quota {
    let per_second = NonZeroU32::new(per_second).expect("a rate is not zero");
    Quota::per_second(per_second)
        .allow_burst(NonZeroU32::new(at_once).expect("a burst is not zero"))
}

/// One pod's allowances.
pub struct PodLimits {
    /// Tells it from every other pod.
    serial: u64,
    requests: Limiter,
    pace: Mutex<Pace>,
    uncached: Limiter,
    relayed: Limiter,
    assured: Limiter,
}

/// How many of a pod's requests were let through, second by second.
#[derive(Default)]
struct Pace {
    second: i64,
    count: u32,
    highest: u32,
}

impl PodLimits {
    pub fn new(requests_per_second: NonZeroU32) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let burst = requests_per_second.saturating_mul(BURST_SECONDS);
        Self {
            serial: MADE.fetch_add(1, Relaxed),
            requests: limiter::direct(Quota::per_second(requests_per_second).allow_burst(burst)),
            pace: Mutex::default(),
            uncached: limiter::direct(UNCACHED),
            relayed: limiter::direct(RELAYED),
            assured: limiter::direct(ASSURED_UPSTREAM),
        }
    }

    /// Counts a request, and tells whether it may be answered.
    pub fn may_request(&self) -> bool {
        if self.requests.check().is_err() {
            return false;
        }
        let second = clock::now().as_second();
        let mut pace = self.pace.lock();
        let count = if pace.second == second {
            pace.count + 1
        } else {
            1
        };
        *pace = Pace {
            second,
            count,
            highest: pace.highest.max(count),
        };
        true
    }

    /// The most requests that were let through in one second.
    pub fn highest_rate(&self) -> u32 {
        self.pace.lock().highest
    }
}

/// The budgets that all pods share.
pub struct NodeLimits {
    connections: FairShare<u64>,
    bulky_connections: FairShare<u64>,
    upstream: Limiter,
}

impl Default for NodeLimits {
    fn default() -> Self {
        Self {
            connections: FairShare::new(CONNECTIONS, CONNECTIONS),
            bulky_connections: FairShare::new(BULKY_CONNECTIONS, BULKY_CONNECTIONS),
            upstream: limiter::direct(NODE_UPSTREAM),
        }
    }
}

impl NodeLimits {
    /// See [`FairShare::admit`].
    pub fn admit(&self, pod: &PodLimits, evicted: CancellationToken) -> Place<u64> {
        self.connections.admit(pod.serial, evicted)
    }

    /// The same for a connection that has sent more than [`USUAL_BYTES`].
    pub fn admit_bulky(&self, pod: &PodLimits, evicted: CancellationToken) -> Place<u64> {
        self.bulky_connections.admit(pod.serial, evicted)
    }

    /// Counts a request for metadata that is not cached, and tells whether it may go.
    pub fn may_read(&self, pod: &PodLimits) -> bool {
        pod.uncached.check().is_ok() && self.has_room_for(pod)
    }

    /// The same for an exempt pod's request.
    pub fn may_relay(&self, pod: &PodLimits) -> bool {
        pod.relayed.check().is_ok() && self.has_room_for(pod)
    }

    fn has_room_for(&self, pod: &PodLimits) -> bool {
        self.upstream.check().is_ok() || pod.assured.check().is_ok()
    }
}
