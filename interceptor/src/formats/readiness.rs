//! Readiness is a set of named things that are outstanding, each with its reason.

use std::collections::BTreeMap;

use super::report::WatchHealth;

/// A daemon is ready when this is empty.
pub type Outstanding = BTreeMap<String, String>;

/// The key for an agent that is loading.
pub const START: &str = "start";
/// The key for an agent that has loaded, and is not on duty yet.
pub const DUTY: &str = "duty";
/// The key for hostNetwork pods' listener.
pub const HOST_LISTENER: &str = "host-listener";
/// The key for a node that is not in the mode that is wanted.
pub const TAKEOVER: &str = "takeover";

/// Whether a rollout, or new pods, should wait. Any hostNetwork pod can take the listener's port,
/// so that alone is no reason.
pub fn is_blocking(outstanding: &Outstanding) -> bool {
    outstanding.keys().any(|key| key != HOST_LISTENER)
}

/// A watch counts only until its first list: a later outage changes nothing for known pods.
pub fn unlisted(watches: &[WatchHealth]) -> Outstanding {
    let reason = |watch: &WatchHealth| {
        watch
            .error
            .clone()
            .unwrap_or("the first list has not arrived".into())
    };
    watches
        .iter()
        .filter(|watch| !watch.listed)
        .map(|watch| (watch.resource.clone(), reason(watch)))
        .collect()
}

/// One line for each.
pub fn describe(outstanding: &Outstanding) -> String {
    let lines: Vec<_> = outstanding
        .iter()
        .map(|(name, why)| format!("waiting for {name}: {why}"))
        .collect();
    lines.join("\n")
}
