//! `inventory`: who can use which role, and who does.

mod suggest;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;

use super::{
    coverage,
    daemons::ask_all,
    output::{self, BAD, Format, NOTE, Output, PLAIN, paint, table},
    reach::{Place, Scope},
};
use crate::{
    formats::{
        admin::Command,
        inventory::{Inventory, Workload},
        record::Coverage,
    },
    support::clock,
};

/// The end of `inventory --help`.
pub const EXAMPLES: &str = "Examples:
  interceptor inventory
  interceptor inventory -n shop -o csv
  interceptor inventory --suggest --trust monitoring > suggested.yaml";

#[derive(clap::Args)]
pub struct Flags {
    /// How to print the result; wide adds the nodes
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = Format::and(&[Format::Wide, Format::Csv]))]
    output: Format,
    /// Print the narrowest chart values that keep everything working
    #[arg(long, conflicts_with = "output")]
    suggest: bool,
    /// Suggest the node's role and its secrets for this namespace's workloads too
    #[arg(
        long,
        value_name = "NAMESPACE",
        value_delimiter = ',',
        requires = "suggest"
    )]
    trust: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    place: Place,
}

/// Returns whether every agent answered.
pub async fn run(flags: &Flags) -> Result<bool> {
    let agents = flags
        .place
        .way()
        .await?
        .agents(flags.place.node.as_deref())
        .await?;
    let mut of_nodes = Vec::new();
    let mut silent = Vec::new();
    for (agent, answer) in agents
        .iter()
        .zip(ask_all::<Inventory>(&agents, &Command::Inventory).await)
    {
        match answer {
            Ok(mut inventory) => {
                if inventory.coverage.is_empty() {
                    inventory
                        .coverage
                        .insert(agent.node().into(), Coverage::default());
                }
                of_nodes.push(inventory);
            }
            Err(error) => {
                output::warning(&format!("{} is left out: {error:#}", agent.node()));
                silent.push(agent.node());
            }
        }
    }
    let mut inventory = merge(of_nodes);
    inventory.workloads.retain(|workload| {
        flags
            .scope
            .namespace
            .as_ref()
            .is_none_or(|only| *only == workload.namespace)
    });
    for namespace in flags.trust.iter().chain(&flags.scope.namespace) {
        if !inventory
            .workloads
            .iter()
            .any(|workload| workload.namespace == *namespace)
        {
            output::warning(&format!(
                "no workload of the namespace {namespace:?} is known"
            ));
        }
    }
    if inventory.unseen_calls > 0 {
        output::warning(&format!(
            "{} calls were not recorded: they came too fast, or while no agent ran",
            inventory.unseen_calls
        ));
    }
    let covered = covered_time(&inventory, flags.scope.namespace.as_deref());
    let lines = |start: &str| {
        String::from_iter(
            covered
                .iter()
                .map(|line| format!("\n{start}{}", paint(PLAIN, line))),
        )
    };
    match flags.output {
        _ if flags.suggest => output::print(format_args!(
            "{}\n{}",
            suggest::values(&inventory, &flags.trust),
            lines("# ")
        )),
        Format::Csv => output::print(csv(&inventory)?),
        output => Output { output }.show(&inventory, |inventory| {
            format!("{}\n{}", text(inventory, output == Format::Wide), lines(""))
        }),
    }
    // Last, since a long table would hide it.
    if !silent.is_empty() {
        output::warning(&format!(
            "{} of {} nodes did not answer: {}",
            silent.len(),
            agents.len(),
            silent.join(", ")
        ));
    }
    Ok(silent.is_empty())
}

/// An operator enforces on this word, so it names the shortest time that any node has recorded.
fn covered_time(inventory: &Inventory, namespace: Option<&str>) -> Vec<String> {
    let whole = coverage::beginning(&inventory.coverage).map(|(since, node)| {
        let span = Duration::try_from(clock::now().duration_since(since)).unwrap_or_default();
        format!("It covers the last {} (since {since:.0}, when {node} began to record). Nodes that have gone are not in it.", clock::spoken(span))
    });
    whole
        .into_iter()
        .chain(coverage::limits(&inventory.coverage, None, namespace))
        .collect()
}

fn merge(of_nodes: Vec<Inventory>) -> Inventory {
    let mut all = Inventory::default();
    let mut workloads = BTreeMap::<_, Workload>::new();
    for inventory in of_nodes {
        all.blocked_host_cgroups
            .extend(inventory.blocked_host_cgroups);
        all.coverage.extend(inventory.coverage);
        all.unseen_calls += inventory.unseen_calls;
        for more in inventory.workloads {
            // In a rollout, one workload's pods can differ in what they get.
            let key = [
                &more.namespace,
                &more.workload,
                &more.service_account,
                &more.would_get,
            ]
            .map(String::clone);
            workloads
                .entry(key)
                .and_modify(|known| add(known, more.clone()))
                .or_insert(more);
        }
    }
    Inventory {
        workloads: workloads.into_values().collect(),
        ..all
    }
}

fn add(known: &mut Workload, more: Workload) {
    known.nodes.extend(more.nodes);
    known.pods += more.pods;
    known.roles_now.extend(more.roles_now);
    known.has_role |= more.has_role;
    known.uses_node_role |= more.uses_node_role;
    known.lacks_role = known.lacks_role.take().or(more.lacks_role);
    known.metadata.extend(more.metadata);
    known.node_secrets.extend(more.node_secrets);
    known.would_fail.extend(more.would_fail);
    known.last_call = known.last_call.max(more.last_call);
    for (item, called) in more.calls {
        known.calls.entry(item).or_insert(called).add(called);
    }
}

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

fn text(inventory: &Inventory, is_wide: bool) -> String {
    let rows = inventory
        .workloads
        .iter()
        .map(|workload| cells(workload).map(|cell| paint(PLAIN, cell)));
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
    format!(
        "{}\n\n{}",
        table(Some(COLUMNS), rows),
        table(None, notes.chain(of_host))
    )
    .trim_end()
    .into()
}

fn csv(inventory: &Inventory) -> Result<String> {
    // A spreadsheet would run a cell that begins so, and a tenant chooses paths and roles' names.
    let as_text = |cell: String| {
        if cell.starts_with(['=', '+', '-', '@']) {
            format!("'{cell}")
        } else {
            cell
        }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMNS.iter().chain(&["CALLED", "WOULD FAIL"]))?;
    for workload in &inventory.workloads {
        let more = [joined(workload.calls.keys()), joined(&workload.would_fail)];
        writer.write_record(cells(workload).into_iter().chain(more).map(as_text))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end().into())
}
