//! Starts the agent on the oldest kernel that it supports, whose verifier refuses more than new ones do.
//!
//! The machine has only BusyBox and the agent, so it boots in seconds.

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::{
    PASSED,
    amd64::{KERNELS, QEMU, fetch_kernel},
    shows_that_it_passed,
};
use crate::{image::Image, step, target, tools};

/// In the order that they load in.
const MODULES: [&str; 2] = ["inet_diag", "tcp_diag"];

/// An agent loads and attaches every program without an API server, and then makes a test call.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /run
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup; mount -t bpf bpf /sys/fs/bpf
mkdir /sys/fs/cgroup/kubepods
for module in /modules/*; do insmod $module; done
ip link set lo up
uname -srm
echo '{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: "http://127.0.0.1:1"}}]}' > /kubeconfig
interceptor agent --node=vm --kubeconfig=/kubeconfig --log-level=error &
for try in $(seq 120); do
    interceptor status --output=json | grep -q '"hooks": true' && echo "$1" && break
    kill -0 $! || break
    sleep 1
done 2>/dev/null
reboot -f
"#;

/// Fails unless the agent's hooks work there.
pub fn run(sh: &Shell) -> Result<()> {
    tools::ensure_all(sh, &[QEMU, tools::BUSYBOX])?;
    cmd!(sh, "cargo build --locked --workspace --exclude xtask")
        .quiet()
        .run()?;
    let (unpacked, release) = fetch_kernel(sh, KERNELS[0])?;
    let busybox = tools::find(sh, "busybox").context("busybox is missing")?;

    let mut files = Image::running(&[]);
    files.program(sh, &busybox, "/bin/busybox")?;
    files.program(
        sh,
        &target(sh).join("debug/interceptor"),
        "/bin/interceptor",
    )?;
    files.file("/init", INIT.replace("$1", PASSED).into_bytes(), 0o755);
    for (order, module) in MODULES.iter().enumerate() {
        let found = cmd!(sh, "find {unpacked} -name {module}.ko").read()?;
        let name = format!("/modules/{order}-{module}.ko");
        files.file(name, sh.read_binary_file(found)?, 0o644);
    }
    let scratch = sh.create_temp_dir()?;
    let _inside = sh.push_dir(scratch.path());
    let pack = r#"mkdir root; cd root; tar x; find . | "$0" cpio -o -H newc > ../initrd"#;
    let pack = cmd!(sh, "sh -ec {pack} {busybox}");
    pack.stdin(files.layer()?).quiet().run()?;

    step(format_args!("Booting Linux {release}"));
    let (qemu, kernel) = (
        QEMU.program,
        unpacked.join(format!("boot/vmlinuz-{release}")),
    );
    let options = "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off";
    let boot = cmd!(
        sh,
        "timeout --foreground 10m {qemu} -accel tcg -m 1G -nic none -nographic -no-reboot
            -kernel {kernel} -initrd initrd -append {options}"
    );
    ensure!(
        shows_that_it_passed(boot)?,
        "the agent does not work on Linux {release}"
    );
    Ok(())
}
