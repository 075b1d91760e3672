//! The nodes' status for a terminal: the troubled first, and a summary last.

use std::{collections::BTreeSet, time::Duration};

use super::NO_ANSWER;
use crate::{
    cli::output::{BAD, GOOD, NOTE, PLAIN, mark, paint, table},
    formats::{
        boot::{BootGap, CLOSING_THE_GAP},
        report::{Mode, Status},
        revocation::Revocation,
    },
    support::clock::spoken,
};

/// Nodes that are well are listed only as far as this many rows.
const ROWS: usize = 30;

/// In order of how much it needs attention.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Silent,
    Unready,
    Troubled,
    Well,
}

fn health(status: &Status) -> Health {
    let is_troubled = status.crashes > 0
        || status.watches.iter().any(|watch| watch.error.is_some())
        || !status.session_errors.is_empty()
        || !status.warnings.is_empty();
    match status.ready {
        false if status.waiting_for.contains_key(NO_ANSWER) => Health::Silent,
        false => Health::Unready,
        true if is_troubled => Health::Troubled,
        true => Health::Well,
    }
}

/// Every node that is not well is in it.
pub fn of(nodes: &[Status], is_wide: bool) -> String {
    let mut shown: Vec<_> = nodes.iter().collect();
    shown.sort_by_key(|status| health(status));
    let unwell = shown.partition_point(|status| health(status) != Health::Well);
    if !is_wide {
        shown.truncate(unwell.max(ROWS));
    }
    let mut parts = vec![details(&shown)];
    if shown.len() < nodes.len() {
        parts.push(format!(
            "{} more are well; -o wide shows them.",
            nodes.len() - shown.len()
        ));
    }
    parts.extend(revocations(nodes));
    if nodes.len() > 1 {
        parts.push(summary(nodes));
    }
    parts.join("\n\n")
}

/// Each once, however many nodes enforce it.
fn revocations(nodes: &[Status]) -> Option<String> {
    let all: BTreeSet<_> = nodes
        .iter()
        .flat_map(|status| &status.rules.revoked)
        .collect();
    let row = |revocation: &&Revocation| {
        let since = revocation.since.map(|since| format!("{since:.0}"));
        let lift = format!("interceptor revoke {} --lift", revocation.target);
        [
            paint(NOTE, revocation.subject()),
            since.unwrap_or_default(),
            paint(PLAIN, &revocation.by),
            paint(PLAIN, lift),
        ]
    };
    (!all.is_empty()).then(|| {
        table(
            Some(["REVOKED", "SINCE", "BY", "TO LIFT IT"]),
            all.iter().map(row),
        )
    })
}

fn summary(nodes: &[Status]) -> String {
    let those = |wanted| nodes.iter().filter(move |status| health(status) == wanted);
    let count = |wanted| those(wanted).count();
    let mut summary = format!(
        "{} nodes: {} did not answer, {} not ready, {} with warnings, {} well",
        nodes.len(),
        count(Health::Silent),
        count(Health::Unready),
        count(Health::Troubled),
        count(Health::Well)
    );
    let silent: Vec<_> = those(Health::Silent)
        .map(|status| status.node.as_str())
        .collect();
    if !silent.is_empty() {
        summary += &format!(
            "\n{} {}",
            paint(BAD, "No answer from"),
            paint(PLAIN, silent.join(", "))
        );
    }
    summary
}

/// Why it is open on a node that is meant to be guarded.
fn boot_gap(status: &Status) -> Option<String> {
    let options = status.metadata_options?;
    let fault = status.boot_guard_fault.as_ref()?;
    (status.boot_gap == BootGap::Open)
        .then(|| format!("{options}, and there is no boot guard, since {fault}: {CLOSING_THE_GAP}"))
}

fn details(nodes: &[&Status]) -> String {
    let seconds = |seconds: Option<u64>| {
        seconds.map_or("-".into(), |seconds| spoken(Duration::from_secs(seconds)))
    };
    let row = |status: &&Status| {
        let watches_work = status.watches.iter().all(|watch| watch.error.is_none());
        let mode = if status.version.is_empty() {
            "unknown".into()
        } else if status.audit && status.mode == Mode::Standby {
            "audit".into()
        } else {
            status.mode.to_string()
        };
        [
            paint(PLAIN, &status.node),
            paint(
                if status.mode == Mode::Active {
                    GOOD
                } else {
                    NOTE
                },
                mode,
            ),
            mark(status.ready),
            mark(status.hooks),
            paint(
                if status.boot_gap == BootGap::Open {
                    NOTE
                } else {
                    PLAIN
                },
                status.boot_gap,
            ),
            paint(
                if watches_work { PLAIN } else { BAD },
                seconds(status.watches.iter().map(|watch| watch.age_seconds).max()),
            ),
            format!("{}/{}", status.pods_served, status.pods),
            seconds(status.lowest_lifetime_seconds),
            paint(PLAIN, &status.version),
        ]
    };
    let header = [
        "NODE",
        "MODE",
        "READY",
        "HOOKS",
        "BOOT GAP",
        "WATCH AGE",
        "PODS SERVED",
        "LOWEST LIFETIME",
        "VERSION",
    ];
    let notes = nodes.iter().flat_map(|status| {
        let waiting = status
            .waiting_for
            .iter()
            .map(|(name, why)| (BAD, format!("waiting for {name}"), why.clone()));
        let failing = status.watches.iter().filter(|watch| watch.listed);
        let failing = failing.filter_map(|watch| {
            Some((
                BAD,
                format!("watch of {}", watch.resource),
                watch.error.clone()?,
            ))
        });
        let errors = status
            .session_errors
            .iter()
            .map(|error| (BAD, "cannot fetch".into(), error.clone()));
        // In standby, others have it too, and `inventory` names them.
        let exempt = match status.mode {
            Mode::Standby => "will keep the node's role",
            _ => "use the node's role",
        };
        let lists = [
            ("refused", &status.refused_pods),
            ("blocked host cgroups", &status.blocked_host_cgroups),
            ("use IMDSv1", &status.imdsv1_pods),
            (exempt, &status.node_role_pods),
        ];
        let lists = lists
            .into_iter()
            .filter(|(_, pods)| !pods.is_empty())
            .map(|(what, pods)| (NOTE, what.into(), pods.join(", ")));
        let warnings = status
            .warnings
            .iter()
            .map(|warning| (NOTE, "warning".into(), warning.clone()));
        let crashes = (status.crashes > 0).then(|| {
            (
                NOTE,
                "crashes".into(),
                format!("{}: see the agent's log", status.crashes),
            )
        });
        let notes = waiting
            .chain(crashes)
            .chain(failing)
            .chain(errors)
            .chain(boot_gap(status).map(|why| (NOTE, "boot gap".into(), why)))
            .chain(warnings)
            .chain(lists);
        notes.map(|(style, what, detail)| {
            [
                paint(PLAIN, &status.node),
                paint(style, what),
                paint(PLAIN, detail),
            ]
        })
    });
    format!(
        "{}\n\n{}",
        table(Some(header), nodes.iter().map(row)),
        table(None, notes)
    )
    .trim_end()
    .into()
}
