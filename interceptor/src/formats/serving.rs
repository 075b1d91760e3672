//! What an agent or a server tells its successor: whom it serves now.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A successor goes ahead only if it would serve all of these too.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Serving {
    pub pods: Vec<Served>,
    /// Whom it asks for sessions as, if that is known.
    pub principal: Option<String>,
    /// Its `--accept-loss`, and its predecessors'. Those were for earlier changes, and are spent.
    pub accepted: Vec<String>,
    /// The most requests that were answered in one second, by the UID of each pod that has called.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rates: BTreeMap<String, u32>,
}

/// A pod, or one container of it, that has credentials.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Served {
    /// The UID in its cgroup's name.
    pub uid: String,
    /// Without one, the pod counts as served if any container is.
    pub container: Option<String>,
    /// It has the node's role, and no session.
    pub exempt: bool,
    /// It calls by the wire.
    pub wired: bool,
    /// A digest of the request that its session was given for.
    pub request: Option<String>,
}
