//! kube2iam and kiam.

mod dialect;
mod metrics;
pub mod profiles;

pub use self::{dialect::Dialect, metrics::Inherited, profiles::Profile};
