//! `status`: is every node served, and is no rollout stuck?

mod text;

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{
    daemons::{DAEMONS_AT_ONCE, Daemon, NoAgent, Way, ask_all},
    output::{self, Format, Output},
    reach::{Chosen, Fleet},
    revoke::Revocations,
};
use crate::formats::{
    admin::Command,
    boot::CLOSING_THE_GAP,
    report::{RulesHealth, Status},
};

/// What a node waits for if its agent could not be asked.
const NO_ANSWER: &str = "the agent";

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor status
  interceptor status --wait --timeout 10m
  interceptor status -o json | jq '.[].imdsv1Pods'";

/// With `--wait`.
const ASK_AGAIN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Flags {
    /// How to print the result; wide lists every node
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = Format::and(&[Format::Wide]))]
    output: Format,
    /// Ask again until all is well
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "5m", requires = "wait", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    fleet: Fleet,
}

/// Returns whether every agent and every server is ready.
pub async fn run(flags: &Flags) -> Result<bool> {
    let is_well = |nodes: &[Status]| nodes.iter().all(|node| node.ready);
    let start = Instant::now();
    let (chosen, nodes) = loop {
        let is_last = !flags.wait || start.elapsed() >= flags.timeout;
        match flags.fleet.choose().await {
            Ok(chosen) => {
                let nodes = of_each(&chosen).await?;
                if is_last || is_well(&nodes) {
                    break (chosen, nodes);
                }
            }
            // Right after an install, the agents have no pods yet.
            Err(error) if !is_last && error.is::<NoAgent>() => {}
            Err(error) => return Err(error),
        }
        sleep(ASK_AGAIN).await;
    };
    let output = Output {
        output: flags.output,
    };
    output.show(&nodes, |nodes| {
        text::of(nodes, flags.output == Format::Wide)
    });
    // The DaemonSet may pass them by on purpose, so this is no failure.
    if chosen.has_every_node() {
        match chosen.way.nodes_without(&chosen.agents).await {
            Ok(bare) if bare.is_empty() => {}
            Ok(bare) => output::warning(&format!("no agent runs on {}", bare.join(", "))),
            Err(error) => {
                output::warning(&format!("cannot tell which nodes have no agent: {error:#}"))
            }
        }
    }
    Ok(is_well(&nodes))
}

async fn of_each(chosen: &Chosen<'_>) -> Result<Vec<Status>> {
    let agents = &chosen.agents;
    let answers = ask_all::<Status>(agents, &Command::Status).await;
    let status = |(agent, answer): (&Daemon, Result<Status>)| {
        let silent = |error| Status {
            waiting_for: [(NO_ANSWER.into(), format!("{error:#}"))].into(),
            ..Status::default()
        };
        let status = answer.unwrap_or_else(silent);
        if status.node.is_empty() {
            Status {
                node: agent.node().into(),
                ..status
            }
        } else {
            status
        }
    };
    let mut nodes: Vec<_> = agents.iter().zip(answers).map(status).collect();
    add_unguarded(&mut nodes);
    add_held_up(&mut nodes, chosen).await?;
    add_rule_faults(&mut nodes);
    add_unenforced(&mut nodes, &chosen.way).await;
    if chosen.has_every_node() {
        let mut servers = chosen.servers().await?;
        servers.retain(Daemon::is_ready);
        if servers.is_empty() && matches!(chosen.way, Way::Cluster(_)) {
            add_missing_server(&mut nodes);
        }
        add_word_of_servers(&mut nodes, &servers).await;
    }
    Ok(nodes)
}

/// Such a pod may hold the node's credentials for hours, and no probe should wait for that.
fn add_unguarded(nodes: &mut [Status]) {
    for status in nodes
        .iter_mut()
        .filter(|status| !status.unguarded_pods.is_empty())
    {
        let why = format!(
            "these pods ran before the guard, and may hold the node's credentials: {}. \
             Replace them, or run `interceptor acknowledge`. To prevent it, {CLOSING_THE_GAP}",
            status.unguarded_pods.join(", ")
        );
        fail(status, "unguarded pods", why);
    }
}

/// The agent on duty is well while its successor, or a new server, is held up.
async fn add_held_up(nodes: &mut [Status], chosen: &Chosen<'_>) -> Result<()> {
    let unready = chosen.unready_beside().await?;
    let obstacles = stream::iter(&unready)
        .map(Daemon::obstacle)
        .buffered(DAEMONS_AT_ONCE);
    for (daemon, obstacle) in unready.iter().zip(obstacles.collect::<Vec<_>>().await) {
        if let Some((status, obstacle)) = row_for(nodes, daemon.node()).zip(obstacle) {
            fail(status, daemon.name(), obstacle);
        }
    }
    Ok(())
}

/// Agents stay ready through an outage of the servers, though no new pod gets its role.
fn add_missing_server(nodes: &mut [Status]) {
    if let Some(status) = nodes.iter_mut().find(|status| status.uses_server) {
        let why = "none is ready, so no pod gets a new session";
        fail(status, "a server", why);
    }
}

/// A daemon whose rules are not the newest stays ready, and yet is not as it should be.
fn add_rule_faults(nodes: &mut [Status]) {
    for status in nodes {
        if let Some(why) = status.rules.error.clone() {
            fail(status, "rules", why);
        }
    }
}

/// The same for the servers' rules, and their warnings. A server that has none to give may refuse to be asked.
async fn add_word_of_servers(nodes: &mut [Status], servers: &[Daemon]) {
    let rules = ask_all::<RulesHealth>(servers, &Command::Rules).await;
    let states = ask_all::<Status>(servers, &Command::Status).await;
    for ((server, rules), state) in servers.iter().zip(rules).zip(states) {
        let Some(status) = row_for(nodes, server.node()) else {
            return;
        };
        if let Some(why) =
            rules.map_or_else(|error| Some(format!("{error:#}")), |rules| rules.error)
        {
            fail(status, format!("rules in {}", server.name()), why);
        }
        let named = |warning| format!("{}: {warning}", server.name());
        let warnings = state.unwrap_or_default().warnings;
        status.warnings.extend(warnings.iter().map(named));
    }
}

/// An agent that has been rolled back to a release without revocations knows of none, and thinks itself well.
async fn add_unenforced(nodes: &mut [Status], way: &Way) {
    let is_deaf = |status: &Status| !status.version.is_empty() && !status.rules.other_sources;
    let (Way::Cluster(client), true) = (way, nodes.iter().any(is_deaf)) else {
        return;
    };
    let written = async { Revocations::of(client).await?.written().await };
    let written = written.await.unwrap_or_else(|error| {
        output::warning(&format!(
            "cannot tell whether a revocation goes unenforced: {error:#}"
        ));
        Vec::new()
    });
    for status in nodes.iter_mut().filter(|status| is_deaf(status)) {
        for revocation in &written {
            let why = "its agent reads only the chart's rules, so it does not enforce that";
            fail(
                status,
                format!("the revocation of {}", revocation.target),
                why,
            );
        }
    }
}

/// That node's, or the first if it has no agent.
fn row_for<'a>(nodes: &'a mut [Status], node: &str) -> Option<&'a mut Status> {
    let place = nodes.iter().position(|status| status.node == node);
    nodes.get_mut(place.unwrap_or(0))
}

fn fail(status: &mut Status, what: impl Into<String>, why: impl Into<String>) {
    status.waiting_for.insert(what.into(), why.into());
    status.ready = false;
}
