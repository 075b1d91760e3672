//! One listener inside each network namespace that calls, so that a call never leaves its pod.
//!
//! Closing one is always safe: the kernel holds the next call and wakes the agent.

mod listener;
mod pod;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tracing::warn;

use self::listener::{Bound, Listener, Place, Sockets};
pub use self::pod::PodListeners;
use super::{
    IngressParts,
    hand_over::{Spare, SpareKind},
    running::{RunningPod, RunningPods},
};
use crate::{
    identity::PodCgroup,
    kernel::{Diag, Wakes, namespaces::on_host_network},
};

/// Finding a namespace costs time for each thread, so a pod that has thousands waits longer for its next turn.
const REST_PER_THREAD: Duration = Duration::from_micros(100);
/// After a change of port: longer than a call that was redirected to the former one is held.
const FORMER_PORT_GRACE: Duration = Duration::from_secs(10);

/// All of a node's listeners, for one spell of duty.
pub struct Listeners {
    parts: Arc<IngressParts>,
    pods: Arc<RunningPods>,
    /// The previous agent's, if it was another, and for as long as calls may be waiting there.
    former_port: Mutex<Option<u16>>,
    host_netns: u64,
    open: Mutex<HashMap<Place, Arc<Listener>>>,
}

impl Listeners {
    /// Goes on with the `spares` of the previous agent.
    pub(super) fn start(
        parts: Arc<IngressParts>,
        pods: Arc<RunningPods>,
        spares: Vec<Spare>,
    ) -> Result<Arc<Self>> {
        let wakes = parts.maps.wakes()?;
        let former_port = Some(parts.maps.port()?).filter(|port| ![0, parts.port].contains(port));
        let listeners = Arc::new(Self {
            parts,
            pods: pods.clone(),
            former_port: former_port.into(),
            host_netns: Diag::open()?.netns()?,
            open: Mutex::default(),
        });
        for spare in spares {
            if let SpareKind::Loopback { uid, is_forced } = spare.kind.clone()
                && let Ok((place, bound)) = Bound::adopt(spare, is_forced, &listeners.parts.maps)
            {
                listeners.serve(place, bound, uid.map(|uid| pods.of(&uid)).as_deref());
            }
        }
        pods.spawn_for_node(listeners.clone().answer_wakes(wakes));
        pods.spawn_for_node(listeners.clone().give_up_former_port());
        Ok(listeners)
    }

    /// The host's listener is never closed, so that no hostNetwork pod can take its port.
    pub fn listen_on_host(self: &Arc<Self>) -> Result<()> {
        let host = Sockets::open(None, false, self.parts.port)
            .context("opening a socket")?
            .context("no namespace")?;
        self.listen(host, None)
            .context("free that port on the node, or set --listener-port")
    }

    /// Copies that go on listening when the duty is over.
    pub(super) fn give_away(&self) -> Vec<Spare> {
        self.open
            .lock()
            .values()
            .filter_map(|listener| listener.give_away())
            .collect()
    }

    /// How many are open.
    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    /// Opens a pod's listener through its sandbox, which spares its first call the hold.
    pub(super) fn expect(self: &Arc<Self>, container: PodCgroup) {
        let pod = self.pods.of(&container.uid);
        if pod.listeners.any_is_open()
            || !self.parts.broker.expects(&container)
            || !pod.listeners.may_open()
        {
            return;
        }
        let listeners = self.clone();
        self.pods.spawn_for(&pod.clone(), async move {
            let mut threads = listeners.parts.callers.threads_of(&container);
            // The runtime's own processes begin on the host's network.
            threads.retain(|&thread| !on_host_network(thread));
            // If this fails, the call's own wake tries again and reports why.
            let _ = listeners
                .open(&pod, threads, None, false, listeners.parts.port)
                .await;
        });
    }

