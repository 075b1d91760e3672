//! Everything that is particular to kube2iam and kiam. No other code asks which of them is meant.
//!
//! May use: policy.

mod dialect;
mod metrics;
mod profiles;

pub use self::{
    dialect::{Dialect, EventReasons},
    profiles::{Profile, Translation},
};
