//! Waits that double, with jitter, so that a fleet does not retry in step.

use std::time::Duration;

/// The first wait, and the longest that it doubles to.
#[derive(Clone, Copy)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The wait after this many failures in a row: between half and all of the doubled step.
    pub fn after(self, failures: u32) -> Duration {
        let step = self
            .first
            .saturating_mul(1 << failures.saturating_sub(1).min(20))
            .min(self.longest);
        step.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
