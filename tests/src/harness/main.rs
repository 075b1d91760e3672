//! The sealed harness. `cargo xtask` builds it and starts it as root.
//!
//! [`seal`] cuts a job off from the machine, [`world`] is what runs inside, and [`kernel`], [`e2e`]
//! and [`bench`] are the scenarios.

mod aws;
mod bench;
mod demo;
mod e2e;
mod http;
mod kernel;
mod pki;
mod process;
mod runner;
mod seal;
mod stage;
mod world;

use std::{
    env,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Command, ExitCode, ExitStatus},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Parser;

use crate::{
    runner::{Chosen, Scenario},
    seal::{Extent, Step},
    world::{cluster::Cluster, node},
};

#[derive(Parser)]
enum Job {
    Demo,
    #[command(hide = true)]
    SharedApi,
    #[command(hide = true)]
    HostNode {
        number: usize,
    },
    Node {
        #[arg(long, default_value = "1")]
        nodes: usize,
        #[arg(long)]
        set: Vec<String>,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    Kernel(Selection),
    E2e(Selection),
    Bench {
        #[command(flatten)]
        selection: Selection,
        #[arg(long)]
        json: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Selection {
    name: Option<String>,
    #[arg(long)]
    full: bool,
}

impl Selection {
    fn among(&self, all: &'static [Scenario]) -> Result<Chosen> {
        Chosen::among(all, self.name.as_deref())
    }
}

fn main() -> ExitCode {
    let job = Job::parse();
    // A login shell allows 1,024 descriptors, and everything in the seal inherits this.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let outcome = seal::step().and_then(|step| match step {
        Step::Outside => outside(job),
        Step::Inside => inside(job),
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn outside(job: Job) -> Result<ExitCode> {
    match job {
        Job::Kernel(selection) => {
            runner::run_sharing_apis("kernel", &selection.among(kernel::SCENARIOS)?)?
        }
        Job::E2e(selection) => runner::run("e2e", &selection.among(e2e::SCENARIOS)?)?,
        Job::Bench { selection, json } => {
            bench::run(&selection.among(bench::SCENARIOS)?, json.as_deref())?
        }
        Job::Demo | Job::SharedApi | Job::HostNode { .. } | Job::Node { .. } => {
            let args: Vec<_> = env::args().skip(1).collect();
            let logs = stage::Logs::new(&args[0])?;
            eprintln!(
                "==> Starting a sealed cluster (its logs are in {})",
                logs.folder.display()
            );
            return seal::run(&args, &logs.folder, Extent::Subtree, Duration::MAX, |_| {
                Ok(())
            })
            .map(exit_code);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn inside(job: Job) -> Result<ExitCode> {
    match job {
        Job::Kernel(selection) => selection.among(kernel::SCENARIOS)?.run_here()?,
        Job::E2e(selection) => selection.among(e2e::SCENARIOS)?.run_here()?,
        Job::Bench { selection, .. } => selection.among(bench::SCENARIOS)?.run_here()?,
        Job::Demo => demo::run()?,
        Job::HostNode { number } => node::host(number)?,
        Job::SharedApi => world::shared_api::serve()?,
        Job::Node {
            nodes,
            set,
            command,
        } => {
            let cluster = Cluster::of(nodes, "cgroupfs")?;
            eprintln!("==> Installing the chart");
            cluster.upgrade(&set.iter().map(String::as_str).collect::<Vec<_>>())?;
            eprintln!("==> The cluster is ready. The fake STS is at {}", aws::STS);
            let mut user = Command::new(&command[0]);
            user.args(&command[1..])
                .env("KUBECONFIG", world::KUBECONFIG)
                .env("KUBECACHEDIR", world::FILES);
            let path =
                env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
            user.env(
                "PATH",
                env::join_paths(
                    [stage::built(""), node::SCRIPTS.into()]
                        .into_iter()
                        .chain(path),
                )?,
            );
            return user
                .status()
                .map(exit_code)
                .with_context(|| format!("starting {}", command[0]));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(
        status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1) as u8,
    )
}
