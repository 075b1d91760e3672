//! `detach`, by hand or as the chart's pod.

use anyhow::Result;

use crate::{
    agent::{detach, owner},
    cli::output::{self, Output},
    cluster::node,
    formats::{admin::Command, readiness::Outstanding, report::Removed},
    settings::{ApiFlags, NodeFlags},
    startup,
    support::admin::{self, answer, refuse},
};

// Not a doc comment, which clap would show in place of the command's own.
#[derive(clap::Args)]
pub struct Flags {
    /// Then keep running, and be ready, as the chart's pod does with detach=true
    #[arg(long)]
    stay: bool,
    /// Also remove this taint from --node
    #[arg(long, value_name = "KEY", requires = "node")]
    startup_taint: Option<String>,
    /// The name of this node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    on_node: NodeFlags,
    #[command(flatten)]
    api: ApiFlags,
}

/// Clears the node, and with `--stay` waits to be told to `stop`.
pub async fn run(flags: &Flags, stop: impl Future<Output = ()>) -> Result<()> {
    if !flags.stay {
        return clear(flags).await;
    }
    if let Err(owned) = owner::check(&flags.on_node) {
        // The pod must become ready, or the second release could not be removed by the usual steps.
        output::warning(&owned.to_string());
        return stay_ready(&flags.on_node, stop).await;
    }
    clear(flags).await?;
    stay_ready(&flags.on_node, stop).await?;
    detach::tidy(&flags.on_node)
}

async fn clear(flags: &Flags) -> Result<()> {
    let removed = detach::run(&flags.on_node).await?;
    flags.output.show(&removed, |Removed { links, rules, uplinks, boot_guard }| {
        let boot_guard = if *boot_guard { "the boot guard, " } else { "" };
        format!("Removed {links} links and {rules} rules, the guard on {uplinks} uplink(s), {boot_guard}the pins and the checkpoint.")
    });
    if let Some((taint, node)) = flags.startup_taint.as_ref().zip(flags.node.as_ref()) {
        node::remove_taint(&*startup::connect(&flags.api).await?, node, taint).await?;
    }
    Ok(())
}

async fn stay_ready(flags: &NodeFlags, stop: impl Future<Output = ()>) -> Result<()> {
    admin::listen(&flags.own_socket(), |command| match command {
        Command::Alive => answer(Ok(())),
        Command::Ready => answer(Ok(Outstanding::new())),
        _ => refuse("the node is detached"),
    })?;
    stop.await;
    Ok(std::fs::remove_file(flags.own_socket())?)
}
