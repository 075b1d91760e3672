//! Finds the programs that the tasks need, and installs the missing ones.
//!
//! A program on `PATH` is used as it is. Others go into a per-user cache where they can, so that
//! no service is started on the machine.

use std::{
    env,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, bail};
use xshell::{Cmd, Shell, cmd};

use crate::step;

/// A program that a task runs.
pub struct Tool {
    pub program: &'static str,
    pub source: Source,
    /// What to tell a user whose machine has neither apt nor micromamba.
    pub otherwise: &'static str,
}

/// Where a missing program comes from.
#[derive(Clone, Copy)]
pub enum Source {
    /// Debian packages, installed with their dependencies.
    Debian(&'static [&'static str]),
    /// One self-contained Debian package, unpacked into the cache.
    Unpacked(&'static str),
    /// A conda-forge environment in the cache: its name and its packages.
    Conda(&'static str, &'static [&'static str]),
}

/// Keeps the tables of tools short.
pub const fn tool(program: &'static str, source: Source, otherwise: &'static str) -> Tool {
    Tool {
        program,
        source,
        otherwise,
    }
}

const KUBERNETES: Source = Source::Conda(
    "kubernetes",
    &[
        "kubernetes-server=1.34",
        "kubernetes-node=1.34",
        "kubernetes-client=1.34",
        "kubernetes-helm",
    ],
);
const SERVER_BINARIES: &str =
    "the Kubernetes 1.34 server binaries (kubernetes.io/releases/download)";

/// The lints need it too.
pub const HELM: Tool = tool(
    "helm",
    KUBERNETES,
    "Helm 3 or 4 (helm.sh/docs/intro/install)",
);

/// The shell of test images and small machines.
pub const BUSYBOX: Tool = tool("busybox", Source::Unpacked("busybox-static"), "BusyBox");

/// What the rig needs.
pub const RIG: &[Tool] = &[
    tool("ip", Source::Debian(&["iproute2"]), "iproute2"),
    tool("unshare", Source::Debian(&["util-linux"]), "util-linux"),
    tool(
        "iptables-legacy",
        Source::Debian(&["iptables"]),
        "iptables, with its legacy back end",
    ),
    tool("bpftool", Source::Debian(&["bpftool"]), "bpftool"),
    tool(
        "etcd",
        Source::Unpacked("etcd-server"),
        "etcd 3.4 or later (etcd.io/docs/latest/install)",
    ),
    tool("kube-apiserver", KUBERNETES, SERVER_BINARIES),
];

/// What the node needs besides.
pub const NODE: &[Tool] = &[
    tool("pgrep", Source::Debian(&["procps"]), "procps"),
    tool("curl", Source::Debian(&["curl"]), "curl"),
    BUSYBOX,
    tool(
        "containerd",
        Source::Unpacked("containerd"),
        "containerd 1.6 or later (containerd.io/downloads)",
    ),
    tool("runc", Source::Unpacked("runc"), "runc"),
    tool(
        "host-local",
        Source::Unpacked("containernetworking-plugins"),
        "the CNI plugins (cni.dev)",
    ),
    tool("kube-controller-manager", KUBERNETES, SERVER_BINARIES),
    tool("kube-scheduler", KUBERNETES, SERVER_BINARIES),
    tool("kubelet", KUBERNETES, SERVER_BINARIES),
    tool("kubectl", KUBERNETES, SERVER_BINARIES),
    HELM,
];

/// The runtimes whose calls come by the wire.
pub const RUNTIMES: &[Tool] = &[
    tool("runsc", Source::Unpacked("runsc"), "gVisor (gvisor.dev)"),
    tool("dockerd", Source::Unpacked("docker.io"), "Docker Engine"),
];

/// For the dashboard's and the alerts' queries.
pub const PROMETHEUS: Tool = tool(
    "prometheus",
    Source::Unpacked("prometheus"),
    "Prometheus (prometheus.io/download)",
);

/// For the test of publishing.
pub const REGISTRY: Tool = tool(
    "docker-registry",
    Source::Unpacked("docker-registry"),
    "the CNCF's Distribution registry",
);

const FOR_ROOT: [&str; 7] = [
    "PATH",
    "DEBIAN_FRONTEND",
    "INTERCEPTOR_AWS_CLI",
    "INTERCEPTOR_CHECKOUT",
    "INTERCEPTOR_KIAM",
    "INTERCEPTOR_KUBE2IAM",
    "INTERCEPTOR_PATIENCE",
];

/// The per-user folder that tools are installed in.
pub fn cache() -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME") {
        Some(base) => PathBuf::from(base),
        None => env::home_dir().context("HOME is not set")?.join(".cache"),
    };
    Ok(base.join("interceptor"))
}

/// See [`ensure`].
pub fn ensure_all(sh: &Shell, tools: &[Tool]) -> Result<()> {
    tools.iter().try_for_each(|tool| ensure(sh, tool).map(drop))
}

