//! Finds the cgroups of the kubelet and the runtime by who listens at their sockets.
//!
//! They need the real service to pull images, and each distribution puts them somewhere else.

use std::{
    collections::HashMap,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use super::Callers;

/// It remembers what it has found, so that a daemon which restarts is still allowed.
pub struct NodeDaemons {
    /// By socket: the process that was last found there, and its cgroup unless that is a pod's.
    found: HashMap<PathBuf, Option<(u32, Option<PathBuf>)>>,
}

impl NodeDaemons {
    /// Looks at nothing yet.
    pub fn at(sockets: impl IntoIterator<Item = PathBuf>) -> Self {
        Self {
            found: sockets.into_iter().map(|socket| (socket, None)).collect(),
        }
    }

    /// Each daemon's own cgroup. None lies below `kubepods`, whoever listens there.
    pub fn cgroups(&mut self, callers: &Callers) -> Vec<PathBuf> {
        for (socket, found) in &mut self.found {
            let is_still = |process: u32, cgroup: &Option<PathBuf>| {
                cgroup
                    .as_ref()
                    .is_none_or(|cgroup| callers.cgroups.threads(cgroup).contains(&process))
            };
            // Connecting each time would fill the daemons' logs.
            if found.as_ref().is_some_and(|(process, cgroup)| {
                Path::new(&format!("/proc/{process}")).exists() && is_still(*process, cgroup)
            }) {
                continue;
            }
            if let Some(process) = listener_at(socket) {
                *found = Some((
                    process,
                    callers
                        .cgroups
                        .of_process(process, Path::new("/"), callers.kubepods()),
                ));
            }
        }
        self.found
            .values()
            .flatten()
            .filter_map(|(_, cgroup)| cgroup.clone())
            .collect()
    }
}

fn listener_at(socket: &Path) -> Option<u32> {
    let peer = rustix::net::sockopt::socket_peercred(UnixStream::connect(socket).ok()?).ok()?;
    u32::try_from(peer.pid.as_raw_nonzero().get()).ok()
}
