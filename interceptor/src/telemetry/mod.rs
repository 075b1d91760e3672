//! Logs and metrics.

mod inherited;
pub mod logs;
mod metrics;
mod words;

pub use self::{
    metrics::{Gauges, metrics},
    words::{Outcome, Route},
};
