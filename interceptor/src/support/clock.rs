//! The wall clock. Tests run it on tokio's paused time, and make it jump.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use jiff::Timestamp;

/// Says which of two events in this process came first. No two are equal, and the default is before all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    /// Later than every one so far.
    pub fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

/// The time of day, which may jump.
#[cfg(not(test))]
pub fn now() -> Timestamp {
    Timestamp::now()
}

#[cfg(test)]
pub use simulated::jump;
#[cfg(test)]
pub use simulated::now;
#[cfg(test)]
pub use simulated::true_time;

/// The time left before `then`, or zero.
pub fn until(then: Timestamp) -> Duration {
    then.duration_since(now()).try_into().unwrap_or_default()
}

/// A span as people say it, in its two largest units: `41m 7s`.
pub fn spoken(span: Duration) -> String {
    let whole = humantime::format_duration(Duration::from_secs(span.as_secs())).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod simulated {
    use std::cell::Cell;

    use jiff::{SignedDuration, Timestamp};
    use tokio::time::Instant;

    thread_local! {
        static START: Instant = Instant::now();
        static ERROR: Cell<SignedDuration> = const { Cell::new(SignedDuration::ZERO) };
    }

    /// What AWS's clock says: 2026-01-01 when the test begins.
    pub fn true_time() -> Timestamp {
        Timestamp::constant(1_767_225_600, 0) + START.with(Instant::elapsed)
    }

    pub fn now() -> Timestamp {
        true_time() + ERROR.get()
    }

    /// Sets how far this node's clock is from the true time.
    pub fn jump(error: SignedDuration) {
        ERROR.set(error);
    }
}
