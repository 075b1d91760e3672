//! Keeps the kernel as it is wanted: the listeners, the hooks, the guards and the mode.
//!
//! Only the holder of the node's [`Lock`] may change any of it.

mod access;
pub mod boot_guard;
pub mod detach;
mod forwarding;
mod lock;
pub mod owner;
mod reconciler;
mod self_check;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tracing::{info, warn};

pub use self::lock::{Lock, LockFile};
use self::reconciler::Reconciler;
use crate::{
    broker::Broker,
    formats::report::Mode,
    identity::{Callers, PodCgroup, PodNetworks, runtime::Runtime},
    imds::Imds,
    ingress::{AtClose, Deposit, Ingress, IngressParts},
    kernel::{self, CgroupId, Cgroups, Hooks, Maps, Pins, features, namespaces::NetnsThread},
    settings::{AgentFlags, Attachment},
    support::warning::Warning,
};

/// The longest that a node stays open for the sake of its sandboxes.
const WIRES_PATIENCE: Duration = Duration::from_secs(2);

/// The pods that had a cgroup at one moment.
type Census = Arc<[(PodCgroup, CgroupId)]>;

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

/// The way from a pod's `connect` to its answer, and the guards beside it.
pub struct Datapath {
    pub kernel: Kernel,
    pub parts: Arc<IngressParts>,
    /// Why the boot guard is not as it should be.
    pub boot_guard_fault: Warning,
    flags: Arc<AgentFlags>,
    reconciler: Arc<tokio::sync::Mutex<Reconciler>>,
    /// The listeners and the wires, while the datapath is open.
    ingress: Mutex<Option<Arc<Ingress>>>,
    /// From just before the node is taken until it stands by again.
    serves_pods: AtomicBool,
    guarded_uplinks: Mutex<Vec<String>>,
}

impl Datapath {
    /// It is closed, and has changed nothing.
    pub fn new(
        flags: &Arc<AgentFlags>,
        kernel: &Kernel,
        hooks: Hooks,
        runtime: Arc<Runtime>,
        broker: Arc<Broker>,
        imds: Arc<Imds>,
        to_supervisor: mpsc::UnboundedSender<Deposit>,
    ) -> Result<Arc<Self>> {
        let reconciler = Reconciler::new(flags, kernel.clone(), hooks, broker.resolver.clone())?;
        let parts = IngressParts {
            imds,
            broker,
            callers: kernel.callers.clone(),
            maps: kernel.maps.clone(),
            pins: Pins::at(&flags.on_node.bpf_mount)?,
            networks: PodNetworks::new(runtime, kernel.callers.clone()),
            port: flags.listener_port,
            listener_thread: Arc::new(NetnsThread::start().context("starting the setns thread")?),
            wire_thread: NetnsThread::start().context("starting the wires' thread")?,
            run_dir: flags.on_node.run_dir.clone(),
            to_supervisor,
        };
        Ok(Arc::new(Self {
            kernel: kernel.clone(),
            parts: parts.into(),
            boot_guard_fault: Warning::about("the boot guard is not as it should be"),
            flags: flags.clone(),
            reconciler: Arc::new(reconciler.into()),
            ingress: Mutex::default(),
            serves_pods: AtomicBool::new(false),
            guarded_uplinks: Mutex::default(),
        }))
    }

    /// Whether calls are redirected to another port than this agent's.
    pub fn changes_port(&self) -> Result<bool> {
        Ok(self.kernel.maps.port()? != self.flags.listener_port)
    }

    /// Begins to answer calls. Returns the mode that the previous agent left.
    pub async fn open(&self) -> Result<Mode> {
        *self.ingress.lock() = Some(Ingress::open(&self.parts)?);
        let mode = self.reconciler.lock().await.adopt()?;
        self.serves_pods
            .store(mode != Mode::Standby, Ordering::Relaxed);
        Ok(mode)
    }

    /// Stops answering. The hooks stay, and later calls wait for the next agent.
    pub async fn close(&self) {
        // A repair may still be running, and must not outlast the lock.
        let _reconciler = self.reconciler.lock().await;
        let at_close = if detach::check(&self.flags.on_node).is_err() {
            AtClose::TakeUp
        } else {
            AtClose::HandOver
        };
        let ingress = self.ingress.lock().take();
        if let Some(ingress) = ingress {
            ingress.close(at_close).await;
        }
    }

    /// Opens the listener for hostNetwork pods, unless it is open.
    pub fn listen_on_host(&self) -> Result<()> {
        self.ingress()
            .map_or(Ok(()), |ingress| ingress.listeners.listen_on_host())
    }

