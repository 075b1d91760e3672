//! Compares the kernel's state with what it should be, and mends the difference.
//!
//! This is the installation, the upgrade and the repair. Every call here may block.

use std::{path::Path, sync::Arc};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tracing::{info, warn};

use super::{Kernel, access::AccessList, boot_guard, forwarding::ForwardGuard};
use crate::{
    broker::PodResolver,
    formats::report::Mode,
    identity::{NodeDaemons, PodCgroup},
    kernel::{CgroupId, Hooks, Pins, boot_block, uplinks::Uplinks, wire::WirePrograms},
    settings::AgentFlags,
    support::metrics,
};

/// What the kernel's state should be.
pub struct Reconciler {
    kernel: Kernel,
    hooks: Hooks,
    uplinks: Uplinks,
    forwarding: ForwardGuard,
    access: AccessList,
    flags: Arc<AgentFlags>,
    /// `None` until it is first needed.
    wire_programs: Option<Arc<Mutex<WirePrograms>>>,
    mode: Mode,
    /// Once the state has been as it should be, any difference is a repair.
    settled: bool,
}

impl Reconciler {
    pub fn new(
        flags: &Arc<AgentFlags>,
        kernel: Kernel,
        hooks: Hooks,
        resolver: Arc<PodResolver>,
    ) -> Result<Self> {
        let pins = Pins::at(&flags.on_node.bpf_mount)?;
        Ok(Self {
            hooks,
            uplinks: Uplinks::new(pins.clone(), flags.uplink_guard),
            forwarding: ForwardGuard::new(pins),
            access: AccessList {
                kernel: kernel.clone(),
                resolver,
                host_cgroups: flags.host_cgroups(),
                node_daemons: NodeDaemons::at(
                    flags
                        .runtime_sockets()
                        .into_iter()
                        .chain(flags.kubelet_sockets()),
                ),
            },
            kernel,
            flags: flags.clone(),
            wire_programs: None,
            mode: Mode::Standby,
            settled: false,
        })
    }

    /// Carries on in the mode that the previous agent left, and returns it.
    pub fn adopt(&mut self) -> Result<Mode> {
        self.mode = self.kernel.maps.mode()?;
        self.settled = false;
        self.uplinks.start_afresh();
        Ok(self.mode)
    }

    /// Goes on to `mode`. A layer that cannot go up is left for the next check to report.
    pub fn enter(&mut self, mode: Mode) -> Result<()> {
        // This goes first: a crash in between then leaves the node active, and it tries again.
        if mode == Mode::Standby {
            self.forwarding.remove()?;
        }
        self.mode = mode;
        self.settled = false;
        let reconciled = self.reconcile(&self.kernel.callers.pods());
        self.mode = self.kernel.maps.mode()?;
        if self.mode == mode {
            Ok(())
        } else {
            reconciled
        }
    }

    /// Mends everything but the uplinks. `pods` are those that have a cgroup now.
    pub fn reconcile(&mut self, pods: &[(PodCgroup, CgroupId)]) -> Result<()> {
        let Kernel { maps, callers, .. } = self.kernel.clone();
        let kubepods = callers.existing_kubepods();
        // Each step is taken whatever became of the others: a layer that fails must not bring down the next.
        let steps = [
            maps.restore_pins().map(|count| self.count("pin", count)),
            self.access.update(pods, kubepods),
            self.attach_hooks(kubepods),
            self.guard_forwarding(),
            maps.set_control(self.mode, self.flags.listener_port)
                .map(|changed| self.count("mode", changed.into())),
        ];
        steps.into_iter().collect::<Result<()>>()?;
        if self.mode == Mode::Active && !self.settled {
            boot_block::remove()?;
        }
        self.settled = true;
        ensure!(
            kubepods.is_some(),
            "the kubelet's cgroup for pods is not there (--kubepods names it)"
        );
        Ok(())
    }

    /// Mends the guard on the uplinks.
    pub fn guard_uplinks(&mut self) -> Result<()> {
        if self.mode == Mode::Standby {
            return self.uplinks.detach();
        }
        let repaired = self.uplinks.attach(self.hooks.uplink_program()?)?;
        self.count("uplink", repaired);
        Ok(())
    }

    /// Mends the unit on the host.
    pub fn mend_boot_guard(&mut self, is_wanted: bool) -> Result<()> {
        if is_wanted {
            return boot_guard::leave();
        }
        // It may have run at this boot, and only its file says that what it added is ours to remove.
        if self.mode == Mode::Standby && boot_guard::is_in_place() {
            self.forwarding.remove()?;
        }
        boot_guard::remove().map(drop)
    }

    /// See [`AccessList::host_losses`].
    pub fn host_losses(&mut self) -> Result<Vec<String>> {
        self.access.host_losses()
    }

    /// The programs that wires are made with.
    pub fn wire_programs(&mut self) -> Result<Arc<Mutex<WirePrograms>>> {
        if let Some(programs) = &self.wire_programs {
            return Ok(programs.clone());
        }
        let programs =
            WirePrograms::new(&mut self.hooks, &self.kernel.callers.cgroups, &self.flags)?;
        Ok(self.wire_programs.insert(Arc::new(programs.into())).clone())
    }

    /// The names of the interfaces that have the guard.
    pub fn guarded_uplinks(&self) -> Vec<String> {
        self.uplinks.guarded()
    }

    fn attach_hooks(&mut self, kubepods: Option<&Path>) -> Result<()> {
        let attached = self.hooks.attach(&self.kernel.callers.cgroups, kubepods)?;
        if !attached.is_empty() {
            info!(hooks = attached.join(" "), "attached");
        }
        self.count("hook", attached.len());
        Ok(())
    }

    fn guard_forwarding(&mut self) -> Result<()> {
        if self.mode == Mode::Standby {
            // A takeover that failed may have left it.
            return self.forwarding.remove_hook();
        }
        let missing = self.forwarding.install()?;
        self.count("hook", missing.hooks);
        self.count("rule", missing.rules);
        Ok(())
    }

    fn count(&self, what: &str, changed: usize) {
        let repaired = if self.settled { changed } else { 0 };
        metrics().repairs(what, repaired);
        if repaired > 0 {
            warn!(
                what,
                count = repaired,
                "repaired what something else had removed or changed"
            );
        }
    }
}