/// Puts the tool on the shell's `PATH` and returns where it is.
pub fn ensure(sh: &Shell, tool: &Tool) -> Result<PathBuf> {
    let Tool {
        program,
        source,
        otherwise,
    } = tool;
    let folders = match source {
        Source::Debian(_) => vec!["/usr/sbin".into(), "/sbin".into()],
        Source::Unpacked(_) => {
            let root = cache()?.join("debian");
            let unpacked =
                ["bin", "usr/bin", "usr/sbin", "usr/lib/cni"].map(|folder| root.join(folder));
            [
                &unpacked[..],
                &["/usr/lib/cni".into(), "/opt/cni/bin".into()],
            ]
            .concat()
        }
        Source::Conda(name, _) => vec![cache()?.join(name).join("bin")],
    };
    extend_path(sh, &folders)?;
    if let Some(found) = find(sh, program) {
        return Ok(found);
    }
    step(format_args!("Installing {program}"));
    match source {
        Source::Debian(packages) => apt_install(sh, packages),
        Source::Unpacked(package) => unpack_debian(sh, package, &cache()?.join("debian")),
        Source::Conda(name, packages) => conda_create(sh, &cache()?.join(name), packages),
    }
    .with_context(|| format!("`{program}` is missing. Install {otherwise} and put it on PATH"))?;
    find(sh, program).with_context(|| format!("`{program}` is still missing. Install {otherwise}"))
}

/// On the shell's `PATH`.
pub fn find(sh: &Shell, program: &str) -> Option<PathBuf> {
    which::which_in(program, sh.var_os("PATH"), sh.current_dir()).ok()
}

/// Adds those that are not there, at the end.
pub fn extend_path(sh: &Shell, folders: &[PathBuf]) -> Result<()> {
    let mut path: Vec<_> = env::split_paths(&sh.var_os("PATH").unwrap_or_default()).collect();
    for folder in folders {
        if !path.contains(folder) {
            path.push(folder.clone());
        }
    }
    sh.set_var("PATH", env::join_paths(path)?);
    Ok(())
}

/// A command that runs as root, through sudo where it has to, with the shell's `PATH` and our variables.
pub fn as_root<'a>(sh: &'a Shell, program: impl AsRef<Path>) -> Result<Cmd<'a>> {
    let program = program.as_ref();
    if cmd!(sh, "id -u").read()? == "0" {
        return Ok(cmd!(sh, "{program}").quiet());
    }
    if find(sh, "sudo").is_none() {
        bail!(
            "{} needs root, and sudo is missing: run this as root",
            program.display()
        );
    }
    // They are arguments, since sudo-rs cannot preserve a whole environment.
    let variables = FOR_ROOT
        .iter()
        .filter_map(|name| Some(format!("{name}={}", sh.var(name).ok()?)));
    Ok(cmd!(sh, "sudo --preserve-env env {variables...} {program}").quiet())
}

/// Once for each run.
pub fn apt_update(sh: &Shell) -> Result<()> {
    static DONE: AtomicBool = AtomicBool::new(false);
    if find(sh, "apt-get").is_none() {
        bail!("this machine has no apt-get");
    }
    // One unreachable third-party source fails the update, though Debian's own lists arrive.
    if !DONE.swap(true, Ordering::Relaxed) {
        as_root(sh, "apt-get")?
            .args(["-qq", "update"])
            .ignore_status()
            .run()?;
    }
    Ok(())
}

/// Installs Debian packages on the machine.
pub fn apt_install(sh: &Shell, packages: &[&str]) -> Result<()> {
    apt_update(sh)?;
    let _no_questions = sh.push_env("DEBIAN_FRONTEND", "noninteractive");
    let apt = as_root(sh, "apt-get")?;
    Ok(apt
        .args(["install", "-qq", "-y", "--no-install-recommends"])
        .args(packages)
        .ignore_stdout()
        .run()?)
}

/// Unpacks one Debian package, and runs none of its scripts.
pub fn unpack_debian(sh: &Shell, package: &str, into: &Path) -> Result<()> {
    apt_update(sh)?;
    let downloads = sh.create_temp_dir()?;
    let _there = sh.push_dir(downloads.path());
    cmd!(
        sh,
        "apt-get -qq -o APT::Sandbox::User=root download {package}"
    )
    .quiet()
    .run()?;
    sh.create_dir(into)?;
    for archive in sh.read_dir(".")? {
        cmd!(sh, "dpkg-deb --extract {archive} {into}")
            .quiet()
            .run()?;
    }
    Ok(())
}

/// Makes a conda-forge environment at `prefix`.
pub fn conda_create(sh: &Shell, prefix: &Path, packages: &[&str]) -> Result<()> {
    if find(sh, "micromamba").is_none() {
        bail!("this machine has no micromamba (mamba.readthedocs.io), which could install it");
    }
    Ok(cmd!(
        sh,
        "micromamba create -y -q -p {prefix} -c conda-forge {packages...}"
    )
    .quiet()
    .run()?)
}
