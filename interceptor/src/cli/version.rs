//! `version`: this program's, and those that run in the cluster.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::{
    daemons::{Daemon, ask_all},
    output::{self, Output, PLAIN, paint, table},
    reach::Fleet,
};
use crate::formats::{admin::Command, report::Status};

#[derive(clap::Args)]
pub struct Flags {
    /// Only this program's, with no cluster
    #[arg(long, conflicts_with_all = ["namespace", "selector", "node", "context", "kubeconfig", "as_user"])]
    client: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    fleet: Fleet,
}

/// With `-o json`, this is the output.
#[derive(Default, Serialize)]
struct Versions {
    client: &'static str,
    /// How many have each version.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    agents: BTreeMap<String, usize>,
    /// How many have each image.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    servers: BTreeMap<String, usize>,
}

/// Returns whether every agent answered. Its own version is printed even if none can be reached.
pub async fn run(flags: &Flags) -> Result<bool> {
    let mut versions = Versions {
        client: env!("CARGO_PKG_VERSION"),
        ..Versions::default()
    };
    let outcome = if flags.client {
        Ok(true)
    } else {
        versions.add_daemons(&flags.fleet).await
    };
    flags.output.show(&versions, text);
    outcome
}

impl Versions {
    async fn add_daemons(&mut self, fleet: &Fleet) -> Result<bool> {
        let chosen = fleet.choose().await?;
        let answers = ask_all::<Status>(&chosen.agents, &Command::Status).await;
        let is_complete = answers.iter().all(Result::is_ok);
        for (agent, answer) in chosen.agents.iter().zip(answers) {
            match answer {
                Ok(status) => *self.agents.entry(status.version).or_default() += 1,
                Err(error) => output::warning(&format!("{} is left out: {error:#}", agent.node())),
            }
        }
        for server in chosen.servers().await? {
            if let Daemon::Remote { image, .. } = server {
                *self.servers.entry(image).or_default() += 1;
            }
        }
        Ok(is_complete)
    }
}

fn text(versions: &Versions) -> String {
    let client = ["client".into(), versions.client.into(), String::new()];
    let of_daemons = [("agent", &versions.agents), ("server", &versions.servers)]
        .into_iter()
        .flat_map(|(kind, counts)| {
            counts.iter().map(move |(version, count)| {
                [
                    kind.into(),
                    paint(PLAIN, version),
                    format!("{count} running"),
                ]
            })
        });
    table(None, [client].into_iter().chain(of_daemons))
}
