//! The commands that run on a node or in a daemon's container. They need Linux.
//!
//! May use: agent, aws, cluster, identity, imds, kernel, policy, replicas, server, settings, startup.

mod detach;
mod preflight;
mod probes;
mod self_test;
mod uninstall;

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Invocation,
    output::{self, Output},
};
use crate::{
    agent::{self, supervisor},
    kernel::{self, boot_block},
    policy::AccessRules,
    server,
    settings::{AgentFlags, CommonFlags, NodeFlags, ServerFlags, arguments},
    startup,
};

/// They follow the portable ones in `--help`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Check that this node can run the agent, and say how to fix what fails
    #[command(
        after_help = "Example:\n  kubectl -n kube-system exec ds/interceptor -- interceptor preflight"
    )]
    Preflight {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        agent: Box<AgentFlags>,
    },
    /// Serve this node's pods
    #[command(after_help = "Examples:
  interceptor agent --node worker-3
  interceptor agent --profile kube2iam --iam-role-session-ttl 30m --check-config")]
    Agent(Box<AgentFlags>),
    /// Call STS for the agents, so that workers need no right to assume roles
    #[command(after_help = "Example:
  interceptor server --profile kiam --assume-role-arn kiam-server --check-config")]
    Server(Box<ServerFlags>),
    /// Refuse pods' packets to the metadata address from boot until the agent starts
    #[command(
        after_help = "Example, from a unit that runs before the kubelet:\n  interceptor guard"
    )]
    Guard,
    /// Remove the hooks, pins, rules, boot guard, checkpoint and record from this node; pods then reach the node's role
    #[command(after_help = "Example, as root on the node:\n  interceptor detach")]
    Detach(Box<detach::Flags>),
    /// Succeed if the daemon in this container is ready, and else say what it waits for
    Ready {
        #[command(flatten)]
        on_node: NodeFlags,
        /// Wait this long for it
        #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
        wait: Duration,
    },
    /// Succeed if the daemon in this container answers
    Alive(NodeFlags),
    /// Tries to reach the node's role and secrets from this pod, for `verify` and the chart's test
    #[command(hide = true)]
    SelfTest { report: Option<PathBuf> },
    /// Fails if the agents would refuse the rules in this file, as the chart's hook
    #[command(hide = true)]
    CheckRules { file: PathBuf },
    /// Detaches every node, as the chart's hook for onUninstall=detach
    #[command(hide = true)]
    Uninstall(Box<uninstall::Flags>),
    /// Passes a command to the admin socket, for the same binary on a laptop
    #[command(hide = true)]
    Relay {
        command: String,
        #[command(flatten)]
        on_node: NodeFlags,
    },
}

/// The flags that go before those that were typed for this command.
pub fn inherited_flags(command: &str) -> Vec<String> {
    if command == "preflight" {
        preflight::running_agent_flags()
    } else {
        Vec::new()
    }
}

/// Returns whether all is well.
pub(super) async fn run(command: Command, invocation: &Invocation) -> Result<bool> {
    match command {
        Command::Preflight { output, agent } => return Ok(preflight::run(&agent, &output).await),
        Command::Agent(flags) if supervisor::is_wanted(&flags) => {
            flags.common.check()?;
            startup::prepare_process(&flags.common)?;
            supervisor::run(&flags, termination()?).await?;
        }
        Command::Agent(flags) => {
            if prepare(&flags.common, flags.warnings(), invocation)? == Purpose::Serve {
                agent::run(*flags, termination()?).await?;
            }
        }
        Command::Server(flags) => {
            if prepare(&flags.common, flags.common.policy.warnings(), invocation)? == Purpose::Serve
            {
                server::run(*flags, termination()?).await?;
            }
        }
        Command::Guard => {
            boot_block::install()?;
            output::print("Forwarded packets to the metadata addresses are refused.");
        }
        Command::Detach(flags) => detach::run(&flags, termination()?).await?,
        Command::SelfTest { report } => return self_test::run(report.as_deref()).await,
        Command::CheckRules { file } => {
            AccessRules::parse(&fs::read_to_string(file)?)
                .context("the agents would refuse these rules")?;
        }
        Command::Uninstall(flags) => uninstall::run(&flags).await,
        Command::Ready { on_node, wait } => return probes::ready(&on_node, wait).await,
        Command::Alive(on_node) => probes::alive(&on_node).await?,
        Command::Relay { command, on_node } => probes::relay(&on_node, &command).await?,
    }
    Ok(true)
}

/// Why a daemon's command was run.
#[derive(PartialEq)]
enum Purpose {
    Serve,
    CheckConfig,
}

/// Checks a daemon's settings and warns of its `doubts`. Then it starts the logs, or prints the settings.
fn prepare(flags: &CommonFlags, doubts: Vec<String>, invocation: &Invocation) -> Result<Purpose> {
    flags.check()?;
    let warnings = invocation.warnings.iter().chain(&doubts);
    if !flags.check_config {
        kernel::limit_free_memory();
        startup::prepare_process(flags)?;

        warnings.for_each(|warning| tracing::warn!("{warning}"));
        return Ok(Purpose::Serve);
    }
    warnings.for_each(|warning| output::warning(warning));
    let (name, matches) = invocation
        .matches
        .subcommand()
        .context("there is no command")?;
    let command = super::command();
    let daemon = command
        .find_subcommand(name)
        .context("there is no such command")?;
    output::print(arguments::effective(daemon, matches)?.trim_end());
    Ok(Purpose::CheckConfig)
}

fn termination() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
