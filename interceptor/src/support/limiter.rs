//! Rate limiters on tokio's clock, which tests can pause.

use std::{hash::Hash, time::Instant};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed, keyed::HashMapStateStore},
};

/// One allowance.
pub type Limiter = RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Instant>>;
/// An allowance for each key.
pub type KeyedLimiter<Key> =
    RateLimiter<Key, HashMapStateStore<Key>, TokioClock, NoOpMiddleware<Instant>>;

/// Outside tests, it is the system's monotonic clock.
pub struct TokioClock;

impl Clock for TokioClock {
    type Instant = Instant;

    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }
}

/// Starts with a full allowance.
pub fn direct(quota: Quota) -> Limiter {
    RateLimiter::direct_with_clock(quota, TokioClock)
}

/// Each key starts with a full allowance.
pub fn keyed<Key: Hash + Eq + Clone>(quota: Quota) -> KeyedLimiter<Key> {
    RateLimiter::hashmap_with_clock(quota, TokioClock)
}
