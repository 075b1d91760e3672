//! An arm64 machine with Debian's own kernel, for the kernel tests.
//!
//! Its packages are only unpacked. Running their scripts would take an emulator that is registered
//! for the whole of this machine. So it has no systemd.
//!
//! No API server is packaged for it, so it is lent one that runs in a seal on this machine.

use std::{
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use xshell::Shell;

use super::{Machine, RIG_PACKAGES, debian};
use crate::{
    architecture::Architecture,
    harness::Stage,
    release,
    tools::{self, Source, Tool, tool},
};

const BINARIES: [&str; 3] = ["interceptor", "harness", "probe"];
const SYSTEM_PACKAGES: &str = "linux-image-cloud-arm64,base-files,libc-bin,dash,coreutils,util-linux,mount,grep,sed,findutils,socat,mawk";
const TOOLS: &[Tool] = &[
    tool(
        "qemu-system-aarch64",
        Source::Debian(&["qemu-system-arm"]),
        "QEMU",
    ),
    tool("depmod", Source::Debian(&["kmod"]), "kmod"),
    tool("socat", Source::Debian(&["socat"]), "socat"),
];
/// What the packages' scripts would have done, and a first process.
const FINISH: &str = r#"depmod --basedir "$1" $(ls "$1/lib/modules")
cp "$1"/boot/vmlinuz-* "$1/boot/vmlinuz-arm64"
echo 'root:x:0:0::/root:/bin/sh' > "$1/etc/passwd"
echo '127.0.0.1 localhost' > "$1/etc/hosts"
ln -sf mawk "$1/usr/bin/awk"
cat > "$1/init" <<'INIT'
#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs tmpfs /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -s /proc/self/fd /dev/fd
modprobe -a virtio_pci virtio_net
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
mkdir /lent-api
cp /payload/ca.pem /lent-api/
socat UNIX-LISTEN:/lent-api/api.sock,fork,backlog=128 TCP:10.0.2.100:6443,nodelay &
INTERCEPTOR_SHARED_API=/lent-api sh /payload/run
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
    let api = LentApi::start(sh)?;
    let mut payload = vec![api.folder.join("ca.pem")];
    let built = release::build(sh, Architecture::Arm64, &BINARIES)?;
    payload.extend(BINARIES.map(|binary| built.join(binary)));
    let machine = Machine {
        name: "arm64".into(),
        kernel: root.join("boot/vmlinuz-arm64"),
        root,
        emulator: "qemu-system-aarch64 -machine virt -cpu neoverse-n1",
        network: api.network(),
        kernel_options: "console=ttyAMA0 init=/init",
        payload,
    };
    let job = format!("kernel {}", name.unwrap_or_default());
    ensure!(machine.passes(sh, &[&[&job]])?, "tests failed on arm64");
    Ok(())
}

/// The harness's own API server. It ends when its input closes.
struct LentApi {
    _harness: Child,
    /// Has its socket and its CA.
    folder: PathBuf,
}

impl LentApi {
    fn start(sh: &Shell) -> Result<Self> {
        let stage = Stage::for_rig(sh, false)?.folder;
        let folder = stage.join("logs/shared-api");
        sh.remove_path(folder.join("api.sock"))?;
        let harness = tools::as_root(sh, stage.join("harness"))?.arg("shared-api");
        let mut harness = Command::from(harness).stdin(Stdio::piped()).spawn()?;
        while !folder.join("api.sock").exists() {
            ensure!(
                harness.try_wait()?.is_none(),
                "the API server did not start"
            );
            thread::sleep(Duration::from_millis(200));
        }
        Ok(Self {
            _harness: harness,
            folder,
        })
    }

    /// A network in which nothing but that socket can be reached.
    fn network(&self) -> String {
        let relay = format!("socat - UNIX-CONNECT:{}/api.sock", self.folder.display());
        format!(
            "user,model=virtio-net-pci,restrict=on,ipv6=off,guestfwd=tcp:10.0.2.100:6443-cmd:{relay}"
        )
    }
}
