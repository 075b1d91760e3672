//! The product as an operator on the node sees it, and the agent as a plain process.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use aya::util::KernelVersion;
use interceptor_tests::client::{Dial, request};
use serde_json::Value;

use super::{NODE, PROXIED_KUBECONFIG, daemon, log_of, rig};
use crate::{
    aws,
    process::{self, Daemon, attempt, eventually, sh},
    seal, stage,
};

/// The agent's defaults, as the node sees them.
pub const RUN_DIR: &str = "/run/interceptor";
/// On the node's disk.
pub const RECORD_DIR: &str = "/var/lib/interceptor";
/// On the node's eBPF file system.
pub const PINS: &str = "/sys/fs/bpf/interceptor";
/// Among the node's units.
pub const BOOT_GUARD: &str =
    "/etc/systemd/system/sysinit.target.wants/interceptor-boot-guard.service";
/// On each pod's loopback.
pub const LISTENER_PORT: u16 = 61169;
/// The chart's.
pub const METRICS_PORT: u16 = 9169;

/// `interceptor` with these words. It uses the node's admin socket.
pub fn cli(words: &str) -> Command {
    let mut command = Command::new(stage::built("interceptor"));
    command.args(words.split_whitespace());
    command
}

/// Its JSON output, whatever its exit status.
pub fn json(command: &mut Command) -> Result<Value> {
    let ran = attempt(command.args(["-o", "json"]))?;
    serde_json::from_str(&ran.out)
        .with_context(|| format!("{command:?} said: {}{}", ran.out, ran.errors))
}

/// Of the agent on duty.
pub fn status() -> Result<Value> {
    Ok(json(&mut cli("status"))?[0].take())
}

/// Waits until the status has this value at `field`.
#[track_caller]
pub fn status_becomes(seconds: u64, field: &str, wanted: impl serde::Serialize) -> Result<Value> {
    eventually(seconds, || {
        let status = status()?;
        ensure!(
            status[field] == serde_json::json!(wanted),
            "{field} is not {}: {status}",
            serde_json::json!(wanted)
        );
        Ok(status)
    })
}

/// For a call that must wait while an agent starts, which takes longer on an emulated machine.
pub fn across_a_start() -> Dial {
    Dial {
        timeout: process::patience(5),
        ..Dial::default()
    }
}

/// Waits until the checkpoint holds this text.
pub fn has_stored(text: &str) -> Result<()> {
    eventually(10, || {
        let checkpoint = fs::read_to_string(format!("{RUN_DIR}/checkpoint.json"))?;
        ensure!(checkpoint.contains(text), "the checkpoint lacks {text}");
        Ok(())
    })
}

/// The body of one of the agent's own HTTP pages.
pub fn page(port: u16, path: &str) -> Result<String> {
    Dial::to(([127, 0, 0, 1], port).into())
        .send(&request("GET", path, &[]))?
        .text()
}

/// The sum of the series that begin with `series`.
pub fn metric(series: &str) -> Result<f64> {
    let page = page(METRICS_PORT, "/metrics")?;
    Ok(page
        .lines()
        .filter_map(|line| {
            line.strip_prefix(series)?
                .rsplit(' ')
                .next()?
                .parse::<f64>()
                .ok()
        })
        .sum())
}

/// The agent on duty, as a process ID.
pub fn id() -> Result<u32> {
    let socket = std::os::unix::net::UnixStream::connect(format!("{RUN_DIR}/admin.sock"))?;
    Ok(rustix::net::sockopt::socket_peercred(socket)?
        .pid
        .as_raw_nonzero()
        .get() as u32)
}

/// How many of our routing rules the node has.
pub fn rules() -> Result<usize> {
    Ok(sh("ip -4 rule; ip -6 rule")?
        .lines()
        .filter(|rule| rule.contains("169.254.169.254") || rule.contains("fd00:ec2"))
        .count())
}

