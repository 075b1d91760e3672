//! The note in which an agent that leaves the node lists its wires, for the next one to copy.

use serde::{Deserialize, Serialize};

/// The file's whole content. It is of use only while that process lives.
#[derive(Serialize, Deserialize)]
pub struct LeftWires {
    pub process: i32,
    pub wires: Vec<LeftWire>,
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
