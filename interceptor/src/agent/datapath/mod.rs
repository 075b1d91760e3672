//! Keeps the kernel as it is wanted: the listeners, the hooks, the guards and the mode.
//!
//! Only the holder of the node's [`Lock`] may change any of it.

mod access;
pub mod boot_guard;
pub mod detach;
mod lock;
pub mod owner;
mod reconciler;
mod self_check;
mod ways_in;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tracing::{info, warn};

pub use self::lock::{Lock, LockFile};
use self::{reconciler::Reconciler, ways_in::WaysIn};
use crate::{
    broker::{Broker, Roster},
    formats::report::Mode,
    identity::{Callers, PodNetworks, runtime::Runtime},
    ingress::{AtClose, Responder},
    kernel::{self, CgroupId, Cgroups, Hooks, Maps, Pins, features, namespaces::NetnsThread},
    settings::{AgentFlags, Attachment},
};

/// A burst of changes to pods is looked at once.
const EXEMPTION_GAP: Duration = Duration::from_millis(10);

/// The longest that a node stays open for the sake of its sandboxes.
const WIRES_PATIENCE: Duration = Duration::from_secs(2);

/// The agent's handles on the kernel.
#[derive(Clone)]
pub struct Kernel {
    pub maps: Arc<Maps>,
    pub callers: Arc<Callers>,
    own_cgroup: CgroupId,
}

impl Kernel {
    /// Checks that the kernel has what the agent needs, and loads the programs. Attaches nothing.
    pub fn open(flags: &AgentFlags) -> Result<(Self, Hooks)> {
        let cgroups = Cgroups::open(&flags.on_node.cgroup_mount)?;
        // After a crash, pods' calls are waiting.
        let was_on_duty =
            flags.on_node.run_dir().instance_on_duty().as_ref() == Some(&flags.on_node.instance);
        let resumed = was_on_duty
            .then(|| Hooks::resume(Pins::at(&flags.on_node.bpf_mount)?))
            .and_then(Result::ok);
        let own_cgroup = if resumed.is_some() {
            features::find_own_cgroup(&cgroups)?
        } else {
            features::check(&cgroups)?
        };
        let callers = Arc::new(Callers::new(
            cgroups,
            flags.kubepods.as_ref().map(Into::into),
            own_cgroup,
        ));
        callers.check_sees_other_pods(own_cgroup)?;
        let (hooks, maps) =
            resumed.map_or_else(|| Hooks::load(Pins::at(&flags.on_node.bpf_mount)?), Ok)?;
        kernel::release_free_memory();
        // Before the first request to the real service, which another agent may be guarding.
        maps.set_access(own_cgroup, Some(interceptor_ebpf::access::AGENT))?;
        Ok((
            Self {
                maps,
                callers,
                own_cgroup,
            },
            hooks,
        ))
    }
}

/// The way from a pod's `connect` to the responder, and the guards beside it.
pub struct Datapath {
    pub kernel: Kernel,
    pub netns_thread: Arc<NetnsThread>,
    wire_thread: Arc<NetnsThread>,
    networks: Arc<PodNetworks>,
    flags: Arc<AgentFlags>,
    broker: Arc<Broker>,
    responder: Arc<dyn Responder>,
    reconciler: Arc<tokio::sync::Mutex<Reconciler>>,
    /// The listeners and the wires, while the datapath is open.
    ways_in: Mutex<Option<Arc<WaysIn>>>,
    /// False in standby, when no pod is touched.
    intercepts: AtomicBool,
    guarded_uplinks: Mutex<Vec<String>>,
    boot_guard_fault: Mutex<Option<String>>,
}

impl Datapath {
    /// It is closed, and has changed nothing.
    pub fn new(
        flags: &Arc<AgentFlags>,
        kernel: &Kernel,
        hooks: Hooks,
        runtime: Arc<Runtime>,
        broker: Arc<Broker>,
        responder: Arc<dyn Responder>,
    ) -> Result<Arc<Self>> {
        let reconciler = Reconciler::new(flags, kernel.clone(), hooks, broker.resolver.clone())?;
        Ok(Arc::new(Self {
            kernel: kernel.clone(),
            flags: flags.clone(),
            networks: Arc::new(PodNetworks::new(runtime, kernel.callers.clone())),
            wire_thread: Arc::new(NetnsThread::start().context("starting the wires' thread")?),
            broker,
            responder,
            netns_thread: Arc::new(NetnsThread::start().context("starting the setns thread")?),
            reconciler: Arc::new(reconciler.into()),
            ways_in: Mutex::default(),
            intercepts: AtomicBool::new(false),
            guarded_uplinks: Mutex::default(),
            boot_guard_fault: Mutex::default(),
        }))
    }

