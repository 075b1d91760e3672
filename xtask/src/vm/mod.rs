//! Boots Debian with pure cgroup v2 under QEMU, and runs the harness there.
//! The VM has no way to this machine's network.

pub mod amd64;
pub mod arm64;
pub mod verifier;

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{
    step, target,
    tools::{self, Source, Tool, tool},
};

const TOOLS: &[Tool] = &[
    tool(
        "mmdebstrap",
        Source::Debian(&["mmdebstrap"]),
        "mmdebstrap, on Debian 12",
    ),
    tool("mkfs.ext4", Source::Debian(&["e2fsprogs"]), "e2fsprogs"),
];
/// What the rig needs of Debian.
const RIG_PACKAGES: &str = "kmod,iproute2,iptables,procps,bpftool,curl,ca-certificates,etcd-server";
const PASSED: &str = "every test in the VM passed";

/// A machine to boot. It must run the script `/payload/run`, and then end.
struct Machine {
    /// Its disk is named so.
    name: String,
    root: PathBuf,
    kernel: PathBuf,
    /// QEMU's program and the flags that choose the hardware.
    emulator: &'static str,
    /// What follows QEMU's `-nic`.
    network: String,
    kernel_options: &'static str,
    /// Files and folders for `/payload`.
    payload: Vec<PathBuf>,
}

fn as_root(sh: &Shell, script: &str, args: &[&Path]) -> Result<()> {
    Ok(tools::as_root(sh, "sh")?
        .args(["-ec", script, "sh"])
        .args(args)
        .run()?)
}

/// A minimal Debian, from this machine's own package sources. `finish` runs once, on the folder `$1`.
fn debian(sh: &Shell, name: &str, options: &str, finish: &str) -> Result<PathBuf> {
    tools::ensure_all(sh, TOOLS)?;
    let root = tools::cache()?.join(name);
    if !root.exists() {
        step("Making the VM's file system");
        let script = format!(
            r#"rm -rf "$1"
            mmdebstrap --quiet {options} --aptopt='Dir::Etc::Trusted "/etc/apt/trusted.gpg"' \
                --setup-hook='cp -r /etc/apt/apt.conf.d "$1/etc/apt/"' \
                bookworm "$1" $(ls /etc/apt/sources.list /etc/apt/sources.list.d/debian* 2>/dev/null)
            {finish}
            mv "$1" "$2""#
        );
        as_root(sh, &script, &[&root.with_added_extension("new"), &root])?;
    }
    Ok(root)
}

/// Runs QEMU, and shows the machine's console.
fn shows_that_it_passed(qemu: Cmd) -> Result<bool> {
    let mut qemu = Command::from(qemu)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).replace(['\r', '\x1b'], "");
        println!("{line}");
        passed |= line.ends_with(PASSED);
    }
    Ok(qemu.wait()?.success() && passed)
}

impl Machine {
    /// Boots one disk once for each list of jobs, with no clean shutdown between, and tells whether all passed.
    fn passes(&self, sh: &Shell, boots: &[&[&str]]) -> Result<bool> {
        let disk = self.disk(sh, boots)?;
        let mut passed = true;
        for number in 0..boots.len() {
            passed &= self.boot(sh, &disk, number)?;
        }
        Ok(passed)
    }

    fn boot(&self, sh: &Shell, disk: &Path, number: usize) -> Result<bool> {
        let kernel = &self.kernel;
        step(format_args!(
            "Booting {}",
            kernel.file_name().unwrap_or_default().display()
        ));
        let options = format!(
            "root=/dev/nvme0n1 rootwait rw quiet loglevel=1 panic=-1 mitigations=off interceptor.throwaway={number} {}",
            self.kernel_options
        );
        let emulator = self.emulator.split(' ');
        let network = &self.network;
        let qemu = cmd!(
            sh,
            "timeout --foreground 3h {emulator...} -accel tcg -smp 2 -m 6G -nic {network} -nographic -no-reboot
                -kernel {kernel} -append {options}
                -drive file={disk},format=raw,if=none,id=root,cache=unsafe -device nvme,drive=root,serial=root"
        );
        shows_that_it_passed(qemu)
    }

    fn disk(&self, sh: &Shell, boots: &[&[&str]]) -> Result<PathBuf> {
        let scratch = sh.create_temp_dir()?;
        let run = scratch.path().join("run");
        let mut jobs = String::new();
        for (number, of_boot) in boots.iter().enumerate() {
            for job in *of_boot {
                jobs += &format!(
                    "! grep -q throwaway={number} /proc/cmdline || /payload/harness {job} || ok=false\n"
                );
            }
        }
        let script = format!(
            "export PATH=/payload:/usr/lib/cni:$PATH INTERCEPTOR_CHECKOUT=/payload/checkout INTERCEPTOR_PATIENCE=10\n\
             uname -srm; ok=true\n{jobs}$ok && echo {PASSED}\n"
        );
        sh.write_file(&run, script)?;
        let disk = target(sh).join(format!("vm-{}.img", self.name));
        let script = r#"root=$1 disk=$2; shift 2
            rm -rf "$root/payload" "$disk"
            mkdir -p "$root/payload/checkout"
            cp -rL "$@" "$root/payload/"
            cp -r --parents deploy interceptor/fixtures "$root/payload/checkout/"
            mkfs.ext4 -q -d "$root" "$disk" 6G
            chmod a+rw "$disk""#;
        let args = [&self.root, &disk, &run].into_iter().chain(&self.payload);
        as_root(sh, script, &Vec::from_iter(args.map(PathBuf::as_path)))?;
        Ok(disk)
    }
}
