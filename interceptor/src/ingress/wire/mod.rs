//! Keeps a wire in each pod that needs one.

mod listener;

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{debug, warn};

use self::listener::Wire;
use super::{
    IngressParts,
    hand_over::{Spare, SpareKind},
    running::{RunningPod, RunningPods},
};
use crate::{
    identity::{Callers, PodCgroup},
    kernel::{
        CgroupId,
        wire::{self, WirePrograms, WiredPod},
    },
};

/// A container starts some tens of milliseconds after its sandbox, which nothing announces.
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// How long a sandbox may take, once it has a cgroup. A virtual machine must boot.
const SANDBOX_START: Duration = Duration::from_secs(10);

/// How one pod's wire stands.
#[derive(Default)]
pub struct PodWire {
    laid: Option<Arc<Wire>>,
    /// While it is being laid or mended: for how long its sandbox is waited for.
    tended_until: Option<Instant>,
    /// A pod that ends can cause one failure, so only the second in a row is a `fault`.
    has_failed: bool,
    fault: Option<String>,
}

/// All of a node's wires, for one spell of duty.
pub struct Wires {
    parts: Arc<IngressParts>,
    pods: Arc<RunningPods>,
    /// `None` while there are to be no new wires.
    programs: Mutex<Option<Arc<Mutex<WirePrograms>>>>,
    /// Each task that lays or mends a wire holds a receiver of it.
    tending: watch::Sender<()>,
}

impl Wires {
    /// Takes over the previous agent's wires, and lays none.
    pub(super) fn start(
        parts: Arc<IngressParts>,
        pods: Arc<RunningPods>,
        spares: Vec<Spare>,
    ) -> Arc<Self> {
        let wires = Self {
            parts,
            pods,
            programs: Mutex::default(),
            tending: watch::Sender::default(),
        };
        for wire in put_together(spares, &wires.parts.callers) {
            wires.serve(&wires.pods.of(&wire.pod.uid), wire);
        }
        Arc::new(wires)
    }

    /// Begins to lay or mend the wire of each `running` pod that needs one, and takes up the others.
    pub async fn mend(
        self: &Arc<Self>,
        running: &[(PodCgroup, CgroupId)],
        programs: Arc<Mutex<WirePrograms>>,
    ) -> Result<()> {
        *self.programs.lock() = Some(programs);
        for (cgroup, _) in running {
            match self.needs_wire(cgroup) {
                Some(true) => self.tend(cgroup.clone(), Duration::ZERO),
                Some(false) => self.take_up_one(&self.pods.of(&cgroup.uid)).await,
                None => {}
            }
        }
        self.unpin_unused().await
    }

    /// Removes every wire, and lays no more until the next [`Self::mend`].
    pub async fn take_up(&self) -> Result<()> {
        self.programs.lock().take();
        self.settled().await;
        for pod in self.pods.all() {
            self.take_up_one(&pod).await;
        }
        self.unpin_unused().await
    }

    /// Waits until no wire is being laid.
    pub async fn settled(&self) {
        self.tending.closed().await;
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.laid().len()
    }

    /// Whether the pod with this UID has one.
    pub fn has(&self, uid: &str) -> bool {
        let pod = self.pods.get(uid);
        pod.is_some_and(|pod| pod.wire.lock().laid.is_some())
    }

    /// Why pods have none, by their UIDs.
    pub fn faults(&self) -> HashMap<String, String> {
        let fault = |pod: &Arc<RunningPod>| Some((pod.uid.clone(), pod.wire.lock().fault.clone()?));
        self.pods.all().iter().filter_map(fault).collect()
    }

    /// Gets ready for a sandbox or a container that is about to start.
    pub(super) fn expect(self: &Arc<Self>, container: PodCgroup) {
        if self.needs_wire(&container) != Some(false) {
            let pod = PodCgroup {
                container: None,
                ..container
            };
            self.tend(pod, SANDBOX_START);
        }
    }

    /// For a pod that has ended. Its namespace may be in use still.
    pub(super) fn take_up_later(self: &Arc<Self>, pod: Arc<RunningPod>) {
        let wires = self.clone();
        self.pods
            .spawn_for_node(async move { wires.take_up_one(&pod).await });
    }

    /// Returns when the wires' thread has done what it was given.
    pub(super) async fn lay_no_more(&self) {
        self.programs.lock().take();
        let _ = self.parts.wire_thread.run(|| Ok(())).await;
    }

    /// Call it once no task is left. Calls queue for the next agent.
    pub(super) fn give_away(&self) -> Vec<Spare> {
        let take = |pod: &Arc<RunningPod>| pod.wire.lock().laid.take();
        let pods = self.pods.all();
        let wires = pods.iter().filter_map(take);
        wires.flat_map(|wire| wire.spares()).flatten().collect()
    }

    /// `None` while the pod is not known.
    fn needs_wire(&self, cgroup: &PodCgroup) -> Option<bool> {
        let entry = self.parts.broker.resolver.find(cgroup)?;
        Some(entry.pod.needs_wire())
    }

    fn laid(&self) -> Vec<Arc<Wire>> {
        let laid = |pod: &Arc<RunningPod>| pod.wire.lock().laid.clone();
        self.pods.all().iter().filter_map(laid).collect()
    }

