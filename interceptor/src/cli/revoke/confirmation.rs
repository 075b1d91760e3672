//! Waits until every node and server has followed a revocation, or its lifting.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::Subject;
use crate::{
    cli::daemons::{Daemon, Way, ask_all},
    formats::{
        admin::Command,
        report::{Mode, RulesHealth, Status},
    },
};

const ASK_AGAIN: Duration = Duration::from_millis(500);

/// What the daemons are to confirm of one [`Subject`].
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Revoked,
    Lifted,
}

/// The nodes and servers that have not confirmed within that time, each with the reason.
pub async fn unconfirmed(
    way: &Way,
    subject: &Subject,
    wanted: Wanted,
    patience: Duration,
) -> BTreeMap<String, String> {
    // The change has been made, so an error here must not read as its failure.
    let doubts = doubts_after(way, subject, wanted, patience).await;
    doubts.unwrap_or_else(|error| [("every node".into(), format!("{error:#}"))].into())
}

async fn doubts_after(
    way: &Way,
    subject: &Subject,
    wanted: Wanted,
    patience: Duration,
) -> Result<BTreeMap<String, String>> {
    let deadline = Instant::now() + patience;
    let mut confirmed = HashSet::new();
    loop {
        // Listed each time, since an agent may be replaced meanwhile.
        let mut agents = way.agents(None).await?;
        let bare = way.nodes_without(&agents).await?;
        agents.retain(|agent| !confirmed.contains(agent.node()));
        let mut servers = way.servers().await?;
        servers.retain(Daemon::is_ready);

        let mut doubts = BTreeMap::new();
        for (agent, status) in agents
            .iter()
            .zip(ask_all::<Status>(&agents, &Command::Status).await)
        {
            match status.and_then(|status| check_agent(&status, subject, wanted)) {
                Ok(()) => drop(confirmed.insert(agent.node().to_owned())),
                Err(why) => drop(doubts.insert(agent.node().to_owned(), format!("{why:#}"))),
            }
        }
        for (server, rules) in servers
            .iter()
            .zip(ask_all::<RulesHealth>(&servers, &Command::Rules).await)
        {
            if let Err(why) = rules.and_then(|rules| check_rules(&rules, subject, wanted)) {
                doubts.insert(
                    format!("the server in the {}", server.name()),
                    format!("{why:#}"),
                );
            }
        }
        if doubts.is_empty() || Instant::now() > deadline {
            let bare = bare.into_iter().filter(|_| wanted == Wanted::Revoked);
            doubts.extend(bare.map(|node| (node, "no agent runs there".into())));
            return Ok(doubts);
        }
        sleep(ASK_AGAIN).await;
    }
}

fn check_agent(status: &Status, subject: &Subject, wanted: Wanted) -> Result<()> {
    let has_listed = !status.watches.is_empty() && status.watches.iter().all(|watch| watch.listed);
    ensure!(has_listed, "its agent has not read the cluster yet");
    check_rules(&status.rules, subject, wanted)?;
    let is_enforcing = status.mode == Mode::Active && status.hooks;
    ensure!(
        is_enforcing || wanted == Wanted::Lifted,
        "it is in the mode {}, or its hooks fail, so it enforces nothing",
        status.mode
    );
    Ok(())
}

fn check_rules(rules: &RulesHealth, subject: &Subject, wanted: Wanted) -> Result<()> {
    let is_revoked = rules
        .revoked
        .iter()
        .any(|revocation| Subject::of(revocation) == *subject);
    if is_revoked == (wanted == Wanted::Revoked) {
        return Ok(());
    }
    ensure!(
        rules.other_sources,
        "it reads only the chart's rules: upgrade it, or set rbac.ruleSources"
    );
    bail!(
        "{}",
        rules
            .error
            .as_deref()
            .unwrap_or("it has not heard of the change")
    )
}
