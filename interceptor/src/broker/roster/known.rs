//! The roster's facts, and the last decision about each pod.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::news::Stamp;
use crate::{
    broker::Entry,
    model::{Pod, ServiceAccount},
    policy::{NamespaceRules, RulesInForce},
    support::clock::Moment,
};

/// Only the writer changes it.
#[derive(Default)]
pub(super) struct Known {
    /// By the UID in their cgroup's name.
    pub pods: HashMap<String, KnownPod>,
    /// Objects that claim to mirror a static pod, by their own UID. A claim earns no entry.
    pub mirrors: HashMap<String, (Stamp, Pod)>,
    pub namespaces: HashMap<String, (Stamp, Arc<NamespaceRules>)>,
    /// By namespace and name.
    pub accounts: HashMap<(String, String), Arc<ServiceAccount>>,
    pub rules: Arc<RulesInForce>,
    /// When rules last came from a checkpoint.
    pub rules_restored: Moment,
    /// The highest version that the API server has given for any pod, or zero before the first.
    pub newest_pod: u64,
}

pub(super) struct KnownPod {
    pub stamp: Stamp,
    pub pod: Arc<Pod>,
    /// `None` until the first decision is made.
    pub entry: Option<Arc<Entry>>,
}

impl Known {
    pub fn namespaces_of_pods(&self) -> HashSet<&String> {
        let pods = self.pods.values();
        pods.map(|known| &known.pod.namespace).collect()
    }
}