    /// Whether calls are redirected to another port than this agent's.
    pub fn changes_port(&self) -> Result<bool> {
        Ok(self.kernel.maps.port()? != self.flags.listener_port)
    }

    /// Begins to answer calls. Returns the mode that the previous agent left.
    pub async fn open(&self) -> Result<Mode> {
        *self.ways_in.lock() = Some(Arc::new(WaysIn::open(self)?));
        let mode = self.reconciler.lock().await.adopt()?;
        self.intercepts
            .store(mode != Mode::Standby, Ordering::Relaxed);
        Ok(mode)
    }

    /// Accepts what is queued, and closes every listener. The hooks stay, and hold later calls.
    pub async fn close(&self) {
        // A repair may still be running, and must not outlast the lock.
        let _reconciler = self.reconciler.lock().await;
        let at_close = if detach::check(&self.flags.on_node).is_err() {
            AtClose::TakeUp
        } else {
            AtClose::HandOver
        };
        let ways_in = self.ways_in.lock().take();
        if let Some(ways_in) = ways_in {
            ways_in.close(at_close).await;
        }
    }

    /// Opens the listener for hostNetwork pods, unless it is open.
    pub fn listen_on_host(&self) -> Result<()> {
        self.ways_in()
            .map_or(Ok(()), |ways_in| ways_in.listeners.listen_on_host())
    }

    /// Begins to lay the wires that are missing, or takes all up if there are to be none.
    /// A pod that cannot have one is told so, and fails nothing here.
    async fn mend_wires(&self) -> Result<()> {
        let Some(ways_in) = self.ways_in() else {
            return Ok(());
        };
        if self.offers_wire() && self.intercepts.load(Ordering::Relaxed) {
            let programs = self.with_reconciler(Reconciler::wire_programs).await?;
            ways_in.wires.mend(programs).await
        } else {
            ways_in.wires.take_up().await
        }
    }

    /// Puts back whatever is missing, and makes a test call.
    pub async fn repair_and_test(&self) -> Result<()> {
        let broker = self.broker.clone();
        let callers = self.kernel.callers.clone();
        let repair = move |reconciler: &mut Reconciler| {
            let pods = callers.pods();
            let uids: HashSet<_> = pods.iter().map(|(pod, _)| pod.uid.as_str()).collect();
            broker.records.end_unless(|uid| uids.contains(uid));
            let outcome = reconciler.reconcile(&pods);
            kernel::release_free_memory();
            outcome
        };
        self.with_reconciler(repair).await?;
        self.mend_wires().await.context("mending the wires")?;
        self_check::run(
            &self.kernel.maps,
            &self.kernel.callers,
            self.kernel.own_cgroup,
        )
        .await
    }

    /// Guards the uplinks, or in standby takes their guard away.
    pub async fn guard_uplinks(&self) -> Result<()> {
        let guard = |reconciler: &mut Reconciler| {
            Ok((reconciler.guard_uplinks(), reconciler.guarded_uplinks()))
        };
        let (outcome, guarded) = self.with_reconciler(guard).await?;
        *self.guarded_uplinks.lock() = guarded;
        outcome
    }

    /// Leaves a boot guard on the host, or takes it away. A failure is kept for `status`.
    pub async fn mend_boot_guard(&self, is_wanted: bool) {
        let mend = move |reconciler: &mut Reconciler| reconciler.mend_boot_guard(is_wanted);
        let fault = self
            .with_reconciler(mend)
            .await
            .err()
            .map(|error| format!("{error:#}"));
        let before = std::mem::replace(&mut *self.boot_guard_fault.lock(), fault.clone());
        if let Some(why) = fault.filter(|_| before.is_none()) {
            warn!(why, "the boot guard is not as it should be");
        }
    }

