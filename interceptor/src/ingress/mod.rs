//! The ways in. Each yields a connection and its caller to [`Imds`].
//!
//! Most calls are redirected by a connect hook, to one of the [`Listeners`]. Those of a sandbox or a
//! nested container meet no hook, and come by the pod's own one of the [`Wires`].
//!
//! May use: broker, identity, imds, kernel.

mod accepting;
mod cgroup_watcher;
mod connection;
pub mod hand_over;
mod running;
mod socket;
mod wire;

use std::{
    collections::HashSet,
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::Result;
use tokio::sync::mpsc;
use tracing::warn;

use self::{
    cgroup_watcher::NewCgroup,
    hand_over::{Spare, SpareKind},
    running::RunningPods,
};
pub use self::{socket::Listeners, wire::Wires};
use crate::{
    broker::Broker,
    identity::{Callers, PodCgroup, PodNetworks},
    imds::Imds,
    kernel::{Maps, Pins, namespaces::NetnsThread},
};

/// What the ways in are made from. It outlasts a spell of duty.
pub struct IngressParts {
    pub imds: Arc<Imds>,
    pub broker: Arc<Broker>,
    pub callers: Arc<Callers>,
    pub maps: Arc<Maps>,
    pub pins: Pins,
    pub networks: PodNetworks,
    pub port: u16,
    pub listener_thread: Arc<NetnsThread>,
    /// Another, since laying a wire takes many times as long as opening a socket.
    pub wire_thread: NetnsThread,
    /// Where one agent leaves its listeners for the next.
    pub run_dir: PathBuf,
    /// It is closed if there is no supervisor.
    pub to_supervisor: mpsc::UnboundedSender<Deposit>,
}

/// What the supervisor is given, so that listeners outlive a crash.
pub enum Deposit {
    Keep(Spare),
    /// The duty is over, and the agent has seen to its listeners itself.
    ForgetAll,
}

impl IngressParts {
    /// A listener that cannot be copied is only opened again after a crash.
    fn deposit(&self, spare: io::Result<Spare>) {
        if let Ok(spare) = spare {
            let _ = self.to_supervisor.send(Deposit::Keep(spare));
        }
    }
}

/// What becomes of the wires when the agent leaves the node.
#[derive(Clone, Copy, PartialEq)]
pub enum AtClose {
    HandOver,
    /// The node is being cleared.
    TakeUp,
}

/// The listeners and the wires, for one spell of duty.
pub struct Ingress {
    pub listeners: Arc<Listeners>,
    pub wires: Arc<Wires>,
    pods: Arc<RunningPods>,
    parts: Arc<IngressParts>,
    /// An agent waits for the lock, and will copy the listeners too.
    has_successor: AtomicBool,
}

impl Ingress {
    /// Answers calls from now on. The caller must hold the node's lock.
    pub fn open(parts: &Arc<IngressParts>) -> Result<Arc<Self>> {
        let pods = Arc::new(RunningPods::default());
        let is_of_wire = |spare: &Spare| matches!(spare.kind, SpareKind::Wire { .. });
        // An agent that cannot tell pods apart leaves their calls queued, for the one that it gives the node back to.
        let spares = match parts.callers.existing_kubepods() {
            Some(_) => hand_over::take(&parts.run_dir),
            None => Vec::new(),
        };
        let (wires, listeners) = spares.into_iter().partition(is_of_wire);
        let ingress = Arc::new(Self {
            listeners: Listeners::start(parts.clone(), pods.clone(), listeners)?,
            wires: Wires::start(parts.clone(), pods.clone(), wires),
            pods,
            parts: parts.clone(),
            has_successor: AtomicBool::new(false),
        });
        let watch = ingress.clone().expect_containers();
        ingress.pods.spawn_for_node(watch);
        Ok(ingress)
    }

    /// Lets go of every pod but those with these UIDs, and of the listeners that have fallen idle.
    pub fn keep_only(&self, uids: &HashSet<&str>) {
        for pod in self.pods.end_unless(uids) {
            self.wires.take_up_later(pod);
        }
        for pod in self.pods.all() {
            pod.listeners.close_idle();
        }
    }

    /// Opens the listeners that pods which were running before this agent are likely to call.
    pub fn expect_running(&self, running: impl Iterator<Item = PodCgroup>) {
        running.for_each(|pod| self.listeners.expect(pod));
    }

    /// Has [`Self::close`] leave the listeners open.
    pub fn expect_successor(&self) {
        self.has_successor.store(true, Relaxed);
    }

    /// Later calls wait for the next agent: in the listeners' queues if it is there to take them, or else in the hold.
    pub async fn close(&self, at_close: AtClose) {
        // Listeners go on answering while a wire is being laid.
        self.wires.lay_no_more().await;
        let mut spares = Vec::new();
        if at_close == AtClose::HandOver && self.has_successor.load(Relaxed) {
            spares = self.listeners.give_away();
        }
        self.pods.stop().await;
        // An errand whose task was cancelled must not outlast the lock.
        self.wires.lay_no_more().await;
        if at_close == AtClose::HandOver {
            spares.extend(self.wires.give_away());
        } else if let Err(error) = self.wires.take_up().await {
            let error = format!("{error:#}");
            warn!(error, "could not take up the wires");
        }
        hand_over::leave(&self.parts.run_dir, spares);
        let _ = self.parts.to_supervisor.send(Deposit::ForgetAll);
    }

    async fn expect_containers(self: Arc<Self>) {
        let parts = &self.parts;
        let expect = |cgroup| match cgroup {
            // A sandbox may never make a cgroup of its own, as gVisor does not with hybrid cgroups.
            NewCgroup::Pod(pod) => self.wires.expect(pod),
            NewCgroup::Container(container) => {
                self.listeners.expect(container.clone());
                self.wires.expect(container.clone());
                parts.broker.expect(container);
            }
        };
        cgroup_watcher::run(&parts.callers, &expect).await;
    }
}
