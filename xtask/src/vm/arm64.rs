//! An arm64 machine with Debian's own kernel, for the kernel tests.
//!
//! Its packages are only unpacked. Running their scripts would take an emulator that is registered
//! for the whole of this machine. So it has no systemd.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use super::{Machine, RIG_PACKAGES, debian};
use crate::{
    architecture::Architecture,
    release,
    tools::{self, Source, Tool, tool},
};

const BINARIES: [&str; 3] = ["interceptor", "harness", "probe"];
const SYSTEM_PACKAGES: &str = "linux-image-cloud-arm64,base-files,libc-bin,dash,coreutils,util-linux,mount,grep,sed,findutils";
const TOOLS: &[Tool] = &[
    tool(
        "qemu-system-aarch64",
        Source::Debian(&["qemu-system-arm"]),
        "QEMU",
    ),
    tool("depmod", Source::Debian(&["kmod"]), "kmod"),
];
/// What the packages' scripts would have done, and a first process.
const FINISH: &str = r#"depmod --basedir "$1" $(ls "$1/lib/modules")
cp "$1"/boot/vmlinuz-* "$1/boot/vmlinuz-arm64"
echo 'root:x:0:0::/root:/bin/sh' > "$1/etc/passwd"
echo '127.0.0.1 localhost' > "$1/etc/hosts"
cat > "$1/init" <<'INIT'
#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin ETCD_UNSUPPORTED_ARCH=arm64
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs tmpfs /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -s /proc/self/fd /dev/fd
sh /payload/run
sync
INIT
chmod +x "$1/init""#;

/// Runs the kernel test `name`, or all.
pub fn run(sh: &Shell, name: Option<&str>) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    let options = format!(
        "--variant=extract --architectures=arm64 --include={RIG_PACKAGES},{SYSTEM_PACKAGES}"
    );
    let root = debian(sh, "vm-root-arm64", &options, FINISH)?;
    let mut payload = vec![api_server(sh)?];
    let built = release::build(sh, Architecture::Arm64, &BINARIES)?;
    payload.extend(BINARIES.map(|binary| built.join(binary)));
    let machine = Machine {
        name: "arm64".into(),
        kernel: root.join("boot/vmlinuz-arm64"),
        root,
        emulator: "qemu-system-aarch64 -machine virt -cpu neoverse-n1",
        kernel_options: "console=ttyAMA0 init=/init",
        payload,
    };
    let job = format!("kernel {}", name.unwrap_or_default());
    ensure!(machine.passes(sh, &[&[&job]])?, "tests failed on arm64");
    Ok(())
}

fn api_server(sh: &Shell) -> Result<PathBuf> {
    let prefix = tools::cache()?.join("kubernetes-arm64");
    let program = prefix.join("bin/kube-apiserver");
    if !program.exists() {
        tools::conda_create(
            sh,
            &prefix,
            &[
                "--platform=linux-aarch64",
                "--no-deps",
                tools::KUBERNETES_SERVER,
            ],
        )
        .with_context(|| format!("put an arm64 kube-apiserver 1.34 at {}", program.display()))?;
    }
    Ok(program)
}
