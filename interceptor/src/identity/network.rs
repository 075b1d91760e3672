//! Finds the network namespace that the kubelet made for a pod, which is the pod's identity on the wire.

use std::{
    fs::{self, File},
    io,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};

use super::{Callers, PodCgroup, runtime::Runtime};
use crate::{kernel::namespaces, settings::on_node};

/// What knows pods' namespaces.
pub struct PodNetworks {
    pub runtime: Arc<Runtime>,
    pub callers: Arc<Callers>,
}

impl PodNetworks {
    /// `None` if the pod has none yet, or is on the host's.
    pub async fn namespace_of(&self, pod: &PodCgroup) -> Result<Option<File>> {
        let path = match self.runtime.network_of(&pod.uid).await {
            Ok(path) => path.as_deref().map(on_node),
            Err(_) => self
                .of_first_process(pod)
                .map(|thread| format!("/proc/{thread}/ns/net").into()),
        };
        let namespace = match path.map(File::open) {
            None => return Ok(None),
            // The sandbox has been stopped.
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Some(opened) => opened.context("opening the pod's network namespace")?,
        };
        Ok((!namespaces::is_hosts(&namespace)?).then_some(namespace))
    }

    /// The sandbox starts before any container, and a later process may have gone into any namespace.
    fn of_first_process(&self, pod: &PodCgroup) -> Option<u32> {
        let threads = self.callers.threads_of(pod).into_iter();
        let started = threads.filter_map(|thread| Some((start_time(thread)?, thread)));
        started.min().map(|(_, thread)| thread)
    }
}

/// How long after boot it started.
pub(super) fn start_time(thread: u32) -> Option<Duration> {
    /// Counted from after the command's name, which may hold anything. See `proc_pid_stat(5)`.
    const FIELD: usize = 19;
    /// Its unit, whatever the kernel's own clock is.
    const TICK_MILLIS: u64 = 10;
    let stat = fs::read(format!("/proc/{thread}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(FIELD)?;
    Some(Duration::from_millis(
        ticks.parse::<u64>().ok()? * TICK_MILLIS,
    ))
}
