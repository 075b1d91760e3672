//! The pinned maps and links, which keep the node guarded while no agent runs.
//!
//! ```text
//! interceptor/v1/maps/{CONTROL,SOCKETS,CGROUPS,WAKES,WOKEN,COUNTERS}
//! interceptor/v1/links/{egress,retry_soon,connect4,connect6,note_nested,uplink_any4,uplink_any6,uplink_INDEX...,wire_UID...}
//! interceptor/v1/owner -> NAMESPACE/NAME
//! ```

use std::{
    fs, io,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aya::programs::links::FdLink;
use interceptor_ebpf::PIN_VERSION;

use super::{CgroupId, maps, sys};

/// Our folder on the eBPF file system.
#[derive(Clone)]
pub struct Pins {
    all_versions: PathBuf,
}

impl Pins {
    /// Fails unless that file system is mounted at `bpffs`.
    pub fn at(bpffs: &Path) -> Result<Self> {
        ensure!(
            rustix::fs::statfs(bpffs).is_ok_and(|system| system.f_type == libc::BPF_FS_MAGIC),
            "no eBPF file system is mounted at {}: run `mount -t bpf bpf /sys/fs/bpf` on the node",
            bpffs.display()
        );
        Ok(Self {
            all_versions: bpffs.join("interceptor"),
        })
    }

    fn current(&self) -> PathBuf {
        self.all_versions.join(format!("v{PIN_VERSION}"))
    }

    /// Where a map is pinned.
    pub(super) fn map(&self, name: &str) -> PathBuf {
        self.current().join("maps").join(name)
    }

    fn link(&self, name: &str) -> PathBuf {
        self.current().join("links").join(name)
    }

    /// Makes the folders, unless a release with another format is in charge of the node.
    pub(super) fn prepare(&self) -> Result<()> {
        if let Some(other) = entries(&self.all_versions).find(|version| *version != self.current())
        {
            anyhow::bail!(
                "{} is pinned state of another format, and this release knows only v{PIN_VERSION}: \
                 run the release that made it, or `interceptor detach` first",
                other.display()
            );
        }
        ["maps", "links"]
            .iter()
            .try_for_each(|folder| fs::create_dir_all(self.current().join(folder)))?;
        Ok(())
    }

    /// Opens a pinned link.
    pub(super) fn open(&self, name: &str) -> io::Result<OwnedFd> {
        sys::open_pin(&self.link(name))
    }

    /// Pins `link` in the place of one that no longer runs.
    pub(super) fn put(&self, name: &str, link: &OwnedFd) -> Result<()> {
        let place = self.link(name);
        let _ = fs::remove_file(&place);
        sys::pin(link, &place).with_context(|| format!("pinning {}", place.display()))
    }

    /// The program and cgroup of a pinned link.
    pub(super) fn target(&self, name: &str) -> Option<(u32, CgroupId)> {
        self.open(name)
            .and_then(|link| sys::link_target(&link))
            .ok()
    }

    /// The program that a pinned link runs.
    pub(super) fn program_of(&self, name: &str) -> Option<OwnedFd> {
        let (id, _) = self.target(name)?;
        sys::open_program(id).ok()
    }

    /// Pins `link` in the place of the one before it, which runs until the new one is safe.
    pub(super) fn replace(&self, name: &str, link: FdLink) -> Result<()> {
        let place = self.link(name);
        let beside = self.link(&format!("{name}_new"));
        let old = self.open(name).ok();
        // A crash may have left one.
        let _ = fs::remove_file(&beside);
        link.pin(&beside)?;
        fs::rename(beside, place)?;
        Ok(old.as_ref().map_or(Ok(()), sys::detach_link)?)
    }

    /// The names of the pinned links.
    fn links(&self) -> Vec<String> {
        let pins = entries(&self.current().join("links"));
        pins.filter_map(|pin| Some(pin.file_name()?.to_str()?.into()))
            .collect()
    }

    /// Detaches a link, and removes its pin.
    pub(super) fn remove(&self, name: &str) -> Result<()> {
        let pin = self.link(name);
        let removed = sys::open_pin(&pin)
            .and_then(|link| sys::detach_link(&link))
            .and_then(|()| fs::remove_file(&pin));
        removed.with_context(|| format!("detaching {}", pin.display()))
    }

    /// Removes the links whose names begin with `prefix`, unless the rest of the name is `kept`, and counts them.
    pub(super) fn remove_unless(&self, prefix: &str, kept: impl Fn(&str) -> bool) -> Result<usize> {
        let mut unwanted = self.links();
        unwanted.retain(|pin| pin.strip_prefix(prefix).is_some_and(|rest| !kept(rest)));
        unwanted.iter().try_for_each(|pin| self.remove(pin))?;
        Ok(unwanted.len())
    }

    /// Whether any agent has left hooks here.
    pub fn has_hooks(&self) -> bool {
        !self.links().is_empty()
    }

    /// The release that the hooks belong to. It is a symbolic link, the only text that this file system holds.
    pub fn owner(&self) -> Option<String> {
        fs::read_link(self.current().join("owner"))
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
    }

    /// Records the release that the hooks belong to.
    pub fn set_owner(&self, release: &str) -> Result<()> {
        let beside = self.current().join("owner_new");
        let _ = fs::remove_file(&beside);
        let recorded = symlink(release, &beside)
            .and_then(|()| fs::rename(beside, self.current().join("owner")));
        recorded.context("recording the node's owner")
    }

    /// Removes every link and map, of any release, and counts the links.
    pub fn remove_all(&self) -> Result<usize> {
        maps::stand_by(&self.map("CONTROL"));
        let mut count = 0;
        for link in entries(&self.all_versions).flat_map(|version| entries(&version.join("links")))
        {
            let detached = sys::open_pin(&link).and_then(|link| sys::detach_link(&link));
            detached.with_context(|| format!("detaching {}", link.display()))?;
            count += 1;
        }
        match fs::remove_dir_all(&self.all_versions) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).context("removing the pins")
            }
            _ => Ok(count),
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}
