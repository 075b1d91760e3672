//! One listener inside each network namespace that calls, so that a call never leaves its pod.
//!
//! A listener keeps its namespace alive, so it is closed when its pod goes or it falls idle.
//! Closing is always safe: the kernel holds the next call and wakes the agent.

mod listener;

use std::{
    collections::{HashMap, HashSet},
    num::NonZeroU32,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use governor::Quota;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::warn;

use self::listener::{Listener, Place, Sockets};
use super::Responder;
use crate::{
    identity::{Callers, PodCgroup},
    kernel::{Diag, Maps, Wakes, namespaces::NetnsThread},
    support::limiter::{self, KeyedLimiter},
};

/// A pod with more network namespaces than this has the one that called longest ago closed.
const PER_POD: usize = 16;
/// How often one pod may have the agent enter a namespace.
const OPENINGS: Quota = Quota::per_second(NonZeroU32::new(100).unwrap());
/// Finding a namespace costs time for each thread, so a pod that has thousands waits longer for its next turn.
const REST_PER_THREAD: Duration = Duration::from_micros(100);
/// A pod that calls less often than this can afford the hold's few milliseconds.
const IDLE: Duration = Duration::from_secs(300);
/// The longest that a dead pod's namespace is kept alive.
const SWEEP: Duration = Duration::from_secs(2);

/// After a change of port: longer than a call that was redirected to the former one is held.
const FORMER_PORT_GRACE: Duration = Duration::from_secs(10);

/// All of a node's listeners, for one spell of duty.
pub struct Listeners {
    port: u16,
    /// The previous agent's, if it was another, and for as long as calls may be waiting there.
    former_port: Mutex<Option<u16>>,
    host_netns: u64,
    maps: Arc<Maps>,
    callers: Arc<Callers>,
    netns_thread: Arc<NetnsThread>,
    responder: Arc<dyn Responder>,
    open: Mutex<HashMap<Place, Arc<Listener>>>,
    /// Pods that have a wake being handled. The kernel repeats a wake with each retry.
    opening: Mutex<HashSet<String>>,
    openings: KeyedLimiter<String>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Listeners {
    /// The caller must hold the node's lock.
    pub fn start(
        port: u16,
        maps: Arc<Maps>,
        callers: Arc<Callers>,
        netns_thread: Arc<NetnsThread>,
        responder: Arc<dyn Responder>,
    ) -> Result<Arc<Self>> {
        let wakes = maps.wakes()?;
        let listeners = Arc::new(Self {
            port,
            former_port: Some(maps.port()?)
                .filter(|&former| former != 0 && former != port)
                .into(),
            host_netns: Diag::open()?.netns()?,
            maps,
            callers,
            netns_thread,
            responder,
            open: Mutex::default(),
            opening: Mutex::default(),
            openings: limiter::keyed(OPENINGS),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        listeners.spawn(listeners.clone().answer_wakes(wakes));
        listeners.spawn(listeners.clone().sweep());
        listeners.spawn(listeners.clone().give_up_former_port());
        Ok(listeners)
    }

    /// The host's listener is never closed, so that no hostNetwork pod can take its port.
    pub fn listen_on_host(self: &Arc<Self>) -> Result<()> {
        let host = Sockets::open(None, false, self.port)
            .context("opening a socket")?
            .context("no namespace")?;
        if !self.open.lock().contains_key(&host.place) {
            self.listen(host, None)
                .context("free that port on the node, or set --listener-port")?;
        }
        Ok(())
    }

    /// Accepts what is queued and closes every listener. Later calls wait for the next agent.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Gets ready for a container that is about to start.
    pub fn expect(self: &Arc<Self>, container: PodCgroup) {
        self.spawn(self.clone().open_ahead(container));
    }

    /// How many are open.
    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks
            .spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    async fn answer_wakes(self: Arc<Self>, mut wakes: Wakes) {
        while let Ok(wake) = wakes.next().await {
            let places = self.missing_places(wake.netns, wake.ipv6 != 0);
            // A cgroup that vanishes in mid-call is normal.
            if !places.is_empty()
                && let Ok(cgroup) = self.callers.cgroups.path(wake.cgroup)
                && let Some(pod) = self.callers.pod_at(&cgroup)
                && self.opening.lock().insert(pod.uid.clone())
            {
                self.spawn(self.clone().answer_wake(pod, cgroup, places));
            }
            tokio::task::consume_budget().await;
        }
    }

    /// A wake names no port, so each that calls may be waiting at gets a listener.
    fn missing_places(&self, netns: u64, ipv6: bool) -> Vec<Place> {
        let open = self.open.lock();
        let ports = self.former_port.lock().into_iter().chain([self.port]);
        let places = ports.map(|port| Place { netns, ipv6, port });
        places.filter(|place| !open.contains_key(place)).collect()
    }

    async fn give_up_former_port(self: Arc<Self>) {
        tokio::time::sleep(FORMER_PORT_GRACE).await;
        self.former_port.lock().take();
        let open = self.open.lock();
        let former = open.iter().filter(|(place, _)| place.port != self.port);
        former.for_each(|(_, listener)| listener.close());
    }

    async fn answer_wake(self: Arc<Self>, pod: PodCgroup, cgroup: PathBuf, places: Vec<Place>) {
        if self.may_open(&pod) {
            let threads = self.callers.cgroups.threads(&cgroup);
            let rest = REST_PER_THREAD * threads.len() as u32;
            for Place { netns, ipv6, port } in places {
                let opened = self
                    .open(threads.clone(), Some(netns), ipv6, port, pod.clone())
                    .await;
                // The former port may have been left because something else has it.
                if let Err(error) = opened
                    && port == self.port
                {
                    self.responder.cannot_listen(&pod, format!("{error:#}"));
                }
            }
            tokio::time::sleep(rest).await;
        }
        self.opening.lock().remove(&pod.uid);
    }

    /// Opens a pod's listener through its sandbox, which spares its first call the hold.
    async fn open_ahead(self: Arc<Self>, pod: PodCgroup) {
        let listening = self
            .open
            .lock()
            .values()
            .any(|listener| listener.belongs_to(&pod));
        if !listening && self.responder.expects(&pod) && self.may_open(&pod) {
            let mut threads = self.callers.threads_of(&pod);
            // The runtime's own processes begin on the host's network.
            threads.retain(|&thread| !crate::kernel::namespaces::on_host_network(thread));
            // If this fails, the call's own wake tries again and reports why.
            let _ = self.open(threads, None, false, self.port, pod).await;
        }
    }

    fn may_open(&self, pod: &PodCgroup) -> bool {
        self.openings.check_key(&pod.uid).is_ok()
    }

    async fn open(
        self: &Arc<Self>,
        threads: Vec<u32>,
        netns: Option<u64>,
        ipv6: bool,
        port: u16,
        owner: PodCgroup,
    ) -> Result<()> {
        let found = self
            .netns_thread
            .find(threads, move || Sockets::open(netns, ipv6, port))
            .await;
        match found.context("entering the pod's network namespace")? {
            Some(sockets) if !self.open.lock().contains_key(&sockets.place) => {
                let is_shared = sockets.place.netns == self.host_netns;
                self.listen(sockets, (!is_shared).then_some(owner))
            }
            _ => Ok(()),
        }
    }

    fn listen(self: &Arc<Self>, sockets: Sockets, owner: Option<PodCgroup>) -> Result<()> {
        let place = sockets.place;
        let mut open = self.open.lock();
        if let Some(pod) = &owner {
            let theirs: Vec<_> = open
                .values()
                .filter(|listener| listener.belongs_to(pod) && !listener.is_closing())
                .collect();
            if theirs.len() >= PER_POD {
                theirs
                    .into_iter()
                    .max_by_key(|listener| listener.idle())
                    .inspect(|listener| listener.close());
            }
        }
        let listener = Arc::new(Listener::new(owner, self.stop.child_token()));
        let bound = sockets.bind(&self.maps)?;
        open.insert(place, listener.clone());
        let listeners = self.clone();
        self.tasks.spawn(async move {
            if let Err(error) = listener.run(bound, &listeners).await {
                warn!(%error, "a listener failed; the next call opens another");
            }
            listeners.open.lock().remove(&place);
        });
        Ok(())
    }

    fn close_where(&self, unwanted: impl Fn(&PodCgroup, &Listener) -> bool) {
        self.open
            .lock()
            .values()
            .filter(|listener| {
                listener
                    .owner
                    .as_ref()
                    .is_some_and(|pod| unwanted(pod, listener))
            })
            .for_each(|listener| listener.close());
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP).await;
            let pods: HashSet<_> = self
                .callers
                .pods()
                .into_iter()
                .map(|(pod, _)| pod.uid)
                .collect();
            self.close_where(|pod, listener| listener.idle() > IDLE || !pods.contains(&pod.uid));
            self.openings.retain_recent();
            self.openings.shrink_to_fit();
        }
    }
}
