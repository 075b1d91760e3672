//! What `verify` and `helm test` find from inside one pod.

use serde::{Deserialize, Serialize};

/// In order of how much they need attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Exposure {
    Closed,
    NotChecked,
    Open,
}

/// One thing that was tried.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// `IPv4` or `IPv6`, unless nothing could be sent.
    pub by: String,
    pub what: String,
    pub result: Exposure,
    pub detail: String,
}
