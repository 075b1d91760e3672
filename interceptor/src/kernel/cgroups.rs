//! The cgroup v2 tree. Paths here begin at its root: `/kubepods/burstable`.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirEntryExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::sys;

/// The kernel's number for a cgroup: its directory's inode, never reused before a reboot.
pub type CgroupId = u64;

/// The node's whole tree.
pub struct Cgroups {
    mount: PathBuf,
    root: File,
}

impl Cgroups {
    /// Finds the v2 tree at `mount`, or beside the v1 controllers there.
    pub fn open(mount: &Path) -> Result<Self> {
        let is_v2 = |path: &PathBuf| {
            rustix::fs::statfs(path).is_ok_and(|system| system.f_type == libc::CGROUP2_SUPER_MAGIC)
        };
        let found = [mount.to_owned(), mount.join("unified")].into_iter().find(is_v2).with_context(|| {
            format!(
                "cgroup v2 is not mounted at {0} or {0}/unified: boot with systemd.unified_cgroup_hierarchy=1",
                mount.display()
            )
        })?;
        Self::at(&found)
    }

    /// Takes the `folder` for the tree's root, unchecked.
    pub fn at(folder: &Path) -> Result<Self> {
        let mount = fs::canonicalize(folder)?;
        Ok(Self {
            root: File::open(&mount)?,
            mount,
        })
    }

    /// Where a cgroup is in this process's file system.
    pub fn folder(&self, path: &Path) -> PathBuf {
        self.mount.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// `None` if there is no such cgroup.
    pub fn id(&self, path: &Path) -> Option<CgroupId> {
        fs::metadata(self.folder(path))
            .ok()
            .map(|metadata| metadata.ino())
    }

    /// Fails if the cgroup is gone, or lies outside this mount.
    pub fn path(&self, id: CgroupId) -> io::Result<PathBuf> {
        let opened = sys::open_cgroup(&self.root, id)?;
        let folder = fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd()))?;
        let path = folder
            .strip_prefix(&self.mount)
            .map(|path| Path::new("/").join(path));
        path.ok()
            .filter(|path| self.id(path) == Some(id))
            .ok_or(io::ErrorKind::NotFound.into())
    }

    /// Empty if it has gone.
    pub fn children(&self, path: &Path) -> Vec<(PathBuf, CgroupId)> {
        let entries = fs::read_dir(self.folder(path))
            .into_iter()
            .flatten()
            .flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders
            .map(|entry| (path.join(entry.file_name()), entry.ino()))
            .collect()
    }

    /// The threads of this very cgroup that the agent's PID namespace can see.
    pub fn threads(&self, path: &Path) -> Vec<u32> {
        let listed =
            fs::read_to_string(self.folder(path).join("cgroup.threads")).unwrap_or_default();
        listed
            .lines()
            .filter_map(|line| line.parse().ok())
            .filter(|&thread| thread != 0)
            .collect()
    }

    /// The cgroup of a process, in or below `path` and outside `except`.
    pub fn of_process(&self, process: u32, path: &Path, except: Option<&Path>) -> Option<PathBuf> {
        if Some(path) == except {
            return None;
        }
        if self.threads(path).contains(&process) {
            return Some(path.into());
        }
        self.children(path)
            .iter()
            .find_map(|(child, _)| self.of_process(process, child, except))
    }

    /// One thread from each cgroup in and below `path`, down to `depth` more levels.
    pub fn sample_threads(&self, path: &Path, depth: u32) -> Vec<u32> {
        let mut threads = self.threads(path);
        threads.truncate(1);
        if depth > 0 {
            threads.extend(
                self.children(path)
                    .iter()
                    .flat_map(|(child, _)| self.sample_threads(child, depth - 1)),
            );
        }
        threads
    }
}
