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
#[error("{losses}{advice}")]
pub struct Blocked {
    pub(super) losses: String,
    advice: String,
}

fn accepting(entries: &[String]) -> String {
    format!(
        ". To go ahead all the same, repeat the upgrade with --set 'acceptLoss={{{}}}'",
        entries.join(",")
    )
}

impl Blocked {
    /// For a proof that could not be made. It is tried again.
    pub fn unproven() -> Self {
        Self {
            losses: "the record of pods' calls could not be read".into(),
            advice: String::new(),
        }
    }

    /// For losses that are no one namespace's.
    pub(super) fn of_all(losses: String, spent: &[String]) -> Self {
        let advice = accepting(unspent(AcceptedLoss::ALL, spent).as_slice());
        Self { losses, advice }
    }

    /// The hint keeps what is `in_force` and names a namespace that `exists`. It repeats nothing that is `spent`.
    pub(super) fn new(
        losses: &[Loss],
        in_force: &[&AcceptedLoss],
        spent: &[String],
        exists: impl Fn(&str) -> bool,
    ) -> Self {
        let mut namespaces: BTreeSet<_> = losses
            .iter()
            .map(|loss| loss.entry.pod.namespace.as_str())
            .collect();
        if namespaces.len() > HINTED_NAMESPACES {
            namespaces = [AcceptedLoss::ALL].into();
        }
        let (kept, unknown): (Vec<&AcceptedLoss>, Vec<_>) = in_force
            .iter()
            .partition(|accepted| exists(accepted.namespace()));
        let added: Vec<_> = namespaces
            .into_iter()
            .filter_map(|namespace| unspent(namespace, spent))
            .collect();
        let mut remark = String::new();
        if added.iter().any(|entry| entry.contains('@')) {
            remark += " (an entry counts for one change, and a new @ suffix renews it)";
        }
        for accepted in unknown {
            remark += &format!(" (there is no namespace {})", accepted.namespace());
        }
        let hint: Vec<_> = kept.iter().map(ToString::to_string).chain(added).collect();
        Self {
            losses: describe(losses),
            advice: accepting(&hint) + &remark,
        }
    }
}

fn unspent(namespace: &str, spent: &[String]) -> Option<String> {
    let again = (2..).map(|round| format!("{namespace}@{round}"));
    std::iter::once(namespace.to_owned())
        .chain(again)
        .find(|entry| !spent.contains(entry))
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
    let mut parts = vec![format!("{count} pod(s) would be refused")];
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
