//! The note in which a process lists the listeners that it holds, for the next agent to copy.

use serde::{Deserialize, Serialize};

/// The file's whole content. It is of use only while that process lives.
#[derive(Serialize, Deserialize)]
pub struct LeftWires {
    pub process: i32,
    pub wires: Vec<LeftWire>,
    #[serde(default)]
    pub listeners: Vec<LeftListener>,
}

/// Two of that process's descriptors. A pod with several ways out has an entry for each, in a row.
#[derive(Serialize, Deserialize)]
pub struct LeftWire {
    /// The UID in the name of the pod's cgroup.
    pub uid: String,
    /// The pod's network namespace.
    pub netns: i32,
    pub listener: i32,
    /// Of the listener's namespace. Descriptors' numbers are reused, and this is not.
    pub cookie: u64,
}

/// The same for a listener on a loopback.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeftListener {
    /// `None` for the host's.
    pub uid: Option<String>,
    /// The socket by which its callers are looked up.
    pub diag: i32,
    pub listener: i32,
    pub cookie: u64,
    /// It was bound in repair mode.
    pub is_forced: bool,
}
