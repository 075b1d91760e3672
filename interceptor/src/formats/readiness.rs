//! Readiness is a set of named things that are outstanding, each with its reason.

use std::collections::BTreeMap;

use super::report::WatchHealth;

/// A daemon is ready when this is empty.
pub type Outstanding = BTreeMap<String, String>;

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
