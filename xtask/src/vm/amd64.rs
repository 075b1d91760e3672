//! An x86-64 machine with systemd, on each of Debian's kernels.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::{Machine, RIG_PACKAGES, as_root, debian};
use crate::{
    harness::Stage,
    step,
    tools::{self, Source, Tool, tool},
};

/// The series that Debian 12 has.
pub const KERNELS: [&str; 2] = ["6.1", "6.12"];
const NODE_PACKAGES: &str = "systemd-sysv,dbus,containerd,runc,containernetworking-plugins";
const FROM_HOST: [&str; 6] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kubectl",
    "helm",
];
pub(super) const QEMU: Tool = tool(
    "qemu-system-x86_64",
    Source::Debian(&["qemu-system-x86"]),
    "QEMU",
);
const KERNEL_OPTIONS: &str = "console=ttyS0 systemd.show_status=false systemd.run=\"/bin/sh /payload/run\" \
    systemd.run_success_action=reboot-immediate systemd.run_failure_action=reboot-immediate \
    systemd.wants=dbus.service";

/// Runs the test `name`, or all, on one `kernel`, or on each.
pub fn run(sh: &Shell, name: Option<&str>, kernel: Option<&str>) -> Result<()> {
    tools::ensure(sh, &QEMU)?;
    // The reboot times nothing, so it need not wait for a release build.
    let stage = Stage::for_node(sh, name != Some("reboot"))?;
    let root = debian(
        sh,
        "vm-root",
        &format!("--variant=apt --include={RIG_PACKAGES},{NODE_PACKAGES}"),
        r#"for unit in etcd containerd serial-getty@ttyS0; do ln -sf /dev/null "$1/etc/systemd/system/$unit.service"; done"#,
    )?;
    let mut payload = Vec::from(
        ["interceptor", "harness", "probe", "images"].map(|file| stage.folder.join(file)),
    );
    for program in FROM_HOST {
        payload.push(tools::find(sh, program).with_context(|| format!("{program} is missing"))?);
    }
    let mut failed = Vec::new();
    for series in KERNELS
        .into_iter()
        .filter(|series| kernel.is_none_or(|wanted| wanted == *series))
    {
        let named = name
            .map(|name| format!("kernel {name}"))
            .unwrap_or_default();
        let boots: &[&[&str]] = match name {
            // Emulation makes a whole node slow, and its cgroup driver does not depend on the kernel.
            None if series == KERNELS[0] => &[
                &["kernel missing-module", "kernel", "kernel before-reboot"],
                &["kernel after-reboot"],
            ],
            None => &[&["e2e systemd", "kernel"]],
            Some("systemd") => &[&["e2e systemd"]],
            Some("reboot") => &[&["kernel before-reboot"], &["kernel after-reboot"]],
            Some(_) => &[&[&named]],
        };
        let machine = Machine {
            name: series.into(),
            kernel: install_kernel(sh, &root, series)?,
            root: root.clone(),
            emulator: QEMU.program,
            network: "none".into(),
            kernel_options: KERNEL_OPTIONS,
            payload: payload.clone(),
        };
        if !machine.passes(sh, boots)? {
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

/// Puts the newest cloud kernel of a series in the file system, and returns its image.
fn install_kernel(sh: &Shell, root: &Path, series: &str) -> Result<PathBuf> {
    let (unpacked, release) = fetch_kernel(sh, series)?;
    let script = format!(
        r#"mkdir -p "$2/lib/modules"
        cp -ru $(find "$1" -type d -name '{release}' -path '*/lib/modules/*') "$2/lib/modules/"
        chroot "$2" depmod '{release}'"#
    );
    as_root(sh, &script, &[&unpacked, root])?;
    Ok(unpacked.join(format!("boot/vmlinuz-{release}")))
}

/// Puts a kernel in `folder`, with the modules of its network card named in the order that they load in.
pub fn stage_guest(sh: &Shell, folder: &Path) -> Result<()> {
    const MODULES: [&str; 8] = [
        "virtio_ring",
        "virtio",
        "virtio_pci_legacy_dev",
        "virtio_pci_modern_dev",
        "virtio_pci",
        "failover",
        "net_failover",
        "virtio_net",
    ];
    tools::ensure(sh, &QEMU)?;
    let (unpacked, release) = fetch_kernel(sh, KERNELS[0])?;
    sh.remove_path(folder)?;
    sh.create_dir(folder.join("modules"))?;
    sh.copy_file(
        unpacked.join(format!("boot/vmlinuz-{release}")),
        folder.join("kernel"),
    )?;
    for (order, module) in MODULES.iter().enumerate() {
        let found = cmd!(sh, "find {unpacked} -name {module}.ko").read()?;
        sh.copy_file(found, folder.join(format!("modules/{order}-{module}.ko")))?;
    }
    Ok(())
}

/// Unpacks the newest cloud kernel of a series, and returns its folder and its release.
pub(super) fn fetch_kernel(sh: &Shell, series: &str) -> Result<(PathBuf, String)> {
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
    Ok((unpacked, release.into()))
}
