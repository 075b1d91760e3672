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
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    runner::Scenario,
    seal::{Extent, Step},
    world::node::Node,
};

#[derive(Parser)]
enum Job {
    Demo,
    #[command(hide = true)]
    SharedApi,
    Node {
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
    fn of(&self, all: &[Scenario]) -> Result<Vec<Scenario>> {
        runner::select(all, self.name.as_deref())
    }
}

fn main() -> ExitCode {
    let job = Job::parse();
    // A login shell allows 1,024 descriptors, and everything in the seal inherits this.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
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
        Job::Kernel(selection) if seal::in_vm() => {
            runner::run_sharing_api("kernel", &selection.of(kernel::SCENARIOS)?)?
        }
        Job::Kernel(selection) => runner::run("kernel", &selection.of(kernel::SCENARIOS)?, None)?,
        Job::E2e(selection) => runner::run("e2e", &selection.of(e2e::SCENARIOS)?, None)?,
        Job::Bench { selection, json } => {
            bench::run(&selection.of(bench::SCENARIOS)?, json.as_deref())?
        }
        Job::Demo | Job::SharedApi | Job::Node { .. } => {
            let args: Vec<_> = env::args().skip(1).collect();
            let logs = stage::Logs::new(&args[0])?;
            eprintln!(
                "==> Starting a sealed node (its logs are in {})",
                logs.0.display()
            );
            return seal::run(&args, &logs.0, Extent::Subtree, Duration::MAX, |_| Ok(()))
                .map(exit_code);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn inside(job: Job) -> Result<ExitCode> {
    match job {
        Job::Kernel(selection) => (selection.of(kernel::SCENARIOS)?[0].run)()?,
        Job::E2e(selection) => (selection.of(e2e::SCENARIOS)?[0].run)()?,
        Job::Bench { selection, .. } => (selection.of(bench::SCENARIOS)?[0].run)()?,
        Job::Demo => demo::run()?,
        Job::SharedApi => world::shared_api::serve()?,
        Job::Node { set, command } => {
            let node = Node::with_driver("cgroupfs")?;
            eprintln!("==> Installing the chart");
            node.upgrade(&set.iter().map(String::as_str).collect::<Vec<_>>())?;
            eprintln!("==> The node is ready. The fake STS is at {}", aws::STS);
            let mut user = Command::new(&command[0]);
            user.args(&command[1..])
                .env("KUBECONFIG", world::KUBECONFIG)
                .env("KUBECACHEDIR", world::FILES);
            let path =
                env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
            user.env(
                "PATH",
                env::join_paths([stage::built("")].into_iter().chain(path))?,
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