    async fn answer_wakes(self: Arc<Self>, mut wakes: Wakes) {
        let callers = &self.parts.callers;
        while let Ok(wake) = wakes.next().await {
            let places = self.missing_places(wake.netns, wake.ipv6 != 0);
            // A cgroup that vanishes in mid-call is normal.
            if !places.is_empty()
                && let Ok(path) = callers.cgroups.path(wake.cgroup)
                && let Some(cgroup) = callers.pod_at(&path)
                && let pod = self.pods.of(&cgroup.uid)
                && !pod.listeners.is_waking.swap(true, Relaxed)
            {
                let answer = self.clone().answer_wake(pod.clone(), cgroup, path, places);
                self.pods.spawn_for(&pod, answer);
            }
            tokio::task::consume_budget().await;
        }
    }

    /// A wake names no port, so each that calls may be waiting at gets a listener.
    fn missing_places(&self, netns: u64, ipv6: bool) -> Vec<Place> {
        let open = self.open.lock();
        let ports = self.former_port.lock().into_iter().chain([self.parts.port]);
        let places = ports.map(|port| Place { netns, ipv6, port });
        places.filter(|place| !open.contains_key(place)).collect()
    }

    async fn give_up_former_port(self: Arc<Self>) {
        tokio::time::sleep(FORMER_PORT_GRACE).await;
        self.former_port.lock().take();
        let open = self.open.lock();
        let former = open
            .iter()
            .filter(|(place, _)| place.port != self.parts.port);
        former.for_each(|(_, listener)| listener.close());
    }

    /// `path` is that of the very cgroup that called.
    async fn answer_wake(
        self: Arc<Self>,
        pod: Arc<RunningPod>,
        cgroup: PodCgroup,
        path: PathBuf,
        places: Vec<Place>,
    ) {
        if pod.listeners.may_open() {
            let threads = self.parts.callers.cgroups.threads(&path);
            for Place { netns, ipv6, port } in places {
                let opened = self.open(&pod, threads.clone(), Some(netns), ipv6, port);
                // The former port may have been left because something else has it.
                if let Err(error) = opened.await
                    && port == self.parts.port
                {
                    self.parts
                        .broker
                        .cannot_listen(&cgroup, format!("{error:#}"));
                }
            }
            tokio::time::sleep(REST_PER_THREAD * threads.len() as u32).await;
        }
        pod.listeners.is_waking.store(false, Relaxed);
    }

    async fn open(
        self: &Arc<Self>,
        pod: &RunningPod,
        threads: Vec<u32>,
        netns: Option<u64>,
        ipv6: bool,
        port: u16,
    ) -> Result<()> {
        let open = move || Sockets::open(netns, ipv6, port);
        let found = self.parts.listener_thread.find(threads, open).await;
        let Some(sockets) = found.context("entering the pod's network namespace")? else {
            return Ok(());
        };
        let is_hosts = sockets.place.netns == self.host_netns;
        self.listen(sockets, (!is_hosts).then_some(pod))
    }

    /// Does nothing if that place has a listener.
    fn listen(self: &Arc<Self>, sockets: Sockets, owner: Option<&RunningPod>) -> Result<()> {
        let place = sockets.place;
        if !self.open.lock().contains_key(&place) {
            self.serve(place, sockets.bind(&self.parts.maps)?, owner);
        }
        Ok(())
    }

    fn serve(self: &Arc<Self>, place: Place, bound: Bound, owner: Option<&RunningPod>) {
        let end = owner.map_or(&self.pods.duty_over, |pod| &pod.ended);
        let uid = owner.map(|pod| pod.uid.clone());
        let listener = Arc::new(Listener::new(uid, bound, end.child_token()));
        self.parts.deposit(listener.spare());
        self.open.lock().insert(place, listener.clone());
        if let Some(pod) = owner {
            pod.listeners.add(listener.clone());
        }
        let listeners = self.clone();
        self.pods.tasks.spawn(async move {
            if let Err(error) = listener.run(&listeners.parts).await {
                warn!(%error, "a listener failed; the next call opens another");
                listener.close();
            }
            listeners.open.lock().remove(&place);
        });
    }
}
