//! `acknowledge`: an administrator knows of the pods that ran before their node was guarded.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{
    daemons::{Reach, ask_all},
    output::{self, PLAIN, paint, table},
};
use crate::formats::{admin::Command, report::Status};

/// Returns whether every agent has taken note.
pub async fn run(reach: &Reach) -> Result<bool> {
    let way = reach.place.way().await?;
    let agents = way.agents(reach.place.node.as_deref()).await?;
    let answers = ask_all::<Status>(&agents, &Command::Acknowledge).await;
    let is_complete = answers.iter().all(Result::is_ok);
    let pods_by_node: BTreeMap<_, _> = answers
        .into_iter()
        .filter_map(|answer| answer.inspect_err(output::error).ok())
        .filter(|status| !status.unguarded_pods.is_empty())
        .map(|status| (status.node, status.unguarded_pods))
        .collect();
    reach.output.show(&pods_by_node, |pods_by_node| {
        if pods_by_node.is_empty() {
            return "No pod was waiting for it.".into();
        }
        let row = |(node, pods): (_, &Vec<_>)| [paint(PLAIN, node), paint(PLAIN, pods.join(", "))];
        table(Some(["NODE", "ACKNOWLEDGED"]), pods_by_node.iter().map(row))
    });
    Ok(is_complete)
}
