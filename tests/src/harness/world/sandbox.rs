//! Sandboxes that are started by hand, in a pod's cgroup and network namespace.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use serde_json::json;

use super::{FILES, pod::Pod, rig::in_cgroup, write};
use crate::{
    process::{self, sh},
    seal,
};

/// Where a shim would start a pod's sandbox.
pub struct Place {
    cgroup: PathBuf,
    netns: String,
}

impl Place {
    /// Of a pod that runs.
    pub fn of(pod: &Pod) -> Result<Self> {
        let cgroup = seal::cgroup_root().join(format!("kubepods/besteffort/pod{}", pod.uid));
        let process = sh(&format!(
            "cat {}/*/cgroup.procs | head -n 1",
            cgroup.display()
        ))?;
        Ok(Self {
            cgroup: cgroup.join("sandbox"),
            netns: format!("/proc/{process}/ns/net"),
        })
    }

    /// Runs a script there.
    pub fn sh(&self, script: &str) -> Result<Command> {
        let mut command = in_cgroup(&self.cgroup)?;
        command.args([
            "nsenter",
            &format!("--net={}", self.netns),
            "unshare",
            "--mount",
            "sh",
            "-ec",
            script,
        ]);
        Ok(command)
    }

    /// Runs a script on gVisor's own network stack, in a sandbox of this `name`, and returns its output.
    pub fn run_in_gvisor(&self, name: &str, script: &str) -> Result<String> {
        let config = json!({ "ociVersion": "1.0.0",
            "root": {"path": "/", "readonly": true},
            "process": {"cwd": "/", "args": ["/bin/sh", "-ec", script], "env": ["PATH=/usr/bin:/bin", "HOME=/nonexistent"]},
            "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "network", "path": self.netns}]},
        });
        write(&format!("{name}/config.json"), config)?;
        // runsc would otherwise write to settings of the whole machine.
        process::run(&mut self.sh(&format!(
            "lowest=$(cat /proc/sys/vm/mmap_min_addr)
            mount -t tmpfs settings /proc/sys
            mkdir /proc/sys/vm
            echo $lowest > /proc/sys/vm/mmap_min_addr
            timeout 200 runsc --root={FILES}/runsc --ignore-cgroups run --bundle {FILES}/{name} {name}"
        ))?)
    }
}
