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

/// The ports that kube2iam and kiam's agent answer pods on, unless they are told otherwise.
pub const USUAL_PORTS: [u16; 2] = [8181, 3100];

/// Whether an account is named as kiam's charts name its server's.
pub fn is_kiam_server(service_account: &str) -> bool {
    service_account.ends_with("kiam-server")
}
