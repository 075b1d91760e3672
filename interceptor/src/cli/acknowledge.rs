//! `acknowledge`: an administrator knows of the pods that ran before their node was guarded.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{
    daemons::ask_all,
    output::{self, Output, PLAIN, paint, table},
    reach::Fleet,
};
use crate::formats::{admin::Command, report::Status};

/// Returns whether every agent has taken note.
pub async fn run(fleet: &Fleet, output: &Output) -> Result<bool> {
    let agents = fleet.choose().await?.agents;
    let answers = ask_all::<Status>(&agents, &Command::Acknowledge).await;
    let is_complete = answers.iter().all(Result::is_ok);
    let any_answered = answers.iter().any(Result::is_ok);
    let pods_by_node: BTreeMap<_, _> = answers
        .into_iter()
        .filter_map(|answer| answer.inspect_err(output::error).ok())
        .filter(|status| !status.unguarded_pods.is_empty())
        .map(|status| (status.node, status.unguarded_pods))
        .collect();
    ensure!(any_answered, "nothing was acknowledged");
    output.show(&pods_by_node, |pods_by_node| {
        if pods_by_node.is_empty() {
            return "No pod was waiting for it.".into();
        }
        let row = |(node, pods): (_, &Vec<_>)| [paint(PLAIN, node), paint(PLAIN, pods.join(", "))];
        table(Some(["NODE", "ACKNOWLEDGED"]), pods_by_node.iter().map(row))
    });
    Ok(is_complete)
}
