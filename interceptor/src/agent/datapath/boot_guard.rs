//! A systemd unit on the host that blocks pods' packets for the metadata address at boot, before any pod can start.
//!
//! It runs only the host's own `ip`, so it needs no image, and outlives any release.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use interceptor_ebpf::{METADATA_V4, METADATA_V6};
use tracing::info;

use crate::{kernel::boot_block, settings::on_node};

const FOLDER: &str = "/etc/systemd/system";
const UNIT: &str = "interceptor-boot-guard.service";
const WANTED_IN: &str = "sysinit.target.wants";
/// It exists only while systemd is the host's init.
const SYSTEMD_RUNS: &str = "/run/systemd/system";
const IP_PROGRAMS: [&str; 4] = ["/usr/sbin/ip", "/sbin/ip", "/usr/bin/ip", "/bin/ip"];

fn unit_file() -> PathBuf {
    on_node(FOLDER).join(UNIT)
}

fn link() -> PathBuf {
    on_node(FOLDER).join(WANTED_IN).join(UNIT)
}

/// Whether it will run at the next boot.
pub fn is_in_place() -> bool {
    link().exists()
}

/// Fails unless the host can have one. Returns where its `ip` is.
pub fn check_host() -> Result<&'static str> {
    ensure!(
        on_node(SYSTEMD_RUNS).exists(),
        "the host does not run systemd"
    );
    let file_system =
        rustix::fs::statfs(on_node(FOLDER)).with_context(|| format!("looking at {FOLDER}"))?;
    ensure!(
        file_system.f_type != libc::TMPFS_MAGIC,
        "the host forgets {FOLDER} when it reboots"
    );
    boot_block::check_kernel()?;
    let is_there = |program: &&str| on_node(program).symlink_metadata().is_ok();
    IP_PROGRAMS
        .into_iter()
        .find(is_there)
        .context("the host has no `ip`")
}

/// Writes it, unless it is there as it should be.
pub fn leave() -> Result<()> {
    let unit = unit(check_host()?);
    if is_in_place() && fs::read_to_string(unit_file()).is_ok_and(|found| found == unit) {
        return Ok(());
    }
    write(&on_node(FOLDER), &unit).with_context(|| format!("writing to {FOLDER}"))?;
    info!("left the boot guard {UNIT} on the host");
    Ok(())
}

/// Takes it away, and tells whether it was there. The block that it has added stays.
pub fn remove() -> Result<bool> {
    if !unit_file().exists() {
        return Ok(false);
    }
    let _ = fs::remove_file(link());
    fs::remove_file(unit_file())
        .and_then(|()| File::open(on_node(FOLDER))?.sync_all())
        .with_context(|| format!("removing {FOLDER}/{UNIT}"))?;
    info!("took the boot guard off the host");
    Ok(true)
}

fn unit(ip: &str) -> String {
    let [ipv4, ipv6] = [METADATA_V4.into(), METADATA_V6.into()].map(boot_block::as_command);
    // With `-`, since the host may have no IPv6.
    format!(
        "# Written by Interceptor's agent. `interceptor detach` removes it.\n\
         [Unit]\n\
         Description=Refuse pods' packets to the EC2 metadata address until Interceptor's agent starts\n\
         DefaultDependencies=no\n\
         Before=sysinit.target\n\
         \n\
         [Service]\n\
         Type=oneshot\n\
         RemainAfterExit=yes\n\
         ExecStart={ip} {ipv4}\n\
         ExecStart=-{ip} {ipv6}\n"
    )
}

/// To the disk, since the reboot may be a crash.
fn write(folder: &Path, unit: &str) -> io::Result<()> {
    let unfinished = unit_file().with_extension("new");
    let mut file = File::create(&unfinished)?;
    file.write_all(unit.as_bytes())?;
    file.sync_all()?;
    fs::rename(unfinished, unit_file())?;
    fs::create_dir_all(folder.join(WANTED_IN))?;
    let _ = fs::remove_file(link());
    symlink(Path::new("..").join(UNIT), link())?;
    File::open(folder.join(WANTED_IN))?.sync_all()?;
    File::open(folder)?.sync_all()
}