/// Whether this kernel has netfilter programs, which take the place of those rules.
pub fn can_hook_forwarding() -> Result<bool> {
    let types = std::fs::read("/sys/kernel/btf/vmlinux")?;
    let is_new_enough = KernelVersion::current()? >= KernelVersion::new(6, 12, 0);
    Ok(is_new_enough && memchr::memmem::find(&types, b"\0bpf_nf_link\0").is_some())
}

/// What `detach` says of an active node that has no rules of its own.
pub fn removal_of_all() -> Result<&'static str> {
    Ok(match can_hook_forwarding()? {
        true => "Removed 6 links and 0 rules",
        false => "Removed 4 links and 6 rules",
    })
}

/// How many addresses a boot guard is blocking.
pub fn boot_blocks() -> Result<usize> {
    // It fails where the kernel cannot load that module, and so has none.
    Ok(attempt(&mut process::command("ip xfrm policy"))?
        .out
        .matches("action block")
        .count())
}

/// Everything that agents have put on the node.
pub fn traces() -> Result<Vec<String>> {
    let files = [
        PINS.into(),
        BOOT_GUARD.into(),
        format!("{RECORD_DIR}/keys-v1.jsonl"),
        format!("{RECORD_DIR}/inventory-v1.json"),
        format!("{RUN_DIR}/ledger.json"),
        format!("{RUN_DIR}/checkpoint.json"),
        format!("{RUN_DIR}/token.key"),
    ];
    let mut traces: Vec<_> = files
        .into_iter()
        .filter(|file| Path::new(file).exists())
        .collect();
    traces.extend((rules()? > 0).then(|| "routing rules".into()));
    traces.extend((boot_blocks()? > 0).then(|| "a boot guard's block".into()));
    for cgroup in [seal::cgroup_root(), seal::cgroup_root().join("kubepods")]
        .iter()
        .filter(|cgroup| cgroup.exists())
    {
        let attached = process::run(Command::new("bpftool").args(["cgroup", "show"]).arg(cgroup))?;
        let ours = attached
            .lines()
            .filter(|line| !line.starts_with("ID") && !line.contains("device"));
        traces.extend(ours.map(String::from));
    }
    Ok(traces)
}

/// An agent that is not in a pod.
pub struct Launch {
    pub binary: PathBuf,
    pub instance: &'static str,
    pub flags: String,
    pub cgroup: &'static str,
}

/// With the fake STS and these flags. It is one process, unless they say `--supervise`.
pub fn launch(flags: &str) -> Launch {
    let flags = format!("--sts-endpoint={} --supervise=false {flags}", aws::STS);
    Launch {
        binary: stage::built("interceptor"),
        instance: "agent",
        flags,
        cgroup: "agent",
    }
}

impl Launch {
    /// It runs in a cgroup of its own.
    pub fn command(&self) -> Result<Command> {
        let mut command =
            rig::in_cgroup(&seal::cgroup_root().join(self.cgroup).join(self.instance))?;
        // Some runtimes start a container with no more, and the agent must raise the limit itself.
        command.args(["prlimit", "--nofile=1024:"]);
        command.arg(&self.binary).current_dir("/").args([
            "agent",
            "--node",
            NODE,
            "--instance",
            self.instance,
        ]);
        command.args([
            "--kubeconfig",
            PROXIED_KUBECONFIG,
            &format!("--metrics-address=:{METRICS_PORT}"),
        ]);
        command.args(self.flags.split_whitespace());
        Ok(command)
    }

    /// Returns at once.
    pub fn spawn(&self) -> Result<Daemon> {
        daemon("agent", &mut self.command()?)
    }

    /// Returns when it is ready.
    pub fn start(&self) -> Result<Daemon> {
        let agent = self.spawn()?;
        let mut ready = cli(&format!("ready --instance {} --wait 1s", self.instance));
        eventually(30, || process::run(&mut ready))
            .with_context(|| fs::read_to_string(log_of("agent")).unwrap_or_default())?;
        Ok(agent)
    }
}