    /// Begins to lay the wires that are missing, or takes all up if there are to be none.
    /// A pod that cannot have one is told so, and fails nothing here.
    async fn mend_wires(&self, running: &Census) -> Result<()> {
        let Some(ingress) = self.ingress() else {
            return Ok(());
        };
        if self.offers_wire() && self.serves_pods.load(Ordering::Relaxed) {
            let programs = self.with_reconciler(Reconciler::wire_programs).await?;
            ingress.wires.mend(running, programs).await
        } else {
            ingress.wires.take_up().await
        }
    }

    /// Finds the pods that have a cgroup, and ends all that is held for any other.
    fn take_census(&self) -> Census {
        let running = self.kernel.callers.pods();
        let uids: HashSet<_> = running.iter().map(|(pod, _)| pod.uid.as_str()).collect();
        self.parts
            .broker
            .records
            .end_unless(|uid| uids.contains(uid));
        if let Some(ingress) = self.ingress() {
            ingress.keep_only(&uids);
        }
        running.into()
    }

    /// Puts back whatever is missing, and makes a test call.
    pub async fn repair_and_test(&self) -> Result<()> {
        let census = self.take_census();
        let running = census.clone();
        let repair = move |reconciler: &mut Reconciler| {
            let outcome = reconciler.reconcile(&running);
            kernel::release_free_memory();
            outcome
        };
        self.with_reconciler(repair).await?;
        self.mend_wires(&census)
            .await
            .context("mending the wires")?;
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
        let fault = self.with_reconciler(mend).await.err();
        self.boot_guard_fault
            .set(fault.map(|error| format!("{error:#}")));
    }

    /// The host's cgroups that reach the real service now, and would not under this agent.
    pub async fn host_losses(&self) -> Result<Vec<String>> {
        self.with_reconciler(Reconciler::host_losses).await
    }

    /// Changes the node's mode. If this fails, the mode is as it was.
    pub async fn enter(&self, mode: Mode) -> Result<()> {
        if mode != Mode::Standby {
            // The first list of pods may arrive while the mode changes, and must then get its wires.
            self.serves_pods.store(true, Ordering::Relaxed);
            // So that a sandbox which the previous tool serves is served here from the first moment.
            if self.parts.broker.resolver.pods.health().listed {
                self.get_ready_for_pods().await;
            }
        }
        let was_standing_by = self.kernel.maps.mode()? == Mode::Standby;
        let entered = self
            .with_reconciler(move |reconciler| reconciler.enter(mode))
            .await;
        let stands_by = self.kernel.maps.mode()? == Mode::Standby;
        self.serves_pods.store(!stands_by, Ordering::Relaxed);
        entered?;
        if was_standing_by {
            let running = self.kernel.callers.pods().into_iter();
            self.parts
                .broker
                .records
                .mark_partial(running.map(|(pod, _)| pod.uid));
        }
        match mode {
            Mode::Standby => info!("standing by: nothing is intercepted"),
            Mode::Draining => info!("draining: new calls are served here"),
            Mode::Active => {
                info!("active: pods' calls are served here, and the real service is guarded");
                match access::reset_old_connections(&self.kernel, &self.parts.listener_thread).await
                {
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

    /// `None` while it is closed.
    pub fn ingress(&self) -> Option<Arc<Ingress>> {
        self.ingress.lock().clone()
    }

    /// Whether the settings allow wires.
    pub fn offers_wire(&self) -> bool {
        self.flags.wire != Attachment::Off
    }

    /// Whether the pod with this UID has a wire.
    pub fn has_wire(&self, uid: &str) -> bool {
        self.ingress().is_some_and(|ingress| ingress.wires.has(uid))
    }

    /// Why pods that need a wire have none, by their UIDs.
    pub fn wire_faults(&self) -> HashMap<String, String> {
        self.ingress()
            .map(|ingress| ingress.wires.faults())
            .unwrap_or_default()
    }

    /// The names of the interfaces that have the guard.
    pub fn guarded_uplinks(&self) -> Vec<String> {
        self.guarded_uplinks.lock().clone()
    }

    /// Opens the listeners and lays the wires that running pods lack, and waits a little for the wires.
    pub async fn get_ready_for_pods(&self) {
        let running = self.take_census();
        // The next check reports a failure, which must not keep the node open.
        let _ = self.mend_wires(&running).await;
        if let Some(ingress) = self.ingress() {
            if self.serves_pods.load(Ordering::Relaxed) {
                ingress.expect_running(running.iter().map(|(pod, _)| pod.clone()));
            }
            let _ = tokio::time::timeout(WIRES_PATIENCE, ingress.wires.settled()).await;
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
