//! The inventory as a table, and as CSV.

use anyhow::Result;

use crate::{
    cli::output::{BAD, NOTE, PLAIN, paint, table},
    formats::inventory::{Inventory, Workload},
};

const COLUMNS: [&str; 8] = [
    "NAMESPACE",
    "WORKLOAD",
    "ACCOUNT",
    "PODS",
    "ROLE NOW",
    "WOULD GET",
    "IMDS",
    "LAST CALL",
];

/// In CSV it comes last, so that the other columns keep their places.
const SOURCE: &str = "SOURCE";
const STILL_CALLS: &str = "it has credentials of its own, and asks us all the same: update its SDK before you take its role away";
const START_UNSEEN: &str =
    "it started before the record did, and some add-ons call only then: restart it, and look again";
const UNUSED: &str = "every workload that was seen with its role has moved on";

fn sources(workload: &Workload) -> String {
    Vec::from_iter(workload.sources.iter().map(ToString::to_string)).join(" ")
}

fn cells(workload: &Workload) -> [String; COLUMNS.len()] {
    let imds = match workload.calls.values().map(|called| called.imdsv1).max() {
        Some(true) => "v1",
        Some(false) => "v2",
        None => "",
    };
    let roles_now = joined(&workload.roles_now);
    [
        workload.namespace.clone(),
        workload.workload.clone(),
        workload.service_account.clone(),
        workload.pods.to_string(),
        if roles_now.is_empty() {
            "not seen".into()
        } else {
            roles_now
        },
        workload.would_get.clone(),
        imds.into(),
        workload
            .last_call
            .map_or("never".into(), |time| format!("{time:.0}")),
    ]
}

/// An empty item is the listing of the whole tree.
fn joined<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(
        items
            .into_iter()
            .map(|item| if item.is_empty() { "/" } else { item }),
    )
    .join(" ")
}

/// The workloads, and below them what is worth a note.
pub fn tables(inventory: &Inventory, is_wide: bool) -> String {
    let rows = inventory.workloads.iter().map(|workload| {
        let [namespace, name, account, pods, now, later, imds, last] = cells(workload);
        [
            namespace,
            name,
            account,
            pods,
            sources(workload),
            now,
            later,
            imds,
            last,
        ]
        .map(|cell| paint(PLAIN, cell))
    });
    let [namespace, name, account, pods, now, later, imds, last] = COLUMNS;
    let heading = [
        namespace, name, account, pods, SOURCE, now, later, imds, last,
    ];
    let notes = inventory.workloads.iter().flat_map(|workload| {
        let notes = [
            (
                PLAIN,
                "runs on",
                joined(workload.nodes.iter().filter(|_| is_wide)),
            ),
            (PLAIN, "called", joined(workload.calls.keys())),
            (BAD, "would fail", joined(&workload.would_fail)),
            (
                NOTE,
                "refused",
                workload.refusal.clone().unwrap_or_default(),
            ),
            (
                BAD,
                "still calls",
                String::from_iter(workload.still_calls.then_some(STILL_CALLS)),
            ),
            (
                NOTE,
                "restart",
                String::from_iter(workload.start_unseen.then_some(START_UNSEEN)),
            ),
        ];
        let title = paint(
            PLAIN,
            format_args!("{}/{}", workload.namespace, workload.workload),
        );
        let notes = notes.into_iter().filter(|(.., detail)| !detail.is_empty());
        notes.map(move |(style, what, detail)| {
            [title.clone(), paint(style, what), paint(PLAIN, detail)]
        })
    });
    let of_host = inventory.blocked_host_cgroups.iter().map(|cgroup| {
        [
            paint(PLAIN, cgroup),
            paint(BAD, "would fail"),
            "it is outside any pod".into(),
        ]
    });
    let of_rules = inventory.unused_rules.iter().map(|rule| {
        [
            paint(PLAIN, format_args!("rule {rule}")),
            paint(NOTE, "unused"),
            UNUSED.into(),
        ]
    });
    format!(
        "{}\n\n{}",
        table(Some(heading), rows),
        table(None, notes.chain(of_host).chain(of_rules))
    )
    .trim_end()
    .into()
}

/// A row for each workload.
pub fn csv(inventory: &Inventory) -> Result<String> {
    // A spreadsheet would run a cell that begins so, and a tenant chooses paths and roles' names.
    let as_text = |cell: String| {
        if cell.starts_with(['=', '+', '-', '@']) {
            format!("'{cell}")
        } else {
            cell
        }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(
        COLUMNS
            .iter()
            .chain(&["CALLED", "WOULD FAIL", SOURCE, "STILL CALLS"]),
    )?;
    for workload in &inventory.workloads {
        let more = [
            joined(workload.calls.keys()),
            joined(&workload.would_fail),
            sources(workload),
            workload.still_calls.to_string(),
        ];
        writer.write_record(cells(workload).into_iter().chain(more).map(as_text))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end().into())
}
