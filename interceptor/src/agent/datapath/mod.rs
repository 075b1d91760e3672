//! Keeps the kernel as it is wanted: the listeners, the hooks, the guards and the mode.
//!
//! Only the holder of the node's [`Lock`] may change any of it.

mod access;
pub mod detach;
mod lock;
pub mod owner;
mod reconciler;
mod self_check;

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tracing::{info, warn};

pub use self::lock::{Lock, LockFile};
use self::reconciler::Reconciler;
use crate::{
    broker::{Broker, Roster},
    formats::report::Mode,
    identity::Callers,
    ingress::{Listeners, Responder},
    kernel::{
        self, CgroupId, Cgroups, Hooks, Maps, Pins, features, namespaces::NetnsThread, uplinks,
    },
    settings::{AgentFlags, NodeFlags},
};

/// A burst of changes to pods is looked at once.
const EXEMPTION_GAP: Duration = Duration::from_millis(10);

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
    on_node: NodeFlags,
    port: u16,
    broker: Arc<Broker>,
    responder: Arc<dyn Responder>,
    reconciler: Arc<tokio::sync::Mutex<Reconciler>>,
    /// While it is open.
    listeners: Mutex<Option<Arc<Listeners>>>,
    guarded_uplinks: Mutex<Vec<String>>,
}

impl Datapath {
    /// It is closed, and has changed nothing.
    pub fn new(
        flags: &AgentFlags,
        kernel: &Kernel,
        hooks: Hooks,
        broker: Arc<Broker>,
        responder: Arc<dyn Responder>,
    ) -> Result<Arc<Self>> {
        let reconciler = Reconciler::new(flags, kernel.clone(), hooks, broker.resolver.clone())?;
        Ok(Arc::new(Self {
            kernel: kernel.clone(),
            on_node: flags.on_node.clone(),
            port: flags.listener_port,
            broker,
            responder,
            netns_thread: Arc::new(NetnsThread::start().context("starting the setns thread")?),
            reconciler: Arc::new(reconciler.into()),
            listeners: Mutex::default(),
            guarded_uplinks: Mutex::default(),
        }))
    }

    /// Whether calls are redirected to another port than this agent's.
    pub fn changes_port(&self) -> Result<bool> {
        Ok(self.kernel.maps.port()? != self.port)
    }

    /// Begins to answer calls. Returns the mode that the previous agent left.
    pub async fn open(&self) -> Result<Mode> {
        let Kernel { maps, callers, .. } = self.kernel.clone();
        let listeners = Listeners::start(
            self.port,
            maps,
            callers,
            self.netns_thread.clone(),
            self.responder.clone(),
        )?;
        *self.listeners.lock() = Some(listeners);
        self.reconciler.lock().await.adopt()
    }

    /// Accepts what is queued, and closes every listener. The hooks stay, and hold later calls.
    pub async fn close(&self, remove_filters: bool) {
        // A repair may still be running, and must not outlast the lock.
        let _reconciler = self.reconciler.lock().await;
        if remove_filters && let Err(error) = uplinks::remove_filters() {
            warn!(error = format!("{error:#}"), "a tc filter stays behind");
        }
        let listeners = self.listeners.lock().take();
        if let Some(listeners) = listeners {
            listeners.stop().await;
        }
    }

    /// Opens the listener for hostNetwork pods, unless it is open.
    pub fn listen_on_host(&self) -> Result<()> {
        self.listeners
            .lock()
            .as_ref()
            .map_or(Ok(()), Listeners::listen_on_host)
    }

    /// Puts back whatever is missing, and makes a test call.
    pub async fn repair_and_test(&self) -> Result<()> {
        let broker = self.broker.clone();
        let callers = self.kernel.callers.clone();
        let repair = move |reconciler: &mut Reconciler| {
            let pods = callers.pods();
            let uids: HashSet<_> = pods.iter().map(|(pod, _)| pod.uid.as_str()).collect();
            broker.forget_unless(|uid| uids.contains(uid));
            let outcome = reconciler.reconcile(&pods);
            kernel::release_free_memory();
            outcome
        };
        self.with_reconciler(repair).await?;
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

    /// Changes the node's mode. If this fails, the mode is as it was.
    pub async fn enter(&self, mode: Mode) -> Result<()> {
        self.with_reconciler(move |reconciler| reconciler.enter(mode))
            .await?;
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

    /// How many listeners are open.
    pub fn listener_count(&self) -> usize {
        self.listeners
            .lock()
            .as_ref()
            .map_or(0, |listeners| listeners.count())
    }

    /// The names of the interfaces that have the guard.
    pub fn guarded_uplinks(&self) -> Vec<String> {
        self.guarded_uplinks.lock().clone()
    }

    /// On another thread, since routing changes can wait a long time for the kernel's lock.
    async fn with_reconciler<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Reconciler) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut reconciler = self.reconciler.clone().lock_owned().await;
        // `detach` does not wait for an agent that is frozen.
        detach::check(&self.on_node)?;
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
