//! The small commands that run on a node or in a daemon's container.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    io::{AsyncWriteExt, copy, sink, stdin, stdout},
    time::{Instant, sleep},
};

use super::output::{
    Output, {self},
};
use crate::{
    agent::{datapath::detach, duty::owner},
    cluster::node,
    kernel::rules,
    settings::{ApiFlags, NodeFlags},
    support::{
        admin,
        admin::{Command, RunDir, answer},
        readiness,
        readiness::Outstanding,
    },
};

#[derive(clap::Args)]
pub struct DetachFlags {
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

pub fn guard() -> Result<()> {
    output::print(format_args!(
        "Forwarded packets to the metadata addresses are refused ({} rules added).",
        rules::install()?
    ));
    Ok(())
}

pub async fn detach(flags: &DetachFlags, stop: impl Future<Output = ()>) -> Result<()> {
    let is_ours = match owner::check(&flags.on_node) {
        // The pod must become ready, or the second release could not be removed by the usual steps.
        Err(owned) if flags.stay => {
            output::warning(&owned.to_string());
            false
        }
        _ => clear(flags).await.map(|()| true)?,
    };
    if flags.stay {
        let socket = own_socket(&flags.on_node);
        admin::listen(&socket, |command| match command {
            Command::Alive => answer(Ok(())),
            Command::Ready => answer(Ok(Outstanding::new())),
            _ => answer(Err::<(), _>(anyhow::anyhow!("the node is detached"))),
        })?;
        stop.await;
        std::fs::remove_file(socket)?;
        if is_ours {
            detach::tidy(&flags.on_node)?;
        }
    }
    Ok(())
}

async fn clear(flags: &DetachFlags) -> Result<()> {
    let removed = detach::run(&flags.on_node).await?;
    flags.output.show(&removed, |detach::Removed { links, rules, uplinks }| {
        format!("Removed {links} links and {rules} rules, the guard on {uplinks} uplink(s), the pins and the checkpoint.")
    });
    if let Some((taint, node)) = flags.startup_taint.as_ref().zip(flags.node.as_ref()) {
        node::remove_taint(&*flags.api.connect().await?, node, taint).await?;
    }
    Ok(())
}

fn own_socket(flags: &NodeFlags) -> std::path::PathBuf {
    RunDir(flags.run_dir.clone()).socket_of(&flags.instance)
}

pub async fn alive(flags: &NodeFlags) -> Result<()> {
    admin::ask(&own_socket(flags), &Command::Alive).await
}

pub async fn ready(flags: &NodeFlags, wait: Duration) -> Result<bool> {
    let deadline = Instant::now() + wait;
    loop {
        match admin::ask::<Outstanding>(&own_socket(flags), &Command::Ready).await {
            Ok(outstanding) if outstanding.is_empty() => return Ok(true),
            _ if Instant::now() < deadline => sleep(Duration::from_millis(50)).await,
            outstanding => {
                output::print(readiness::describe(&outstanding?));
                return Ok(false);
            }
        }
    }
}

/// Ends with its standard input, so that a `tail` does not outlive the laptop that began it.
pub async fn relay(flags: &NodeFlags, command: &str) -> Result<()> {
    let on_duty = RunDir(flags.run_dir.clone()).socket();
    let socket = if admin::is_listening(&on_duty) { on_duty } else { own_socket(flags) };
    let send = async { admin::send(&socket, &serde_json::from_str(command)?).await };
    let (mut input, mut output, mut nowhere) = (stdin(), stdout(), sink());
    match send.await {
        Ok(mut answers) => tokio::select! {
            copied = copy(&mut answers, &mut output) => drop(copied?),
            _ = copy(&mut input, &mut nowhere) => {}
        },
        Err(error) => {
            output
                .write_all(format!("{}\n", serde_json::json!({"Err": format!("{error:#}")})).as_bytes())
                .await?
        }
    }
    Ok(output.flush().await?)
}
