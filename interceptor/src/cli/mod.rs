//! The command line. All but `node` runs on a laptop, and uses nothing that needs Linux.
//!
//! May use: cluster, compat, policy, settings.

mod acknowledge;
mod coverage;
mod daemon_flags;
mod daemons;
mod explain;
mod export;
mod help;
mod inspect;
mod inventory;
mod invocation;
#[cfg(target_os = "linux")]
mod node;
mod objects;
mod output;
mod plan;
mod pod_state;
mod progress;
mod reach;
mod release;
mod revoke;
mod settings_file;
mod status;
mod trace;
mod values;
mod verify;
mod version;
mod who_can;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

#[cfg(test)]
pub use self::settings_file::with_settings_file;
use self::{
    invocation::Invocation,
    output::Output,
    reach::{Fleet, Reach},
};
use crate::settings::arguments;

/// Per-pod AWS credentials for Kubernetes at the EC2 metadata address
#[derive(Parser)]
#[command(name = "interceptor", version, propagate_version = true, after_help = EXAMPLES)]
enum Cli {
    /// Why a pod did or did not get its role, and the fix
    #[command(after_help = explain::EXAMPLES)]
    Explain(explain::Flags),
    /// Every node's mode and health; exits 1 unless all is well
    #[command(after_help = status::EXAMPLES)]
    Status(status::Flags),
    /// Each workload's calls, the role that it gets, and the one that it would get
    #[command(after_help = inventory::EXAMPLES)]
    Inventory(inventory::Flags),
    /// Stream the agents' decisions as they are made
    #[command(
        after_help = "Examples:\n  interceptor tail\n  interceptor tail shop --node worker-3"
    )]
    Tail {
        /// Only this NAMESPACE or NAMESPACE/POD
        filter: Option<String>,
        #[command(flatten)]
        reach: Reach,
    },
    /// Drop a role's cached credentials, and fetch new ones; pods keep what they hold
    #[command(
        after_help = "Examples:\n  interceptor flush cart\n  interceptor flush arn:aws:iam::123456789012:role/cart"
    )]
    Flush {
        /// A name or an ARN
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        role: String,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        fleet: Fleet,
    },
    /// Stop `status` from failing for the pods that ran before their node was guarded
    #[command(
        after_help = "Examples:\n  interceptor acknowledge\n  interceptor acknowledge --node worker-3"
    )]
    Acknowledge {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        fleet: Fleet,
    },
    /// Cut a workload off, and print the IAM policy that voids its keys; without --apply it only prints
    #[command(after_help = revoke::EXAMPLES)]
    Revoke(revoke::Flags),
    /// Which pods were given an access key or a role, when, and by which rule
    #[command(after_help = trace::EXAMPLES)]
    Trace(trace::Flags),
    /// Which namespaces and accounts could get a role, or the node's
    #[command(after_help = who_can::EXAMPLES)]
    WhoCan(who_can::Flags),
    /// Show from pods on every node that its role and secrets cannot be reached
    #[command(after_help = verify::EXAMPLES)]
    Verify(verify::Flags),
    /// Compare each workload's role today with the one that it would get
    #[command(after_help = plan::EXAMPLES)]
    Plan(Box<plan::Flags>),
    /// Print what each workload needs to move to Pod Identity or IRSA; it changes nothing
    #[command(after_help = export::EXAMPLES)]
    Export(Box<export::Flags>),
    /// The version of this program, and of the agents and servers
    #[command(after_help = "Examples:\n  interceptor version\n  interceptor version --client")]
    Version(version::Flags),
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    OnNode(node::Command),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(interceptor completions bash)")]
    Completions { shell: clap_complete::Shell },
}

const EXAMPLES: &str = "Examples:
  interceptor explain shop/cart-7d9f8-x2x4b
  interceptor status

Linked as kubectl-interceptor on your PATH, this is also `kubectl interceptor`.";

/// Every command and flag, for parsing and for the manual.
pub fn command() -> clap::Command {
    let command = Cli::command().mut_subcommands(arguments::overridable);
    help::examples_first(command).mut_subcommands(help::short)
}

/// Exits 0 if all is well, 1 if the answer is no, and 2 on an error.
pub fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .build();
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
    let invocation = Invocation::read()?;
    match Cli::from_arg_matches(&invocation.matches)? {
        Cli::Explain(flags) => return explain::run(&flags).await,
        Cli::Inventory(flags) => return inventory::run(&flags).await,
        Cli::Status(flags) => return status::run(&flags).await,
        Cli::Tail { filter, reach } => inspect::tail(&reach, filter.as_deref()).await?,
        Cli::Flush {
            role,
            output,
            fleet,
        } => return inspect::flush(&fleet, &output, role).await,
        Cli::Acknowledge { output, fleet } => return acknowledge::run(&fleet, &output).await,
        Cli::Revoke(flags) => return revoke::run(&flags).await,
        Cli::Trace(flags) => return trace::run(&flags).await,
        Cli::WhoCan(flags) => return who_can::run(&flags).await,
        Cli::Verify(flags) => return verify::run(&flags).await,
        Cli::Plan(flags) => return plan::run(&flags, &invocation.typed).await,
        Cli::Export(flags) => return export::run(&flags).await,
        Cli::Version(flags) => return version::run(&flags).await,
        #[cfg(target_os = "linux")]
        Cli::OnNode(command) => return node::run(command, &invocation).await,
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "interceptor", &mut script);
            output::print(String::from_utf8_lossy(&script));
        }
    }
    Ok(true)
}
