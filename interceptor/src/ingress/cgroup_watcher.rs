//! Watches for new cgroups of pods and containers, so that all is ready before a container's first instruction.
//!
//! This only saves time. Whatever it misses, the hold or the next check catches.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::time::{sleep, timeout};

use crate::{
    identity::{Callers, PodCgroup, is_qos_class},
    kernel::Readable,
};

/// A cgroup that has just been made.
pub enum NewCgroup {
    Pod(PodCgroup),
    Container(PodCgroup),
}

/// What is told of each.
type Announce<'a> = &'a (dyn Fn(NewCgroup) + Sync);

/// Announces each new cgroup of a pod, for ever.
pub async fn run(callers: &Callers, announce: Announce<'_>) {
    loop {
        if let Some(kubepods) = callers.kubepods()
            && let Err(error) = watch(callers, announce, kubepods).await
        {
            tracing::debug!(%error, "cannot watch for new containers, so first calls are held briefly");
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// Returns when `kubepods` is replaced.
async fn watch(callers: &Callers, announce: Announce<'_>, kubepods: &Path) -> io::Result<()> {
    let cgroups = &callers.cgroups;
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let readable = Readable::new(&inotify)?;
    let mut watcher = CgroupWatcher {
        callers,
        announce,
        inotify: &inotify,
        watched: HashMap::new(),
    };
    let id = cgroups.id(kubepods);
    watcher.add(kubepods.into())?;
    while cgroups.id(kubepods) == id {
        timeout(Duration::from_secs(2), readable.wait())
            .await
            .unwrap_or(Ok(()))?;
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&inotify, &mut buffer);
        while let Ok(event) = events.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(io::Error::other("events were lost"));
            }
            if let (Some(parent), Some(name)) =
                (watcher.watched.get(&event.wd()), event.file_name())
            {
                let cgroup = parent.join(OsStr::from_bytes(name.to_bytes()));
                if event.events().contains(ReadFlags::CREATE) {
                    watcher.created(cgroup);
                } else {
                    watcher.removed(&cgroup);
                }
            }
        }
    }
    Ok(())
}

struct CgroupWatcher<'a> {
    callers: &'a Callers,
    announce: Announce<'a>,
    inotify: &'a OwnedFd,
    watched: HashMap<i32, PathBuf>,
}

impl CgroupWatcher<'_> {
    /// Watches `kubepods`, a QoS class or a pod, and those that are already below it.
    fn add(&mut self, cgroup: PathBuf) -> io::Result<()> {
        let callers = self.callers;
        let flags = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::ONLYDIR;
        let watch = inotify::add_watch(self.inotify, callers.cgroups.folder(&cgroup), flags)?;
        if callers.pod_at(&cgroup).is_none() {
            callers
                .cgroups
                .children(&cgroup)
                .into_iter()
                .for_each(|(child, _)| self.add_if_wanted(child));
        }
        self.watched.insert(watch, cgroup);
        Ok(())
    }

    fn add_if_wanted(&mut self, cgroup: PathBuf) {
        if self.callers.pod_at(&cgroup).is_some() || is_qos_class(&cgroup) {
            // It may have gone already.
            let _ = self.add(cgroup);
        }
    }

    fn created(&mut self, cgroup: PathBuf) {
        match self.callers.pod_at(&cgroup) {
            Some(pod) if pod.path != cgroup => (self.announce)(NewCgroup::Container(pod)),
            pod => {
                self.add_if_wanted(cgroup);
                pod.map(NewCgroup::Pod).into_iter().for_each(self.announce);
            }
        }
    }

    fn removed(&mut self, cgroup: &Path) {
        // cgroupfs does not end the watch of a removed directory.
        for (watch, _) in self
            .watched
            .extract_if(|_, watched| watched.as_os_str() == cgroup.as_os_str())
        {
            let _ = inotify::remove_watch(self.inotify, watch);
        }
    }
}
