//! Who is calling: from a cgroup ID to a pod's UID. No address or name takes part.
//!
//! May use: kernel, settings.

mod cri;
mod kubelet;
mod layout;
mod network;
mod node_daemons;
pub mod runtime;

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};

pub use self::{
    kubelet::Kubelet,
    layout::{PodCgroup, is_qos_class},
    network::PodNetworks,
    node_daemons::NodeDaemons,
};
use crate::{
    kernel::{CgroupId, Cgroups, namespaces::on_host_network, wire::Origin},
    support::clock,
};

/// Who made a connection.
#[derive(Debug, Default)]
pub struct Caller {
    /// Zero on the wire, or if the socket was closed before the kernel was asked.
    pub cgroup: CgroupId,
    /// `None` for a host process, or a cgroup that has gone.
    pub pod: Option<PodCgroup>,
    /// Where the call began, if it came by the pod's wire.
    pub wire: Option<Origin>,
}

impl Caller {
    /// The pod's UID, or an empty text for a caller outside any pod.
    pub fn uid(&self) -> &str {
        self.pod.as_ref().map_or("", |pod| &pod.uid)
    }
}

/// Names the pod of any cgroup on this node.
pub struct Callers {
    pub cgroups: Cgroups,
    kubepods: OnceLock<PathBuf>,
}

impl Callers {
    /// Without a `configured` place, `kubepods` is above the agent's `own` cgroup, or where kubelets put it.
    pub fn new(cgroups: Cgroups, configured: Option<PathBuf>, own: CgroupId) -> Self {
        let above_us = || layout::kubepods_above(&cgroups.path(own).ok()?);
        let kubepods = configured
            .or_else(above_us)
            .map_or_else(OnceLock::new, OnceLock::from);
        Self { cgroups, kubepods }
    }

    /// It may not exist yet, or any more.
    pub fn kubepods(&self) -> Option<&Path> {
        if self.kubepods.get().is_none() {
            let found = layout::USUAL_PLACES
                .iter()
                .map(Path::new)
                .find(|place| self.cgroups.id(place).is_some())?;
            let _ = self.kubepods.set(found.into());
        }
        self.kubepods.get().map(PathBuf::as_path)
    }

    /// It reads the cgroup tree, so remember the answer.
    pub fn identify(&self, cgroup: CgroupId) -> Caller {
        Caller {
            cgroup,
            pod: self
                .cgroups
                .path(cgroup)
                .ok()
                .and_then(|path| self.pod_at(&path)),
            wire: None,
        }
    }

    /// The pod that a cgroup's path lies in.
    pub fn pod_at(&self, path: &Path) -> Option<PodCgroup> {
        PodCgroup::at(self.kubepods()?, path)
    }

    /// The kubelet's cgroup for pods, if it is there now.
    pub fn existing_kubepods(&self) -> Option<&Path> {
        self.kubepods()
            .filter(|path| self.cgroups.id(path).is_some())
    }

    /// One thread of each of the pod's containers, by which to find its network namespaces.
    pub fn threads_of(&self, pod: &PodCgroup) -> Vec<u32> {
        // CRI-O keeps a container's processes one level below the container's own cgroup.
        const LEVELS_BELOW_POD: u32 = 2;
        self.cgroups.sample_threads(&pod.path, LEVELS_BELOW_POD)
    }

    /// What only its processes can tell, when the API server has no record of a pod.
    pub fn is_on_host_network(&self, pod: &PodCgroup) -> bool {
        let threads = self.threads_of(pod);
        !threads.is_empty() && threads.into_iter().all(on_host_network)
    }

    /// When its oldest process started, if it has one.
    pub fn start_of(&self, pod: &PodCgroup) -> Option<Timestamp> {
        let threads = self.threads_of(pod).into_iter();
        let since_boot = threads.filter_map(network::start_time).min()?;
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
        Some(clock::now() - uptime.saturating_sub(since_boot))
    }

    /// In a PID namespace of its own, the agent would find no thread to follow into a pod's network.
    pub fn check_sees_other_pods(&self, own: CgroupId) -> anyhow::Result<()> {
        let threads = self.identify(own).pod.map(|pod| self.threads_of(&pod));
        anyhow::ensure!(
            !threads.unwrap_or_default().contains(&1),
            "the agent's pod needs hostPID: true"
        );
        Ok(())
    }

    /// Every pod that has a cgroup now.
    pub fn pods(&self) -> Vec<(PodCgroup, CgroupId)> {
        let top = self
            .kubepods()
            .map(|kubepods| self.cgroups.children(kubepods))
            .unwrap_or_default();
        let classes = top.iter().filter(|(path, _)| is_qos_class(path));
        let below: Vec<_> = classes
            .flat_map(|(class, _)| self.cgroups.children(class))
            .collect();
        top.iter()
            .chain(&below)
            .filter_map(|(path, id)| Some((self.pod_at(path)?, *id)))
            .collect()
    }
}
