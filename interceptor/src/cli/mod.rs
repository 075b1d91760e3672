//! The command line. All but `node` runs on a laptop, and uses nothing that needs Linux.
//!
//! May use: cluster, compat, policy, settings.

mod acknowledge;
mod coverage;
mod daemons;
mod explain;
mod files;
mod inspect;
mod inventory;
#[cfg(target_os = "linux")]
mod node;
mod objects;
mod output;
mod plan;
mod pod_state;
mod progress;
mod release;
mod revoke;
mod status;
mod trace;
mod verify;
mod who_can;

use std::{env, process::ExitCode};

use anyhow::{Result, anyhow};
use clap::{
    CommandFactory, FromArgMatches, Parser,
    error::{ContextKind, ErrorKind},
};

use self::daemons::Reach;
#[cfg(test)]
pub use self::files::with_settings_file;
use crate::{compat::Profile, settings::arguments};

/// Per-pod AWS credentials for Kubernetes at the EC2 metadata address
#[derive(Parser)]
#[command(name = "interceptor", version, propagate_version = true, after_help = EXAMPLES)]
enum Cli {
    /// Why a pod did or did not get its role, and the fix
    #[command(after_help = explain::EXAMPLES)]
    Explain(explain::Flags),
    /// Every node's mode, hooks, watch and sessions; fails if an agent or a server is not ready, or a pod ran unguarded
    #[command(
        after_help = "Examples:\n  interceptor status\n  interceptor status -o json | jq '.[].imdsv1Pods'"
    )]
    Status(Reach),
    /// Each workload's calls, the role that it gets, and the one that it would get on an active node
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
    /// Drop a role's cached credentials, on the servers too, and fetch new ones; pods keep what they hold
    #[command(
        after_help = "Examples:\n  interceptor flush cart\n  interceptor flush arn:aws:iam::123456789012:role/cart"
    )]
    Flush {
        /// A name or an ARN
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        role: String,
        #[command(flatten)]
        reach: Reach,
    },
    /// Stop `status` from failing for the pods that ran before their node was guarded
    #[command(
        after_help = "Examples:\n  interceptor acknowledge\n  interceptor acknowledge --node worker-3"
    )]
    Acknowledge(Reach),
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
    /// Compare each workload's role today with the one that it would get; exits 1 on a difference or a warning
    #[command(after_help = plan::EXAMPLES)]
    Plan(Box<plan::Flags>),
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
    Cli::command().mut_subcommands(arguments::overridable)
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

/// A command line, with its settings file and its profile applied.
struct Invocation {
    matches: clap::ArgMatches,
    /// The flags before any profile was applied.
    typed: Vec<String>,
    /// One for each flag that was left out.
    warnings: Vec<String>,
}

impl Invocation {
    /// Ends the program if clap has something to say instead.
    fn read() -> Result<Self> {
        let mut words: Vec<_> = env::args_os()
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        let command = command();
        let subcommand = words.get(1).and_then(|name| command.find_subcommand(name));
        let has_settings = |subcommand: &&clap::Command| {
            subcommand
                .get_arguments()
                .any(|flag| flag.get_id() == "profile")
        };
        let Some(subcommand) = subcommand.filter(has_settings) else {
            return Ok(Self {
                matches: command.get_matches_from(words),
                typed: Vec::new(),
                warnings: Vec::new(),
            });
        };
        let typed = words.split_off(2);
        #[cfg(target_os = "linux")]
        let typed = [node::inherited_flags(subcommand.get_name()), typed].concat();
        let typed = files::with_settings_file(&typed)?;
        let profile = arguments::profile(&typed, "--profile").unwrap_or(Profile::Default);
        let dialect = arguments::profile(&typed, "--from")
            .filter(|from| *from != Profile::Default)
            .unwrap_or(profile);
        let expanded = arguments::expand(subcommand, &typed, profile, dialect)?;
        words.extend(expanded.arguments);
        let quoted = arguments::quoted_values(&typed);
        let matches = parse(command.clone(), words, subcommand, dialect)
            .inspect_err(|_| quoted.iter().for_each(|warning| output::warning(warning)));
        let matches = matches.or_else(|error| match error.downcast::<clap::Error>() {
            Ok(error) => error.exit(),
            Err(error) => Err(error),
        })?;
        Ok(Self {
            matches,
            typed,
            warnings: [expanded.warnings, quoted].concat(),
        })
    }
}

/// clap's own tip for an unknown flag names the nearest of ours, however far that is.
fn parse(
    command: clap::Command,
    words: Vec<String>,
    with_flags: &clap::Command,
    dialect: Profile,
) -> Result<clap::ArgMatches> {
    command
        .try_get_matches_from(words)
        .map_err(|error| match error.get(ContextKind::InvalidArg) {
            Some(unknown) if error.kind() == ErrorKind::UnknownArgument => {
                let unknown = unknown.to_string();
                let tip = arguments::tip(with_flags, dialect, &unknown)
                    .unwrap_or("--help lists the flags".into());
                anyhow!("unexpected argument '{unknown}': {tip}")
            }
            _ => error.into(),
        })
}

/// Returns whether all is well.
async fn run() -> Result<bool> {
    let invocation = Invocation::read()?;
    match Cli::from_arg_matches(&invocation.matches)? {
        Cli::Explain(flags) => return explain::run(&flags).await,
        Cli::Inventory(flags) => return inventory::run(&flags).await,
        Cli::Status(reach) => return status::run(&reach).await,
        Cli::Tail { filter, reach } => inspect::tail(&reach, filter.as_deref()).await?,
        Cli::Flush { role, reach } => return inspect::flush(&reach, role).await,
        Cli::Acknowledge(reach) => return acknowledge::run(&reach).await,
        Cli::Revoke(flags) => return revoke::run(&flags).await,
        Cli::Trace(flags) => return trace::run(&flags).await,
        Cli::WhoCan(flags) => return who_can::run(&flags).await,
        Cli::Verify(flags) => return verify::run(&flags).await,
        Cli::Plan(flags) => {
            invocation
                .warnings
                .iter()
                .for_each(|warning| output::warning(warning));
            return plan::run(&flags, &invocation.typed).await;
        }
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
