//! Makes the kernel's state what it should be: the allow-list, the hooks, the rules and the mode.

pub mod detach;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io::ErrorKind,
    path::Path,
    sync::Arc,
};

use anyhow::{Result, ensure};
use interceptor_ebpf::access;
use tracing::{info, warn};

use super::Agent;
use crate::{
    broker::PodResolver,
    identity::{Callers, PodCgroup},
    kernel::{
        CgroupId, Hooks, Maps, Mode, rules,
        uplinks::Uplinks,
        {self},
    },
    settings::AgentFlags,
    support::metrics,
};

pub struct Keeper {
    hooks: Hooks,
    uplinks: Uplinks,
    maps: Arc<Maps>,
    callers: Arc<Callers>,
    resolver: Arc<PodResolver>,
    own_cgroup: CgroupId,
    host_cgroups: Vec<String>,
    port: u16,
    pub mode: Mode,
    /// Once the state has been as it should be, any difference is a repair.
    settled: bool,
}

/// One pass, in a new `mode` if one is given. It runs on another thread, since routing changes can
/// wait a long time for the kernel's lock.
pub async fn pass(agent: &Arc<Agent>, mode: Option<Mode>) -> Result<()> {
    let (mut keeper, agent) = (agent.keeper.clone().lock_owned().await, agent.clone());
    let pass = move || {
        let pods = keeper.callers.pods();
        let uids: HashSet<_> = pods.iter().map(|(pod, _)| pod.uid.as_str()).collect();
        agent.imds.retain_visitors(|uid| uids.contains(uid));
        let outcome = keeper.pass(&pods, mode);
        guard_uplinks(&agent, &mut keeper);
        kernel::release_free_memory();
        outcome
    };
    tokio::task::spawn_blocking(pass).await?
}

/// Guards each interface as soon as it appears, without waiting for the next pass.
pub async fn follow_uplinks(agent: &Arc<Agent>) -> std::io::Result<()> {
    /// Pods come and go in bursts, and each is several changes.
    const GAP: std::time::Duration = std::time::Duration::from_millis(200);
    let changes = kernel::uplinks::NetworkChanges::follow()?;
    loop {
        changes.next().await?;
        let mut keeper = agent.keeper.clone().lock_owned().await;
        let agent = agent.clone();
        tokio::task::spawn_blocking(move || guard_uplinks(&agent, &mut keeper)).await?;
        tokio::time::sleep(GAP).await;
    }
}

/// A failure here makes the agent unready, and keeps no other guard from going up.
fn guard_uplinks(agent: &Agent, keeper: &mut Keeper) {
    agent.readiness.attempt("uplinks", keeper.guard_uplinks());
    *agent.uplinks.lock() = keeper.uplinks.guarded();
}

pub fn exempt_on_host(resolver: &PodResolver) -> BTreeSet<String> {
    let on_host = resolver.roster.select(|pod| pod.host_network);
    on_host
        .iter()
        .filter(|entry| entry.exemption().is_some())
        .map(|entry| entry.pod.cgroup_uid().into())
        .collect()
}

impl Keeper {
    pub fn new(
        hooks: Hooks,
        uplinks: Uplinks,
        maps: Arc<Maps>,
        callers: Arc<Callers>,
        resolver: Arc<PodResolver>,
        own_cgroup: CgroupId,
        flags: &AgentFlags,
    ) -> Self {
        let (host_cgroups, port) = (flags.host_cgroups(), flags.listener_port);
        Self {
            hooks,
            uplinks,
            maps,
            callers,
            resolver,
            own_cgroup,
            host_cgroups,
            port,
            mode: Mode::Standby,
            settled: false,
        }
    }

    /// Carries on in the mode that the previous agent left.
    pub fn adopt(&mut self) -> Result<()> {
        (self.mode, self.settled) = (self.maps.mode()?, false);
        self.uplinks.start_afresh();
        Ok(())
    }