    /// Why the last [`Self::mend_boot_guard`] failed.
    pub fn boot_guard_fault(&self) -> Option<String> {
        self.boot_guard_fault.lock().clone()
    }

    /// The host's cgroups that reach the real service now, and would not under this agent.
    pub async fn host_losses(&self) -> Result<Vec<String>> {
        self.with_reconciler(Reconciler::host_losses).await
    }

    /// Changes the node's mode. If this fails, the mode is as it was.
    pub async fn enter(&self, mode: Mode) -> Result<()> {
        // So that a sandbox which the previous tool serves is served here from the first moment.
        if mode != Mode::Standby && self.broker.resolver.pods.health().listed {
            self.intercepts.store(true, Ordering::Relaxed);
            self.settle_wires().await;
        }
        let was_standing_by = self.kernel.maps.mode()? == Mode::Standby;
        let entered = self
            .with_reconciler(move |reconciler| reconciler.enter(mode))
            .await;
        let stands_by = self.kernel.maps.mode()? == Mode::Standby;
        self.intercepts.store(!stands_by, Ordering::Relaxed);
        entered?;
        if was_standing_by {
            let running = self.kernel.callers.pods().into_iter();
            self.broker
                .records
                .mark_partial(running.map(|(pod, _)| pod.uid));
        }
        match mode {
            Mode::Standby => info!("standing by: nothing is intercepted"),
            Mode::Draining => info!("draining: new calls are served here"),
            Mode::Active => {
                info!("active: pods' calls are served here, and the real service is guarded");
                match access::reset_old_connections(&self.kernel, &self.netns_thread).await {
                    Ok(0) => {}
                    Ok(count) => info!(count, "reset connections from before the takeover"),
                    Err(error) => warn!(
                        error = format!("{error:#}"),
                        "connections from before the takeover will time out"
                    ),
                }
            }
        }
        Ok(())
    }

    /// Ends when the exempt hostNetwork pods are others than at this call.
    pub fn exemptions_change(&self) -> impl Future<Output = ()> + use<> {
        let roster = self.broker.resolver.roster.clone();
        let before = exempt_on_host(&roster);
        async move {
            let mut changes = roster.changes();
            while exempt_on_host(&roster) == before {
                tokio::time::sleep(EXEMPTION_GAP).await;
                let _ = changes.changed().await;
            }
        }
    }

    /// `None` while it is closed.
    pub fn ways_in(&self) -> Option<Arc<WaysIn>> {
        self.ways_in.lock().clone()
    }

    /// Whether the settings allow wires.
    pub fn offers_wire(&self) -> bool {
        self.flags.wire != Attachment::Off
    }

    /// Whether the pod with this UID has a wire.
    pub fn has_wire(&self, uid: &str) -> bool {
        self.ways_in().is_some_and(|ways_in| ways_in.wires.has(uid))
    }

    /// Why pods that need a wire have none, by their UIDs.
    pub fn wire_faults(&self) -> HashMap<String, String> {
        self.ways_in()
            .map(|ways_in| ways_in.wires.faults())
            .unwrap_or_default()
    }

    /// The names of the interfaces that have the guard.
    pub fn guarded_uplinks(&self) -> Vec<String> {
        self.guarded_uplinks.lock().clone()
    }

    /// Lays the wires that are missing, and waits a little for them.
    pub async fn settle_wires(&self) {
        // The next check reports a failure, which must not keep the node open.
        let _ = self.mend_wires().await;
        if let Some(ways_in) = self.ways_in() {
            let _ = tokio::time::timeout(WIRES_PATIENCE, ways_in.wires.settled()).await;
        }
    }

    /// On another thread, since routing changes can wait a long time for the kernel's lock.
    async fn with_reconciler<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Reconciler) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut reconciler = self.reconciler.clone().lock_owned().await;
        // `detach` does not wait for an agent that is frozen.
        detach::check(&self.flags.on_node)?;
        tokio::task::spawn_blocking(move || work(&mut reconciler)).await?
    }
}

fn exempt_on_host(roster: &Roster) -> BTreeSet<String> {
    let on_host = roster.select(|pod| pod.host_network);
    on_host
        .iter()
        .filter(|entry| entry.exemption().is_some())
        .map(|entry| entry.pod.cgroup_uid().into())
        .collect()
}
