//! The message that names who stops a change, why, and how to go ahead all the same.

use std::collections::{BTreeMap, BTreeSet};

use super::Loss;
use crate::settings::AcceptedLoss;

/// The message must fit in a probe's output, and mostly in an Event's 1 KiB.
const SHOWN_CAUSES: usize = 3;
const SHOWN_PODS: usize = 5;
/// Past this many namespaces, the hint accepts the loss for all.
const HINTED_NAMESPACES: usize = 8;

/// A change would take credentials from running pods.
#[derive(Debug, thiserror::Error)]
#[error("{losses}. To go ahead all the same, upgrade with --set 'acceptLoss={{{hint}}}'")]
pub struct Blocked {
    losses: String,
    hint: String,
}

impl Blocked {
    /// The hint keeps what is `in_force`, and repeats nothing that is `spent`.
    pub(super) fn new(losses: &[Loss], in_force: &[&AcceptedLoss], spent: &[String]) -> Self {
        let mut namespaces: BTreeSet<_> = losses
            .iter()
            .map(|loss| loss.entry.pod.namespace.as_str())
            .collect();
        if namespaces.len() > HINTED_NAMESPACES {
            namespaces = [AcceptedLoss::ALL].into();
        }
        let unspent = |namespace: &str| {
            let again = (2..).map(|round| format!("{namespace}@{round}"));
            std::iter::once(namespace.to_owned())
                .chain(again)
                .find(|entry| !spent.contains(entry))
        };
        let kept = in_force.iter().map(ToString::to_string);
        let hint: Vec<_> = kept
            .chain(namespaces.into_iter().filter_map(unspent))
            .collect();
        Self {
            losses: describe(losses),
            hint: hint.join(","),
        }
    }
}

/// How many pods, and the first of them by cause.
pub fn describe(losses: &[Loss]) -> String {
    let mut by_cause = BTreeMap::<_, BTreeSet<_>>::new();
    for loss in losses {
        by_cause
            .entry(loss.cause.as_str())
            .or_default()
            .insert(loss.entry.pod.title());
    }
    let count = by_cause.values().flatten().collect::<BTreeSet<_>>().len();
    let mut parts = vec![format!("{count} pod(s) would get no credentials")];
    let mut groups = by_cause.iter();
    for (cause, pods) in groups.by_ref().take(SHOWN_CAUSES) {
        parts.push(format!("for {}: {cause}", some_of(pods.iter())));
    }
    if groups.len() > 0 {
        parts.push(format!(
            "for other causes, {}",
            some_of(groups.flat_map(|(_, pods)| pods))
        ));
    }
    parts.join("; ")
}

fn some_of<'a>(mut pods: impl Iterator<Item = &'a String>) -> String {
    let shown: Vec<_> = pods.by_ref().take(SHOWN_PODS).map(String::as_str).collect();
    match pods.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
