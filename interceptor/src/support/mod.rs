//! Helpers that know nothing of pods or roles' rules.
//!
//! May use: nothing.

pub mod admin;
pub mod background;
pub mod backoff;
pub mod clock;
pub mod fair_share;
pub mod files;
pub mod http;
pub mod jwt;
pub mod limiter;
pub mod logs;
pub mod metrics;
pub mod tls;
pub mod warning;
pub mod yaml;

pub use self::metrics::metrics;
