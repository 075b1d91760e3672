//! Which cgroups the guard lets through to the real metadata service.

use std::{collections::HashMap, io::ErrorKind, path::Path, sync::Arc};

use anyhow::{Context, Result};
use interceptor_ebpf::access;

use super::Kernel;
use crate::{
    broker::PodResolver,
    identity::{NodeDaemons, PodCgroup},
    kernel::{CgroupId, Diag, namespaces::NetnsThread},
};

/// The guard's allow-list.
pub struct AccessList {
    pub kernel: Kernel,
    pub resolver: Arc<PodResolver>,
    /// Each is a path, or a path and `/*` for all below it.
    pub host_cgroups: Vec<String>,
    pub node_daemons: NodeDaemons,
}

impl AccessList {
    /// Makes the kernel's list hold the host, the agents and the exempt hostNetwork pods, and no more.
    pub fn update(
        &mut self,
        pods: &[(PodCgroup, CgroupId)],
        kubepods: Option<&Path>,
    ) -> Result<()> {
        let mut wanted = self.hosts();
        let maps = &self.kernel.maps;
        let present = maps.access()?;
        wanted.extend(
            kubepods
                .and_then(|path| self.kernel.callers.cgroups.id(path))
                .map(|id| (id, access::PODS)),
        );
        for (pod, id) in pods {
            let was_exempt = present.get(id) == Some(&access::EXEMPT_POD);
            if self.is_exempt_on_host(pod).unwrap_or(was_exempt) {
                wanted.insert(*id, access::EXEMPT_POD);
            }
        }
        // Each agent enters itself, and stays for as long as its cgroup does.
        let agents = present
            .iter()
            .filter(|&(&id, &kind)| kind == access::AGENT && self.exists(id));
        for agent in agents.map(|(&id, _)| id).chain([self.kernel.own_cgroup]) {
            wanted.entry(agent).or_insert(access::AGENT);
        }
        for (&id, &kind) in wanted
            .iter()
            .filter(|(id, kind)| present.get(id) != Some(kind))
        {
            maps.set_access(id, Some(kind))?;
        }
        for &id in present.keys().filter(|id| !wanted.contains_key(id)) {
            maps.set_access(id, None)?;
        }
        Ok(())
    }

    /// The paths of the host's cgroups that the kernel's list lets through, and ours would not.
    pub fn host_losses(&mut self) -> Result<Vec<String>> {
        let wanted = self.hosts();
        let cgroups = &self.kernel.callers.cgroups;
        let is_in_tree = |path: &Path| {
            let mut above = path.ancestors().filter_map(|above| cgroups.id(above));
            above.any(|id| wanted.get(&id) == Some(&access::HOST_TREE))
        };
        let is_lost = |(id, kind): &(CgroupId, u32)| {
            [access::HOST, access::HOST_TREE].contains(kind) && wanted.get(id) != Some(kind)
        };
        let lost = self.kernel.maps.access()?.into_iter().filter(is_lost);
        let paths = lost.filter_map(|(id, _)| cgroups.path(id).ok());
        let paths = paths.filter(|path| !is_in_tree(path));
        Ok(paths.map(|path| path.display().to_string()).collect())
    }

    fn hosts(&mut self) -> HashMap<CgroupId, u32> {
        let of_settings = self.host_cgroups.iter();
        let mut hosts: HashMap<_, _> = of_settings
            .filter_map(|rule| self.host_entry(rule))
            .collect();
        // Just those cgroups: with some drivers, containers land below their runtime's.
        let callers = &self.kernel.callers;
        let of_daemons = self.node_daemons.cgroups(callers);
        for id in of_daemons
            .iter()
            .filter_map(|cgroup| callers.cgroups.id(cgroup))
        {
            hosts.entry(id).or_insert(access::HOST);
        }
        hosts
    }

    fn exists(&self, cgroup: CgroupId) -> bool {
        let is_gone = |error: std::io::Error| {
            matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
            )
        };
        !self.kernel.callers.cgroups.path(cgroup).is_err_and(is_gone)
    }

    fn host_entry(&self, rule: &str) -> Option<(CgroupId, u32)> {
        let callers = &self.kernel.callers;
        let tree = rule.strip_suffix("/*");
        let path = tree.unwrap_or(rule);
        // Allowing a tree above `kubepods` would let its replacement through.
        let is_above_pods = path.is_empty()
            || callers
                .kubepods()
                .is_some_and(|kubepods| kubepods.starts_with(path));
        let kind = if tree.is_some() && !is_above_pods {
            access::HOST_TREE
        } else {
            access::HOST
        };
        Some((callers.cgroups.id(path.as_ref())?, kind))
    }

    /// `None` until it can be known.
    fn is_exempt_on_host(&self, cgroup: &PodCgroup) -> Option<bool> {
        let knows_all = self.resolver.pods.health().listed && self.resolver.static_pods.are_known();
        match self.resolver.find(cgroup) {
            Some(entry) => Some(entry.is_exempt_on_host()),
            None => knows_all.then_some(false),
        }
    }
}

/// Resets pods' connections to the real service from before the takeover, and counts them.
///
/// The guard drops their packets, so a client would hang on one instead of dialling again.
pub async fn reset_old_connections(kernel: &Kernel, netns_thread: &NetnsThread) -> Result<usize> {
    let callers = kernel.callers.clone();
    let allowed = kernel.maps.access()?;
    let threads = callers
        .pods()
        .iter()
        .flat_map(|(pod, _)| callers.threads_of(pod))
        .collect();
    let is_doomed = move |cgroup| {
        let pod = callers
            .identify(cgroup)
            .pod
            .and_then(|pod| callers.cgroups.id(&pod.path));
        !allowed.contains_key(&cgroup)
            && pod.is_some_and(|pod| allowed.get(&pod) != Some(&access::EXEMPT_POD))
    };
    let counts = netns_thread.each(threads, move || {
        Diag::open()?.reset_metadata_connections(&is_doomed)
    });
    Ok(counts
        .await
        .context("it needs CONFIG_INET_DIAG_DESTROY")?
        .into_iter()
        .sum())
}
