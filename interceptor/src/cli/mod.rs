//! The command line.

mod daemons;
mod inspect;
mod manifests;
mod on_node;
mod output;
mod plan;
mod preflight;

use std::{env, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use tokio::signal::unix::{SignalKind, signal};

use self::{daemons::Reach, output::Output};
use crate::{
    agent,
    compat::Profile,
    server,
    settings::{AgentFlags, CommonFlags, NodeFlags, ServerFlags, arguments},
};

/// Per-pod AWS credentials for Kubernetes at the EC2 metadata address
#[derive(Parser)]
#[command(name = "interceptor", version, propagate_version = true, after_help = EXAMPLES)]
enum Cli {
    /// Why a pod did or did not get its role, and the fix
    #[command(
        after_help = "Examples:\n  interceptor explain shop/cart-7d9f8-x2x4b\n  interceptor explain shop/cart-7d9f8-x2x4b -o json"
    )]
    Explain {
        /// NAMESPACE/POD, or a pod in the current namespace
        pod: String,
        #[command(flatten)]
        reach: Reach,
    },
    /// Every node's mode, hooks, watch and sessions; fails if an agent is not ready
    #[command(
        after_help = "Examples:\n  interceptor status\n  interceptor status -o json | jq '.[].imdsv1Pods'"
    )]
    Status(Reach),
    /// Stream the agents' decisions as they are made
    #[command(after_help = "Examples:\n  interceptor tail\n  interceptor tail shop --node worker-3")]
    Tail {
        /// Only this NAMESPACE or NAMESPACE/POD
        filter: Option<String>,
        #[command(flatten)]
        reach: Reach,
    },
    /// Drop a role's cached credentials and fetch new ones; pods keep what they hold
    #[command(
        after_help = "Examples:\n  interceptor flush cart\n  interceptor flush arn:aws:iam::123456789012:role/cart"
    )]
    Flush {
        /// A name or an ARN
        role: String,
        #[command(flatten)]
        reach: Reach,
    },
    /// Compare each workload's role today with the one that it would get; exits 1 on a difference or a warning
    #[command(after_help = plan::EXAMPLES)]
    Plan(Box<plan::Flags>),
    /// Check that this node can run the agent, and say how to fix what fails
    #[command(after_help = "Example:\n  kubectl -n kube-system exec ds/interceptor -- interceptor preflight")]
    Preflight {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        agent: Box<AgentFlags>,
    },
    /// Serve this node's pods
    #[command(
        after_help = "Examples:\n  interceptor agent --node worker-3\n  interceptor agent --profile kube2iam --iam-role-session-ttl 30m --check-config"
    )]
    Agent(Box<AgentFlags>),
    /// Call STS for the agents, so that workers need no right to assume roles
    #[command(
        after_help = "Example:\n  interceptor server --profile kiam --assume-role-arn kiam-server --check-config"
    )]
    Server(Box<ServerFlags>),
    /// Refuse pods' packets to the metadata address from boot until the agent starts
    #[command(after_help = "Example, from a unit that runs before the kubelet:\n  interceptor guard")]
    Guard,
    /// Remove the hooks, pins, rules and checkpoint from this node; pods then reach the node's role
    #[command(after_help = "Example, as root on the node:\n  interceptor detach")]
    Detach(on_node::DetachFlags),
    /// Succeed if the daemon in this container is ready, and else say what it waits for
    Ready {
        #[command(flatten)]
        on_node: NodeFlags,
        /// Wait this long for it
        #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
        wait: std::time::Duration,
    },
    /// Succeed if the daemon in this container answers
    Alive(NodeFlags),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(interceptor completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Passes a command to the admin socket, for the same binary on a laptop
    #[command(hide = true)]
    Relay {
        command: String,
        #[command(flatten)]
        on_node: NodeFlags,
    },
}

const EXAMPLES: &str = "Examples:
  interceptor explain shop/cart-7d9f8-x2x4b
  interceptor status

Linked as kubectl-interceptor on your PATH, this is also `kubectl interceptor`.";

pub fn command() -> clap::Command {
    Cli::command().mut_subcommands(arguments::overridable)
}

pub fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(8).build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run());
        // A read of standard input would never end.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            output::error(&error);
            ExitCode::from(2)
        }
    }
}

/// Returns whether all is well.
async fn run() -> Result<bool> {
    let mut words: Vec<_> = env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let (command, mut warnings, mut typed) = (command(), Vec::new(), Vec::new());
    let with_settings = words.get(1).and_then(|name| command.find_subcommand(name));
    let with_settings = with_settings.filter(|it| it.get_arguments().any(|flag| flag.get_id() == "profile"));
    if let Some(subcommand) = with_settings {
        let inherited =
            if subcommand.get_name() == "preflight" { preflight::running_agent_flags() } else { Vec::new() };
        typed = arguments::with_file(&[inherited, words.split_off(2)].concat())?;
        let profile = arguments::profile(&typed, "--profile").unwrap_or(Profile::Default);
        let dialect =
            arguments::profile(&typed, "--from").filter(|it| *it != Profile::Default).unwrap_or(profile);
        let expanded = arguments::expand(subcommand, &typed, profile, dialect)?;
        words.extend(expanded.arguments);
        warnings = expanded.warnings;
    }
    let matches = command.clone().get_matches_from(words);
    // Returns whether to go on and run.
    let prepare = |flags: &CommonFlags| {
        flags.check()?;
        let warnings: Vec<_> = warnings.iter().cloned().chain(flags.policy.replaced_base()).collect();
        if let (true, Some(subcommand), Some((_, matches))) =
            (flags.check_config, with_settings, matches.subcommand())
        {
            warnings.iter().for_each(|warning| output::warning(warning));
            output::print(arguments::effective(subcommand, matches)?.trim_end());
            return Ok(false);
        }
        flags.start_telemetry()?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        raise_descriptor_limit();
        anyhow::Ok(true)
    };
    match Cli::from_arg_matches(&matches)? {
        Cli::Explain { pod, reach } => inspect::explain(&reach, &pod).await?,
        Cli::Status(reach) => return inspect::status(&reach).await,
        Cli::Tail { filter, reach } => inspect::tail(&reach, filter.as_deref()).await?,
        Cli::Flush { role, reach } => return inspect::flush(&reach, role).await,
        Cli::Plan(flags) => return plan::run(&flags, &typed).await,
        Cli::Preflight { output, agent } => return Ok(preflight::run(&agent, &output).await),
        Cli::Agent(flags) if prepare(&flags.common)? => agent::run(*flags, termination()?).await?,
        Cli::Server(flags) if prepare(&flags.common)? => server::run(*flags, termination()?).await?,
        Cli::Agent(_) | Cli::Server(_) => {}
        Cli::Guard => on_node::guard()?,
        Cli::Detach(flags) => on_node::detach(&flags, termination()?).await?,
        Cli::Ready { on_node, wait } => return on_node::ready(&on_node, wait).await,
        Cli::Alive(on_node) => on_node::alive(&on_node).await?,
        Cli::Relay { command, on_node } => on_node::relay(&on_node, &command).await?,
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command.clone(), "interceptor", &mut script);
            output::print(String::from_utf8_lossy(&script));
        }
    }
    Ok(true)
}

fn termination() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Each listener takes two descriptors, and some runtimes start a container with 1024.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
