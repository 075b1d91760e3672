//! Helpers.

pub mod admin;
pub mod background;
pub mod backoff;
pub mod clock;
pub mod fair_share;
pub mod http;
pub mod logs;
pub mod metrics;
pub mod readiness;
pub use self::metrics::metrics;
