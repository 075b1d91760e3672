//! What `status`, `explain` and `tail` report. With `-o json` these are the output, so fields may be
//! added, and never renamed or removed.

use serde::{Deserialize, Serialize};

use crate::{
    broker::Call,
    cluster::WatchHealth,
    kernel::{Counters, Mode},
    support::readiness::Outstanding,
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub node: String,
    pub version: String,
    pub mode: Mode,
    /// Every hook is attached, and a call through them was answered.
    pub hooks: bool,
    pub ready: bool,
    pub waiting_for: Outstanding,
    pub watches: Vec<WatchHealth>,
    pub pods: usize,
    /// Pods that have a valid session.
    pub pods_served: usize,
    pub sessions: usize,
    pub lowest_lifetime_seconds: Option<u64>,
    /// Why fetches are failing.
    pub session_errors: Vec<String>,
    pub refused_pods: Vec<String>,
    pub imdsv1_pods: Vec<String>,
    pub node_role_pods: Vec<String>,
    pub listeners: usize,
    pub kernel: Counters,
    /// The interfaces that have the guard.
    pub uplinks: Vec<String>,
    /// What the operator should mend, though it makes no agent unready.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub pod: String,
    pub node: String,
    pub verdict: Diagnosis,
    pub cause: String,
    pub fix: Option<String>,
    pub trust_policy: Option<serde_json::Value>,
    pub steps: Vec<Step>,
    pub calls: Vec<Call>,
}

/// In order of how much they need attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Diagnosis {
    NoRole,
    Fine,
    Exempt,
    NeverCalled,
    NotIntercepted,
    Refused,
    StsRefused,
    #[serde(other)]
    Unavailable,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub ok: bool,
    pub name: String,
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
pub struct Tailed {
    pub node: String,
    /// `namespace/name`, if the caller is a known pod.
    pub pod: Option<String>,
    #[serde(flatten)]
    pub call: Call,
}

#[derive(Serialize, Deserialize)]
pub struct Flushed {
    /// A node's name, or `server`.
    pub place: String,
    pub sessions: usize,
}
