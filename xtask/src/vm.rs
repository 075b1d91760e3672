//! Boots Debian with systemd and pure cgroup v2 under QEMU, and runs the harness there.
//! The VM has no network device.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    harness::Stage,
    step, target,
    tools::{self, Source, Tool, tool},
};

/// The series that Debian 12 has.
pub const KERNELS: [&str; 2] = ["6.1", "6.12"];
const PACKAGES: &str = "systemd-sysv,dbus,kmod,iproute2,iptables,procps,bpftool,curl,ca-certificates,\
    etcd-server,containerd,runc,containernetworking-plugins";
const FROM_HOST: [&str; 6] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kubectl",
    "helm",
];
const TOOLS: &[Tool] = &[
    tool(
        "qemu-system-x86_64",
        Source::Debian(&["qemu-system-x86"]),
        "QEMU",
    ),
    tool(
        "mmdebstrap",
        Source::Debian(&["mmdebstrap"]),
        "mmdebstrap, on Debian 12",
    ),
    tool("mkfs.ext4", Source::Debian(&["e2fsprogs"]), "e2fsprogs"),
];
const PASSED: &str = "every test in the VM passed";

/// Runs the test `name`, or all, on one `kernel`, or on each.
pub fn run(sh: &Shell, name: Option<&str>, kernel: Option<&str>) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    let stage = Stage::for_node(sh, true)?;
    let root = root(sh)?;
    let mut failed = Vec::new();
    for series in KERNELS
        .into_iter()
        .filter(|series| kernel.is_none_or(|wanted| wanted == *series))
    {
        let jobs = match name {
            // Emulation makes a whole node slow, and its cgroup driver does not depend on the kernel.
            None if series == KERNELS[0] => vec!["kernel missing-module".into(), "kernel".into()],
            None => vec!["e2e systemd".into(), "kernel".into()],
            Some("systemd") => vec!["e2e systemd".into()],
            Some(name) => vec![format!("kernel {name}")],
        };
        let image = install_kernel(sh, &root, series)?;
        if !boot(sh, &image, &disk(sh, &root, &stage.folder, series, &jobs)?)? {
            failed.push(series);
        }
    }
    ensure!(
        failed.is_empty(),
        "tests failed on Linux {}",
        failed.join(" and ")
    );
    Ok(())
}

fn as_root(sh: &Shell, script: &str, args: &[&Path]) -> Result<()> {
    Ok(tools::as_root(sh, "sh")?
        .args(["-ec", script, "sh"])
        .args(args)
        .run()?)
}

/// A minimal Debian, from this machine's own package sources.
fn root(sh: &Shell) -> Result<PathBuf> {
    let root = tools::cache()?.join("vm-root");
    if !root.exists() {
        step("Making the VM's file system");
        let script = format!(
            r#"rm -rf "$1.new"
            mmdebstrap --quiet --variant=apt --include={PACKAGES} --aptopt='Dir::Etc::Trusted "/etc/apt/trusted.gpg"' \
                --setup-hook='cp -r /etc/apt/apt.conf.d "$1/etc/apt/"' \
                bookworm "$1.new" $(ls /etc/apt/sources.list /etc/apt/sources.list.d/debian* 2>/dev/null)
            for unit in etcd containerd serial-getty@ttyS0; do ln -sf /dev/null "$1.new/etc/systemd/system/$unit.service"; done
            mv "$1.new" "$1""#
        );
        as_root(sh, &script, &[&root])?;
    }
    Ok(root)
}

/// Puts the newest cloud kernel of a series in the file system, and returns its image.
fn install_kernel(sh: &Shell, root: &Path, series: &str) -> Result<PathBuf> {
    tools::apt_update(sh)?;
    let pattern = format!(
        r"^linux-image-{}\..*-cloud-amd64$",
        series.replace('.', r"\.")
    );
    let found = cmd!(sh, "apt-cache search --names-only {pattern}").read()?;
    let sorted = cmd!(sh, "sort --version-sort").stdin(found).read()?;
    let package = sorted
        .lines()
        .last()
        .and_then(|line| line.split(' ').next());
    let package = package.with_context(|| format!("apt knows no Debian cloud kernel {series}"))?;
    let release = package.trim_start_matches("linux-image-");
    let unpacked = tools::cache()?.join(package);
    if !unpacked.exists() {
        step(format_args!("Fetching Linux {release}"));
        tools::unpack_debian(sh, package, &unpacked)?;
    }
    let script = format!(
        r#"mkdir -p "$2/lib/modules"
        cp -ru $(find "$1" -type d -name '{release}' -path '*/lib/modules/*') "$2/lib/modules/"
        chroot "$2" depmod '{release}'"#
    );
    as_root(sh, &script, &[&unpacked, root])?;
    Ok(unpacked.join(format!("boot/vmlinuz-{release}")))
}

fn disk(sh: &Shell, root: &Path, stage: &Path, series: &str, jobs: &[String]) -> Result<PathBuf> {
    let scratch = sh.create_temp_dir()?;
    let payload = scratch.path();
    for program in FROM_HOST {
        sh.copy_file(
            tools::find(sh, program).with_context(|| format!("{program} is missing"))?,
            payload,
        )?;
    }
    let jobs: String = jobs
        .iter()
        .map(|job| format!("/payload/harness {job} || ok=false\n"))
        .collect();
    let script = format!(
        "export PATH=/payload:/usr/lib/cni:$PATH INTERCEPTOR_CHECKOUT=/payload/checkout INTERCEPTOR_PATIENCE=10\n\
         uname -sr; ok=true\n{jobs}$ok && echo {PASSED}\n"
    );
    sh.write_file(payload.join("run"), script)?;
    let disk = target(sh).join(format!("vm-{series}.img"));
    let script = r#"rm -rf "$1/payload" "$4"
        cp -r "$2" "$1/payload"
        cp -r "$3/interceptor" "$3/harness" "$3/probe" "$3/images" "$1/payload/"
        mkdir "$1/payload/checkout"
        cp -r --parents deploy interceptor/fixtures "$1/payload/checkout/"
        mkfs.ext4 -q -d "$1" "$4" 6G
        chmod a+rw "$4""#;
    as_root(sh, script, &[root, payload, stage, &disk])?;
    Ok(disk)
}

/// Shows the VM's console, and tells whether its tests passed.
fn boot(sh: &Shell, kernel: &Path, disk: &Path) -> Result<bool> {
    step(format_args!(
        "Booting {}",
        kernel.file_name().unwrap_or_default().display()
    ));
    let options = "root=/dev/nvme0n1 rw console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off interceptor.throwaway \
        systemd.show_status=false systemd.run=\"/bin/sh /payload/run\" \
        systemd.run_success_action=reboot-immediate systemd.run_failure_action=reboot-immediate \
        systemd.wants=dbus.service";
    let qemu = cmd!(
        sh,
        "timeout --foreground 3h qemu-system-x86_64 -accel tcg -smp 2 -m 6G -nic none -nographic -no-reboot
            -kernel {kernel} -append {options}
            -drive file={disk},format=raw,if=none,id=root,cache=unsafe -device nvme,drive=root,serial=root"
    );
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