    async fn take_up_one(&self, pod: &RunningPod) {
        pod.wire.lock().fault = None;
        let Some(laid) = pod.wire.lock().laid.take() else {
            return;
        };
        laid.close();
        let taken_up = self
            .parts
            .wire_thread
            .inside(laid.netns.clone(), wire::take_up);
        if let Err(error) = taken_up.await.map_err(Into::into).flatten() {
            let error = format!("{error:#}");
            warn!(
                pod_uid = pod.uid,
                error, "a part of a wire stays until its pod ends"
            );
        }
    }

    async fn unpin_unused(&self) -> Result<()> {
        let is_in_use = |pod: &&Arc<RunningPod>| {
            let wire = pod.wire.lock();
            wire.laid.is_some() || wire.tended_until.is_some()
        };
        let pods = self.pods.all();
        let in_use: HashSet<_> = pods
            .iter()
            .filter(is_in_use)
            .map(|pod| pod.uid.clone())
            .collect();
        let pins = self.parts.pins.clone();
        let unpin = move || Ok(wire::unpin_others(&pins, &in_use));
        self.parts.wire_thread.run(unpin).await?
    }

    /// Sees to one pod's wire in the background. Its sandbox is waited for with this `patience`.
    fn tend(self: &Arc<Self>, cgroup: PodCgroup, patience: Duration) {
        let pod = self.pods.of(&cgroup.uid);
        let earlier = pod.wire.lock().tended_until;
        pod.wire.lock().tended_until = earlier.max(Some(Instant::now() + patience));
        if earlier.is_some() {
            return;
        }
        let (wires, tending) = (self.clone(), self.tending.subscribe());
        self.pods.spawn_for(&pod.clone(), async move {
            let outcome = wires.provide_in_time(&pod, &cgroup).await;
            wires.note_outcome(&pod, &cgroup, outcome);
            drop(tending);
        });
    }

    async fn provide_in_time(&self, pod: &RunningPod, cgroup: &PodCgroup) -> Result<()> {
        loop {
            let Some(programs) = self.programs.lock().clone() else {
                return Ok(());
            };
            let is_done = match self.parts.broker.resolver.find(cgroup) {
                Some(entry) if entry.pod.needs_wire() => {
                    let wired = WiredPod {
                        uid: pod.uid.clone(),
                        has_runtime_class: entry.pod.has_runtime_class,
                    };
                    self.provide(pod, cgroup, wired, programs).await?
                }
                known => known.is_some(),
            };
            if is_done || Some(Instant::now()) > pod.wire.lock().tended_until {
                return Ok(());
            }
            sleep(LOOK_AGAIN).await;
        }
    }

    /// False if the pod has no network yet.
    async fn provide(
        &self,
        pod: &RunningPod,
        cgroup: &PodCgroup,
        wired: WiredPod,
        programs: Arc<Mutex<WirePrograms>>,
    ) -> Result<bool> {
        let thread = &self.parts.wire_thread;
        let existing = pod.wire.lock().laid.clone();
        if let Some(existing) = existing {
            let (programs, wired) = (programs.clone(), wired.clone());
            let mend = move || programs.lock().mend(&wired);
            if existing.is_open() && thread.inside(existing.netns.clone(), mend).await?? {
                return Ok(true);
            }
            // The pod has a new sandbox, or something has removed the wire.
            existing.close();
            pod.wire.lock().laid = None;
        }
        let Some(netns) = self
            .parts
            .networks
            .namespace_of(cgroup)
            .await?
            .map(Arc::new)
        else {
            return Ok(false);
        };
        ensure!(
            !self.is_wired(&netns)?,
            "its network namespace is another pod's"
        );
        let lay = move || programs.lock().lay(&wired);
        let listeners = thread.inside(netns.clone(), lay).await??;
        if listeners.is_empty() {
            return Ok(false);
        }
        self.serve(pod, Wire::new(cgroup.clone(), netns, listeners)?);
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
        Ok(self.laid().iter().any(is_same))
    }

    fn note_outcome(&self, pod: &RunningPod, cgroup: &PodCgroup, outcome: Result<()>) {
        let mut wire = pod.wire.lock();
        wire.tended_until = None;
        let had_failed = std::mem::replace(&mut wire.has_failed, outcome.is_err());
        let error = outcome.err().filter(|_| had_failed);
        wire.fault = error.map(|error| format!("its wire cannot be laid: {error:#}"));
        if let Some(why) = &wire.fault {
            self.parts.broker.cannot_wire(cgroup, why);
        }
    }

    fn serve(&self, pod: &RunningPod, wire: Wire) {
        let (wire, parts) = (Arc::new(wire), self.parts.clone());
        pod.wire.lock().laid = Some(wire.clone());
        wire.spares()
            .into_iter()
            .for_each(|spare| parts.deposit(spare));
        self.pods
            .spawn_for(pod, async move { wire.accept(&parts).await });
    }
}

/// The wires of the pods that still run, from a spare for each of their ways out.
fn put_together(spares: Vec<Spare>, callers: &Callers) -> Vec<Wire> {
    let mut by_uid = HashMap::<_, (File, Vec<_>)>::new();
    for Spare {
        kind,
        listener,
        companion,
    } in spares
    {
        if let SpareKind::Wire { uid } = kind {
            let (_, listeners) = by_uid.entry(uid).or_insert((companion.into(), Vec::new()));
            listeners.push(listener.into());
        }
    }
    let wire = |(pod, _): (PodCgroup, _)| {
        let (netns, listeners) = by_uid.remove(&pod.uid)?;
        Wire::new(pod, Arc::new(netns), listeners).ok()
    };
    callers.pods().into_iter().filter_map(wire).collect()
}
