//! What a node's agents have written down since it booted, so that none undoes what another decided.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The only one that this release reads or writes.
pub const VERSION: u32 = 1;

/// The content of `ledger.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entries {
    pub version: u32,
    /// The instance that went on duty last.
    pub signed_by: String,
    /// Each `--accept-loss` that was brought here, and the instance that may use it, if one may.
    pub acceptances: BTreeMap<String, Option<String>>,
    /// The key of the label that holds the node. Taking that label off opens it.
    pub held_by_label: Option<String>,
    pub first_guard: Option<FirstGuard>,
}

/// How an enforcing agent found a node that had no hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FirstGuard {
    pub had_boot_guard: bool,
    /// The pods that ran already, by the UID in their cgroups' names.
    pub early_pods: BTreeMap<String, EarlyPod>,
    /// The guard is up, so there are no more of those.
    pub is_up: bool,
    /// An administrator knows that they ran unguarded.
    pub is_acknowledged: bool,
    /// An administrator has said what becomes of the add-ons among them.
    pub are_add_ons_decided: bool,
}

/// A pod that started before the guard.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EarlyPod {
    pub started: Timestamp,
    pub host_network: bool,
}

impl FirstGuard {
    /// Those that nothing of ours kept from the real service. A boot guard stops only forwarded packets.
    pub fn unguarded(&self) -> impl Iterator<Item = (&String, &EarlyPod)> {
        let was_unguarded = |pod: &EarlyPod| pod.host_network || !self.had_boot_guard;
        self.early_pods
            .iter()
            .filter(move |(_, pod)| was_unguarded(pod))
    }
}