    fn pass(&mut self, pods: &[(PodCgroup, CgroupId)], mode: Option<Mode>) -> Result<()> {
        if let Some(mode) = mode {
            // The rules go first: a crash in between then leaves the node active, and it tries again.
            if mode == Mode::Standby {
                rules::remove()?;
            }
            (self.mode, self.settled) = (mode, false);
        }
        let callers = self.callers.clone();
        let kubepods = callers.kubepods().filter(|path| callers.cgroups.id(path).is_some());
        // Each step is taken whatever became of the others: a layer that fails must not bring down the next.
        let pins = self.maps.restore_pins().map(|count| self.count("pin", count));
        let access = self.update_access(pods, kubepods);
        let hooks = self.attach_hooks(kubepods);
        let rules = if self.mode == Mode::Standby { Ok(0) } else { rules::install() };
        let rules = rules.map(|count| self.count("rule", count));
        let control =
            self.maps.set_control(self.mode, self.port).map(|changed| self.count("mode", changed.into()));
        [pins, access, hooks, rules, control].into_iter().collect::<Result<()>>()?;
        self.settled = true;
        ensure!(kubepods.is_some(), "the kubelet's cgroup for pods is not there (--kubepods names it)");
        Ok(())
    }

    fn attach_hooks(&mut self, kubepods: Option<&Path>) -> Result<()> {
        let attached = self.hooks.attach(&self.callers.cgroups, kubepods)?;
        if !attached.is_empty() {
            info!(hooks = attached.join(" "), "attached");
        }
        self.count("hook", attached.len());
        Ok(())
    }

    fn guard_uplinks(&mut self) -> Result<()> {
        if self.mode == Mode::Standby {
            return self.uplinks.detach();
        }
        let repaired = self.uplinks.attach(self.hooks.uplink_program()?)?;
        self.count("uplink", repaired);
        Ok(())
    }

    fn count(&self, what: &str, changed: usize) {
        let repaired = if self.settled { changed } else { 0 };
        metrics().repairs(what, repaired);
        if repaired > 0 {
            warn!(what, count = repaired, "repaired what something else had removed or changed");
        }
    }

    fn update_access(&self, pods: &[(PodCgroup, CgroupId)], kubepods: Option<&Path>) -> Result<()> {
        let (cgroups, present) = (&self.callers.cgroups, self.maps.access()?);
        let mut wanted: HashMap<_, _> =
            self.host_cgroups.iter().filter_map(|rule| self.host_entry(rule)).collect();
        wanted.extend(kubepods.and_then(|it| cgroups.id(it)).map(|id| (id, access::PODS)));
        for (pod, id) in pods {
            if self.is_exempt_on_host(pod).unwrap_or(present.get(id) == Some(&access::EXEMPT_POD)) {
                wanted.insert(*id, access::EXEMPT_POD);
            }
        }
        // Each agent enters itself, and stays for as long as its cgroup does.
        let exists = |id| {
            !cgroups
                .path(id)
                .is_err_and(|it| matches!(it.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle))
        };
        let agents =
            present.iter().filter(|&(&id, &it)| it == access::AGENT && exists(id)).map(|(&id, _)| id);
        for agent in agents.chain([self.own_cgroup]) {
            wanted.entry(agent).or_insert(access::AGENT);
        }
        for (&id, &access) in wanted.iter().filter(|(id, access)| present.get(id) != Some(access)) {
            self.maps.set_access(id, Some(access))?;
        }
        present
            .keys()
            .filter(|id| !wanted.contains_key(id))
            .try_for_each(|&id| self.maps.set_access(id, None))
    }

    fn host_entry(&self, rule: &str) -> Option<(CgroupId, u32)> {
        let (path, whole_tree) = rule.strip_suffix("/*").map_or((rule, false), |path| (path, true));
        // Allowing a tree above `kubepods` would let its replacement through.
        let above_pods = path.is_empty() || self.callers.kubepods().is_some_and(|it| it.starts_with(path));
        Some((
            self.callers.cgroups.id(path.as_ref())?,
            if whole_tree && !above_pods { access::HOST_TREE } else { access::HOST },
        ))
    }

    /// `None` until it can be known. Other exempt pods are relayed, since their packets would be forwarded.
    fn is_exempt_on_host(&self, cgroup: &PodCgroup) -> Option<bool> {
        let Some(entry) = self.resolver.find(cgroup) else {
            return self.resolver.pods.health().listed.then_some(false);
        };
        Some(entry.exemption().is_some() && entry.pod.host_network)
    }
}
