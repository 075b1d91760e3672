//! Keeps a wire in each pod that needs one.
//!
//! A wire keeps its pod's namespace alive, so it goes as soon as the pod's cgroup or interface has.

mod hand_over;
mod listener;

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, warn};

use self::listener::Wire;
use super::Responder;
use crate::{
    identity::{PodCgroup, PodNetworks},
    kernel::{
        Pins,
        namespaces::NetnsThread,
        wire::{self, WirePrograms, WiredPod},
    },
};

/// A container starts some tens of milliseconds after its sandbox, which nothing announces.
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// How long a sandbox may take, once it has a cgroup. A virtual machine must boot.
const SANDBOX_START: Duration = Duration::from_secs(10);
/// How long a wire outlives this agent's duty: for its last calls, and for a successor to take it.
const GRACE: Duration = Duration::from_secs(5);

/// Whether a pod is to have a wire.
pub enum WireNeed {
    /// The pod is not known, so it stays as it is.
    Unknown,
    None,
    Wanted {
        has_runtime_class: bool,
    },
}

/// What becomes of the wires when the agent leaves the node.
#[derive(Clone, Copy, PartialEq)]
pub enum AtClose {
    HandOver,
    /// The next agent knows no wire, or there is to be none.
    TakeUp,
}

/// All of a node's wires, for one spell of duty.
pub struct Wires {
    networks: Arc<PodNetworks>,
    /// Its own, since laying a wire takes many times as long as opening a socket.
    thread: Arc<NetnsThread>,
    responder: Arc<dyn Responder>,
    pins: Pins,
    /// Where one agent lists its wires for the next.
    note: PathBuf,
    /// `None` while there are to be no new wires.
    programs: Mutex<Option<Arc<Mutex<WirePrograms>>>>,
    /// By pod UID.
    laid: Mutex<HashMap<String, Arc<Wire>>>,
    /// The pods whose wire is being laid or mended, and for how long their sandbox is waited for.
    tending: Mutex<HashMap<String, Instant>>,
    /// Why a pod has no wire, by its UID. The first failure is `None`, since a pod that ends can cause one.
    faults: Mutex<HashMap<String, Option<String>>>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Wires {
    /// Takes over the previous agent's wires, and lays none. The caller must hold the node's lock.
    pub fn start(
        networks: Arc<PodNetworks>,
        thread: Arc<NetnsThread>,
        responder: Arc<dyn Responder>,
        pins: Pins,
        note: PathBuf,
    ) -> Arc<Self> {
        let wires = Arc::new(Self {
            networks,
            thread,
            responder,
            pins,
            note,
            programs: Mutex::default(),
            laid: Mutex::default(),
            tending: Mutex::default(),
            faults: Mutex::default(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        hand_over::take(&wires.note, &wires.networks.callers)
            .into_iter()
            .for_each(|wire| wires.serve(wire));
        wires
    }

    /// Begins to lay each wire that is missing and to mend the others, and removes those whose pods have gone.
    pub async fn mend(self: &Arc<Self>, programs: Arc<Mutex<WirePrograms>>) -> Result<()> {
        *self.programs.lock() = Some(programs);
        let mut kept = HashSet::new();
        for (pod, _) in self.networks.callers.pods() {
            match self.responder.wire_need(&pod) {
                WireNeed::Wanted { .. } => self.tend(pod.clone(), Duration::ZERO),
                WireNeed::Unknown if self.has(&pod.uid) => {}
                WireNeed::Unknown | WireNeed::None => continue,
            }
            kept.insert(pod.uid);
        }
        self.keep_only(kept).await
    }

    /// Removes every wire, and lays no more until the next [`Self::mend`].
    pub async fn take_up(&self) -> Result<()> {
        self.programs.lock().take();
        self.settled().await;
        self.keep_only(HashSet::new()).await
    }

    /// Gets ready for a container that is about to start.
    pub fn expect(self: &Arc<Self>, container: PodCgroup) {
        if !matches!(self.responder.wire_need(&container), WireNeed::None) {
            self.tend(
                PodCgroup {
                    container: None,
                    ..container
                },
                SANDBOX_START,
            );
        }
    }

    /// Waits until no wire is being laid.
    pub async fn settled(&self) {
        while !self.tending.lock().is_empty() {
            sleep(LOOK_AGAIN).await;
        }
    }

    /// Accepts no more calls. With [`AtClose::HandOver`] they queue for the next agent.
    pub async fn stop(&self, at_close: AtClose) -> Result<()> {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.tending.lock().clear();
        // An errand whose task was cancelled must not outlast the lock.
        self.thread.run(|| Ok(())).await?;
        if at_close == AtClose::TakeUp {
            return self.take_up().await;
        }
        let wires: Vec<_> = self.laid.lock().drain().map(|(_, wire)| wire).collect();
        hand_over::leave(&self.note, &wires)?;
        tokio::spawn(async move {
            sleep(GRACE).await;
            drop(wires);
        });
        Ok(())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.laid.lock().len()
    }

    /// Whether the pod with this UID has one.
    pub fn has(&self, uid: &str) -> bool {
        self.laid.lock().contains_key(uid)
    }

    /// Why pods have none, by their UIDs.
    pub fn faults(&self) -> HashMap<String, String> {
        let faults = self.faults.lock().clone().into_iter();
        faults.filter_map(|(uid, why)| Some((uid, why?))).collect()
    }

    async fn keep_only(&self, uids: HashSet<String>) -> Result<()> {
        self.faults.lock().retain(|uid, _| uids.contains(uid));
        let unwanted: Vec<_> = self
            .laid
            .lock()
            .extract_if(|uid, _| !uids.contains(uid))
            .collect();
        let pins = self.pins.clone();
        let unpinned = self
            .thread
            .run(move || Ok(wire::unpin_others(&pins, &uids)))
            .await;
        for (pod_uid, unwanted) in unwanted {
            unwanted.close();
            if let Err(error) = self
                .thread
                .inside(unwanted.netns.clone(), wire::take_up)
                .await?
            {
                warn!(
                    pod_uid,
                    error = format!("{error:#}"),
                    "a part of a wire stays until its pod ends"
                );
            }
        }
        unpinned?
    }

    /// Sees to one pod's wire in the background. Its sandbox is waited for with this `patience`.
    fn tend(self: &Arc<Self>, pod: PodCgroup, patience: Duration) {
        let mut tending = self.tending.lock();
        let deadline = Instant::now() + patience;
        if let Some(earlier) = tending.get_mut(&pod.uid) {
            *earlier = deadline.max(*earlier);
            return;
        }
        tending.insert(pod.uid.clone(), deadline);
        let wires = self.clone();
        self.spawn(async move {
            let outcome = wires.provide_in_time(&pod).await;
            wires.note_outcome(&pod, outcome);
            wires.tending.lock().remove(&pod.uid);
        });
    }

    async fn provide_in_time(self: &Arc<Self>, pod: &PodCgroup) -> Result<()> {
        loop {
            let Some(programs) = self.programs.lock().clone() else {
                return Ok(());
            };
            let is_done = match self.responder.wire_need(pod) {
                WireNeed::Wanted { has_runtime_class } => {
                    let wired = WiredPod {
                        uid: pod.uid.clone(),
                        has_runtime_class,
                    };
                    self.provide(pod, wired, programs).await?
                }
                WireNeed::None => true,
                WireNeed::Unknown => false,
            };
            if is_done || Instant::now() > self.tending.lock()[&pod.uid] {
                return Ok(());
            }
            sleep(LOOK_AGAIN).await;
        }
    }

    /// False if the pod has no network yet.
    async fn provide(
        self: &Arc<Self>,
        pod: &PodCgroup,
        wired: WiredPod,
        programs: Arc<Mutex<WirePrograms>>,
    ) -> Result<bool> {
        let existing = self.laid.lock().get(&pod.uid).cloned();
        if let Some(existing) = existing {
            let mend = {
                let programs = programs.clone();
                let wired = wired.clone();
                move || programs.lock().mend(&wired)
            };
            if existing.is_open() && self.thread.inside(existing.netns.clone(), mend).await?? {
                return Ok(true);
            }
            // The pod has a new sandbox, or something has removed the wire.
            existing.close();
            self.laid.lock().remove(&pod.uid);
        }
        let Some(netns) = self.networks.namespace_of(pod).await?.map(Arc::new) else {
            return Ok(false);
        };
        ensure!(
            !self.is_wired(&netns)?,
            "its network namespace is another pod's"
        );
        let lay = move || programs.lock().lay(&wired);
        let Some(listener) = self.thread.inside(netns.clone(), lay).await?? else {
            return Ok(false);
        };
        self.serve(Wire::new(pod.clone(), netns, listener)?);
        debug!(pod_uid = pod.uid, "laid a wire");
        Ok(true)
    }

    fn is_wired(&self, netns: &File) -> Result<bool> {
        let inode = netns.metadata()?.ino();
        let is_same = |wire: &Arc<Wire>| {
            wire.netns
                .metadata()
                .is_ok_and(|theirs| theirs.ino() == inode)
        };
        Ok(self.laid.lock().values().any(is_same))
    }

    fn note_outcome(&self, pod: &PodCgroup, outcome: Result<()>) {
        let mut faults = self.faults.lock();
        let has_failed_before = faults.remove(&pod.uid).is_some();
        if let Err(error) = outcome {
            let why = has_failed_before.then(|| format!("its wire cannot be laid: {error:#}"));
            why.iter()
                .for_each(|why| self.responder.cannot_wire(pod, why));
            faults.insert(pod.uid.clone(), why);
        }
    }

    fn serve(self: &Arc<Self>, wire: Wire) {
        let wire = Arc::new(wire);
        self.laid.lock().insert(wire.pod.uid.clone(), wire.clone());
        let wires = self.clone();
        self.spawn(async move { wire.accept(&wires.thread, &wires.responder).await });
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks
            .spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}
