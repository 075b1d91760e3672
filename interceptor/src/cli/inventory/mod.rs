//! `inventory`: who can use which role, and who does.

mod suggest;
mod text;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;

use super::{
    coverage,
    daemons::ask_all,
    output::{self, Format, Output, PLAIN, paint},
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
    // A node that is left out may have a pod that needs the rule.
    if silent.is_empty()
        && flags.place.node.is_none()
        && agents.iter().all(|agent| agent.namespace().is_some())
    {
        inventory.unused_rules = unused_rules(&inventory.workloads);
    }
    inventory.workloads.retain(|workload| {
        flags
            .scope
            .namespace
            .as_ref()
            .is_none_or(|only| *only == workload.namespace)
    });
    let is_shown = |rule: &String| {
        inventory
            .workloads
            .iter()
            .any(|workload| workload.rules.contains(rule))
    };
    inventory.unused_rules.retain(is_shown);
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
        Format::Csv => output::print(text::csv(&inventory)?),
        output => Output { output }.show(&inventory, |inventory| {
            format!(
                "{}\n{}",
                text::tables(inventory, output == Format::Wide),
                lines("")
            )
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
        all.base_role_arn = all.base_role_arn.or(inventory.base_role_arn);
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
    known.sources.extend(more.sources);
    known.still_calls |= more.still_calls;
    known.start_unseen &= more.start_unseen;
    known.sts_answer = known.sts_answer.max(more.sts_answer);
    known.rules.extend(more.rules);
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

/// Those that give roles only to workloads which have IRSA or Pod Identity, and ask us for none.
fn unused_rules(workloads: &[Workload]) -> BTreeSet<String> {
    let has_moved = |workload: &&Workload| {
        let are_new = workload.sources.iter().all(|source| source.is_successor());
        are_new && !workload.sources.is_empty() && !workload.still_calls
    };
    let (moved, others): (Vec<_>, Vec<_>) = workloads.iter().partition(has_moved);
    let rules = |workloads: Vec<&Workload>| -> BTreeSet<_> {
        workloads
            .iter()
            .flat_map(|workload| workload.rules.clone())
            .collect()
    };
    &rules(moved) - &rules(others)
}
