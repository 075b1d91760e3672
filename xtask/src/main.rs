//! `cargo xtask`: builds, packages and tests Interceptor.

mod architecture;
mod clients;
mod ebpf;
mod harness;
mod image;
mod lint;
mod parts;
mod publish;
mod release;
mod released;
mod tools;
mod vm;

use std::{
    env,
    ffi::OsString,
    fmt,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::{Shell, cmd};

use crate::harness::Stage;

/// Builds, packages and tests Interceptor. Each task installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the lints and the unit, kernel and node tests
    Test {
        /// Use the release build and the full counts, and include the long runs
        #[arg(long)]
        full: bool,
    },
    /// Run only the lints
    Lint,
    /// Check that the commands compile for macOS
    CheckMacos,
    /// Look for security advisories on our dependencies; it needs the internet
    Advisories,
    /// Show pods getting their own roles on a sealed local node
    Demo,
    /// Start a sealed local cluster with the chart installed, and run a command beside it
    Node {
        /// With 2, `on-node NAME COMMAND` runs a command as root on node1 or node2
        #[arg(long, default_value = "1", value_parser = ["1", "2"])]
        nodes: String,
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
    /// Run the kernel tests on Debian's kernels under QEMU, on a systemd host
    Vm {
        /// Only the kernel test with this name, or `systemd` or `reboot`
        name: Option<String>,
        /// Only this kernel
        #[arg(long, value_parser = vm::amd64::KERNELS)]
        kernel: Option<String>,
        /// On arm64, which has Linux 6.1 and no systemd
        #[arg(long, conflicts_with = "kernel")]
        arm64: bool,
    },
    /// Load the eBPF programs on Linux 6.1, in a short boot under QEMU
    Verifier,
    /// Measure the release build
    Bench {
        #[command(flatten)]
        selection: Selection,
        /// Also measure this kube2iam binary
        #[arg(long, value_name = "PATH")]
        kube2iam: Option<PathBuf>,
        /// Write the figures here, and a chart of them beside it
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
    /// Rebuild the committed eBPF object from its source
    BuildEbpf,
    /// Make the plain manifests from the chart
    Manifests,
    /// Make the OCI image, with no container engine
    Image {
        /// The name that it is loaded under
        #[arg(long, default_value_t = format!("interceptor:{}", release::VERSION))]
        name: String,
        /// One image for amd64 and arm64, and not only for this machine's architecture
        #[arg(long)]
        all_architectures: bool,
    },
    /// Push the image and the chart to a registry
    Publish(publish::Flags),
    /// Make the release archive
    Dist,
}

#[derive(clap::Args)]
struct Selection {
    /// Run only the one with this name, or those whose names contain it
    name: Option<String>,
    /// Use the release build and the full counts, and include the long runs
    #[arg(long)]
    full: bool,
}

impl Selection {
    fn args<'a>(&'a self, suite: &'a str) -> impl Iterator<Item = &'a str> {
        [
            Some(suite),
            self.name.as_deref(),
            self.full.then_some("--full"),
        ]
        .into_iter()
        .flatten()
    }

    /// Whether one of these long runs is included.
    fn includes(&self, long: &[&str]) -> bool {
        match &self.name {
            Some(name) => long
                .iter()
                .any(|run| run == name || self.full && run.contains(name)),
            None => self.full,
        }
    }

    fn kernel(&self, sh: &Shell) -> Result<()> {
        let stage = Stage::for_rig(sh, self.full)?;
        if self.includes(&["installed"]) {
            release::install_both(sh, &stage.folder.join("installed"))?;
            // `cargo install` has moved the binary away.
            Stage::for_rig(sh, self.full)?;
        }
        if self.includes(&["aws-mock"]) {
            clients::metadata_mock(sh, &stage.folder.join("clients"))?;
        }
        stage.run(sh, self.args("kernel"))
    }

    fn e2e(&self, sh: &Shell) -> Result<()> {
        let stage = Stage::for_scenarios(sh, self.full)?;
        clients::c_runtime(sh, &stage.folder.join("clients"))?;
        if self.includes(&["sdks", "moto"]) {
            clients::build(sh, &stage.folder.join("clients"))?;
        }
        if self.includes(&["virtual-machine"]) {
            vm::amd64::stage_guest(sh, &stage.folder.join("guest"))?;
        }
        if self.includes(&["released-agents", "released-defaults", "released-servers"]) {
            released::build(sh, &stage.folder)?;
        }
        if self.includes(&["manual", "manual-migration"]) {
            tools::ensure_all(sh, &[publish::CRANE, tools::REGISTRY])?;
            sh.copy_file(env::current_exe()?, stage.folder.join("tasks"))?;
        }
        for part in parts::PARTS
            .iter()
            .filter(|part| self.includes(part.used_by))
        {
            part.provide(sh, &stage.folder)?;
        }
        stage.run(sh, self.args("e2e"))
    }
}

fn run(task: Task) -> Result<()> {
    let sh = &Shell::new()?;
    sh.change_dir(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .parent()
            .context("xtask has no parent folder")?,
    );
    match task {
        Task::Test { full } => {
            lint::run(sh)?;
            cmd!(sh, "cargo test --locked --workspace --exclude xtask").run()?;
            let all = Selection { name: None, full };
            all.kernel(sh).and(all.e2e(sh))
        }
        Task::Lint => lint::run(sh),
        Task::CheckMacos => lint::check_macos(sh),
        Task::Advisories => lint::advisories(sh),
        Task::Demo => {
            sh.set_var("INTERCEPTOR_AWS_CLI", clients::aws_cli(sh)?);
            Stage::for_node(sh, false)?.run(sh, ["demo"])
        }
        Task::Node {
            nodes,
            set,
            command,
        } => {
            let values = set.into_iter().map(|value| format!("--set={value}"));
            let args = ["node".into(), format!("--nodes={nodes}")]
                .into_iter()
                .chain(values)
                .chain(["--".into()])
                .chain(command);
            Stage::for_node(sh, false)?.run(sh, args)
        }
        Task::Kernel(selection) => selection.kernel(sh),
        Task::E2e(selection) => selection.e2e(sh),
        Task::Vm {
            name, arm64: true, ..
        } => vm::arm64::run(sh, name.as_deref()),
        Task::Vm { name, kernel, .. } => vm::amd64::run(sh, name.as_deref(), kernel.as_deref()),
        Task::Verifier => vm::verifier::run(sh),
        Task::Bench {
            selection,
            kube2iam,
            json,
        } => {
            if let Some(binary) = kube2iam {
                sh.set_var(
                    "INTERCEPTOR_KUBE2IAM",
                    binary
                        .canonicalize()
                        .with_context(|| format!("--kube2iam {}", binary.display()))?,
                );
            }
            let json = json.map(|file| format!("--json={}", file.display()));
            let stage = Stage::for_node(sh, true)?;
            // Only its requests are counted, so it need not be fast.
            cmd!(
                sh,
                "cargo build --quiet --locked --workspace --exclude xtask --example fleet"
            )
            .run()?;
            sh.copy_file(target(sh).join("debug/examples/fleet"), &stage.folder)?;
            stage.run(sh, selection.args("bench").chain(json.as_deref()))
        }
        Task::BuildEbpf => ebpf::write(sh),
        Task::Manifests => lint::write_manifests(sh),
        Task::Image {
            name,
            all_architectures: true,
        } => release::image_for_all(sh, &name).map(drop),
        Task::Image { name, .. } => release::image(sh, &name).map(drop),
        Task::Publish(flags) => publish::run(sh, &flags),
        Task::Dist => release::archive(sh).map(drop),
    }
}

/// Starts again without what `cargo run` says about this package. ring's build script watches those
/// variables, so each change between `cargo` and `cargo xtask` would build it and all above it again.
fn shed_package_variables() -> Result<()> {
    let of_package = |name: &OsString| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    };
    let (shed, kept): (Vec<_>, Vec<_>) = env::vars_os().partition(|(name, _)| of_package(name));
    if shed.is_empty() {
        return Ok(());
    }
    Err(Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env_clear()
        .envs(kept)
        .exec()
        .into())
}

fn main() -> ExitCode {
    match shed_package_variables()
        .and_then(|()| run(Task::parse()))
        .map_err(anyhow::Error::downcast::<Exit>)
    {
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
    sh.current_dir()
        .join(sh.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}
