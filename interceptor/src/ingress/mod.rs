//! The ways in. Each yields a connection and its caller to [`Imds`].
//!
//! Most calls are redirected by a connect hook, to one of the [`Listeners`]. Those of a sandbox or a
//! nested container meet no hook, and come by the pod's own one of the [`Wires`].
//!
//! May use: broker, identity, imds, kernel.

mod accepting;
mod cgroup_watcher;
mod connection;
mod running;
mod socket;
mod wire;

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use anyhow::Result;
use tracing::warn;

use self::{cgroup_watcher::NewCgroup, running::RunningPods};
pub use self::{
    socket::Listeners,
    wire::{AtClose, Wires},
};
use crate::{
    broker::Broker,
    identity::{Callers, PodNetworks},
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
    /// Where one agent lists its wires for the next.
    pub wires_note: PathBuf,
}

/// The listeners and the wires, for one spell of duty.
pub struct Ingress {
    pub listeners: Arc<Listeners>,
    pub wires: Arc<Wires>,
    pods: Arc<RunningPods>,
}

impl Ingress {
    /// Answers calls from now on. The caller must hold the node's lock.
    pub fn open(parts: &Arc<IngressParts>) -> Result<Arc<Self>> {
        let pods = Arc::new(RunningPods::default());
        let ingress = Arc::new(Self {
            listeners: Listeners::start(parts.clone(), pods.clone())?,
            wires: Wires::start(parts.clone(), pods.clone()),
            pods,
        });
        let watch = ingress.clone().expect_containers(parts.clone());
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

    /// Accepts what is queued. Later calls wait for the next agent.
    pub async fn close(&self, at_close: AtClose) {
        // Listeners go on answering while a wire is being laid.
        self.wires.lay_no_more().await;
        self.pods.stop().await;
        if let Err(error) = self.wires.leave(at_close).await {
            let error = format!("{error:#}");
            warn!(error, "could not leave the wires in order");
        }
    }

    async fn expect_containers(self: Arc<Self>, parts: Arc<IngressParts>) {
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
