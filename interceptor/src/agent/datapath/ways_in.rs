//! The listeners and the wires, for one spell of duty.

use std::sync::Arc;

use anyhow::Result;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::Datapath;
use crate::{
    identity::PodCgroup,
    ingress::{AtClose, Listeners, Wires, cgroup_watcher},
    kernel::Pins,
};

/// The file in the run folder that lists the wires for the next agent.
const WIRES_NOTE: &str = "wires.json";

/// Both answer calls from the moment that they are opened.
pub struct WaysIn {
    pub listeners: Arc<Listeners>,
    pub wires: Arc<Wires>,
    watcher: AbortOnDropHandle<()>,
}

impl WaysIn {
    /// The caller must hold the node's lock.
    pub(super) fn open(datapath: &Datapath) -> Result<Self> {
        let callers = datapath.kernel.callers.clone();
        let listeners = Listeners::start(
            datapath.flags.listener_port,
            datapath.kernel.maps.clone(),
            callers.clone(),
            datapath.netns_thread.clone(),
            datapath.responder.clone(),
        )?;
        let wires = Wires::start(
            datapath.networks.clone(),
            datapath.wire_thread.clone(),
            datapath.responder.clone(),
            Pins::at(&datapath.flags.on_node.bpf_mount)?,
            datapath.flags.on_node.run_dir.join(WIRES_NOTE),
        );
        let expect = {
            let listeners = listeners.clone();
            let wires = wires.clone();
            let broker = datapath.broker.clone();
            move |container: PodCgroup| {
                listeners.expect(container.clone());
                wires.expect(container.clone());
                broker.expect(container);
            }
        };
        let watcher = tokio::spawn(async move { cgroup_watcher::run(&callers, &expect).await });
        Ok(Self {
            listeners,
            wires,
            watcher: AbortOnDropHandle::new(watcher),
        })
    }

    /// Later calls wait for the next agent.
    pub(super) async fn close(&self, at_close: AtClose) {
        self.watcher.abort();
        // The wires go first, since their calls queue where the others are dropped and sent again.
        if let Err(error) = self.wires.stop(at_close).await {
            warn!(
                error = format!("{error:#}"),
                "could not leave the wires in order"
            );
        }
        self.listeners.stop().await;
    }
}
