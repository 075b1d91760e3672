//! A node in memory: its lock, and the way from one agent to another. It is always active.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    agent::duty::{DutyCell, DutyTasks, Event, Node, Task},
    broker::{Lease, Roster},
    formats::{
        admin::Command,
        inventory::Inventory,
        report::{Mode, Status},
        serving::Serving,
    },
    gate::Gate,
    identity::PodCgroup,
    support::admin,
};

/// Long enough for other things to happen in the midst of a proof.
const LATENCY: Duration = Duration::from_millis(100);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// What the agents of the node share.
#[derive(Default)]
pub struct Machine {
    is_locked: watch::Sender<bool>,
    sockets: RefCell<HashMap<PathBuf, Weak<NodeAccess>>>,
}

impl Machine {
    fn agents(&self) -> Vec<Rc<NodeAccess>> {
        self.sockets
            .borrow()
            .values()
            .flat_map(Weak::upgrade)
            .collect()
    }

    async fn lock_changes(&self) {
        let _ = timeout(LOOK_AGAIN, self.is_locked.subscribe().changed()).await;
    }
}

pub struct Lock(Rc<Machine>);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.is_locked.send_replace(false);
    }
}

/// One agent's way to the machine, and what others see of that agent.
pub struct NodeAccess {
    machine: Rc<Machine>,
    pub duty: DutyCell,
    gate: Arc<Gate>,
    roster: Arc<Roster>,
    pub is_frozen: Cell<bool>,
    /// While it is set, the gate finds that the host would lose something.
    pub is_held_back: Cell<bool>,
    /// From its predecessor's last two answers: the served pods that it knew too.
    told_of: RefCell<[BTreeSet<String>; 2]>,
    /// The pods that both answers had when it last asked for the lock.
    pub vouched_for: RefCell<BTreeSet<String>>,
}

impl NodeAccess {
    /// It answers at `socket` for as long as it lives. The file stays, as after a crash.
    pub fn start(
        machine: &Rc<Machine>,
        socket: PathBuf,
        gate: Arc<Gate>,
        roster: Arc<Roster>,
    ) -> Rc<Self> {
        let access = Rc::new(Self {
            machine: machine.clone(),
            duty: DutyCell::default(),
            gate,
            roster,
            is_frozen: Cell::default(),
            is_held_back: Cell::default(),
            told_of: RefCell::default(),
            vouched_for: RefCell::default(),
        });
        fs::write(&socket, "").unwrap();
        let mut sockets = machine.sockets.borrow_mut();
        sockets.insert(socket, Rc::downgrade(&access));
        access
    }

    async fn reach(&self, socket: &Path) -> Result<Rc<Self>> {
        sleep(LATENCY).await;
        let agent = self.machine.sockets.borrow()[socket].upgrade();
        let agent = agent.context("nobody listens")?;
        if agent.is_frozen.get() {
            drop(agent);
            sleep(admin::TIMEOUT).await;
            bail!("no answer came in time");
        }
        Ok(agent)
    }

    fn note(&self, serving: &Serving) {
        let served = serving.pods.iter().map(|pod| pod.uid.clone());
        let known = served.filter(|uid| self.roster.get(uid).is_some());
        let mut told_of = self.told_of.borrow_mut();
        told_of.swap(0, 1);
        told_of[1] = known.collect();
    }
}

impl Node for Rc<NodeAccess> {
    type Lock = Lock;

    fn try_lock(&self) -> Result<Option<Lock>> {
        let is_locked = &self.machine.is_locked;
        let was_free = is_locked.send_if_modified(|is_locked| !std::mem::replace(is_locked, true));
        Ok(was_free.then(|| Lock(self.machine.clone())))
    }

    /// Processes take long turns, so the head start of one that demands the lock is not left to time.
    async fn queue_for_lock(&self) -> Result<Lock> {
        let has_head_start = |agent: &Rc<NodeAccess>| {
            !agent.is_frozen.get() && agent.duty.now().task() == Task::Demand
        };
        loop {
            if !self.machine.agents().iter().any(has_head_start)
                && let Some(lock) = self.try_lock()?
            {
                return Ok(lock);
            }
            self.machine.lock_changes().await;
        }
    }

    async fn demand_lock(&self) -> Result<Lock> {
        let [earlier, later] = self.told_of.take();
        self.vouched_for.replace(&earlier & &later);
        loop {
            if let Some(lock) = self.try_lock()? {
                return Ok(lock);
            }
            for agent in self.machine.agents() {
                agent.duty.report(Event::AskedToYield);
            }
            self.machine.lock_changes().await;
        }
    }

    async fn ask<T: DeserializeOwned>(&self, socket: &Path, command: &Command) -> Result<T> {
        let agent = self.reach(socket).await;
        let agent = agent.inspect_err(|_| drop(self.told_of.take()))?;
        let answer = match command {
            Command::Ready => json!(agent.duty.now().outstanding()),
            Command::Status => json!(Status {
                mode: Mode::Active,
                ..Status::default()
            }),
            Command::Inventory => json!(Inventory::default()),
            Command::Serving => {
                let serving = agent.gate.serving(|_, assignment| {
                    assignment.leased().and_then(Lease::session).is_some()
                });
                let serving = serving.await;
                self.note(&serving);
                json!(serving)
            }
            _ => panic!("no agent sends {command:?}"),
        };
        Ok(serde_json::from_value(answer)?)
    }

    async fn host_losses(&self) -> Result<Vec<String>> {
        Ok(Vec::from_iter(
            self.is_held_back.get().then(|| "/kubelet".into()),
        ))
    }

    async fn role_from_previous_tool(&self, _: &PodCgroup) -> Result<Option<String>> {
        panic!("an active node has no previous tool");
    }

    async fn open(&self, _: &DutyTasks) -> Result<Mode> {
        Ok(Mode::Active)
    }

    async fn enter(&self, mode: Mode) -> Result<()> {
        panic!("an active node is put into {mode:?}");
    }

    async fn close(&self) {}
}
