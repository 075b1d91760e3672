//! `cargo xtask`: builds, packages and tests Interceptor.

mod ebpf;
mod harness;
mod image;
mod tools;

use std::{
    fmt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

use crate::harness::Stage;

/// Builds, packages and tests Interceptor. Each task installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed eBPF object from its source
    BuildEbpf,
    /// Show pods getting their own roles on a sealed local node
    Demo,
    /// Start a sealed local node with the chart installed, and run a command beside it
    Node {
        /// A chart value
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<String>,
        /// Runs with kubectl, helm and KUBECONFIG set; its exit status becomes ours
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Run the kernel tests, on the rig
    Kernel(Selection),
    /// Run the scenarios on a real node
    E2e(Selection),
}

#[derive(clap::Args, Default)]
struct Selection {
    /// Run only the one with this name, or those whose names contain it
    name: Option<String>,
    /// Use the release build and the full counts, and include the long runs
    #[arg(long)]
    full: bool,
}

impl Selection {
    fn args<'a>(&'a self, suite: &'a str) -> impl Iterator<Item = &'a str> {
        [Some(suite), self.name.as_deref(), self.full.then_some("--full")].into_iter().flatten()
    }
}

fn run(task: Task) -> Result<()> {
    let sh = &Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent folder")?);
    match task {
        Task::BuildEbpf => ebpf::write(sh),
        Task::Demo => {
            tools::ensure(sh, &tools::AWS_CLI)?;
            Stage::prepare(sh, false)?.run(sh, ["demo"])
        }
        Task::Node { set, command } => {
            let values = set.into_iter().map(|value| format!("--set={value}"));
            let args = ["node".into()].into_iter().chain(values).chain(["--".into()]).chain(command);
            Stage::prepare(sh, false)?.run(sh, args)
        }
        Task::Kernel(selection) => Stage::prepare(sh, selection.full)?.run(sh, selection.args("kernel")),
        Task::E2e(selection) => Stage::prepare(sh, selection.full)?.run(sh, selection.args("e2e")),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()).map_err(anyhow::Error::downcast::<Exit>) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Ok(Exit(code))) => ExitCode::from(code),
        Err(Err(error)) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A child has already said why it failed: leave with its status.
#[derive(Debug)]
struct Exit(u8);

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

impl std::error::Error for Exit {}

fn step(what: impl fmt::Display) {
    eprintln!("==> {what}");
}

fn target(sh: &Shell) -> PathBuf {
    sh.current_dir().join(sh.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}
