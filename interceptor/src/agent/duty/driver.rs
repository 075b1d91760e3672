//! Performs the tasks that the duty names, and holds what an agent on duty holds.
//!
//! In an upgrade the old agent runs `leave` and the new one `begin`. In between nobody listens, so
//! the kernel *holds* each call: it drops the SYN, and TCP sends it again within milliseconds, until
//! the new agent answers.

use std::{future::pending, mem, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tokio::time::sleep;
use tracing::info;

use super::{
    DutyCell, DutyTasks, Event, Node, Proofs, Task,
    machine::{Phase, Rest},
    predecessor::{COMEBACK, Predecessor},
    upkeep::CHECK_PERIOD,
};
use crate::{
    agent::{
        checkpoint::Checkpoints,
        datapath::{detach, owner},
        early_pods,
    },
    formats::report::Mode,
    gate::Blocked,
    settings::NodeFlags,
    support::backoff::Backoff,
};

/// In a takeover: time for calls to the previous tool to finish.
const DRAIN: Duration = Duration::from_secs(2);
/// After a yield: time for the other agent to take the lock, before we queue behind it.
const HEAD_START: Duration = Duration::from_millis(100);
/// After giving the node back. The other agent has not asked, and only looks at the lock now and then.
const LONG_HEAD_START: Duration = Duration::from_millis(500);
/// Each new try holds the node's calls for a moment.
const AFTER_FAILURE: Backoff = Backoff {
    first: Duration::from_secs(20),
    longest: Duration::from_secs(600),
};

/// The one task that changes who serves the node.
pub(crate) struct Driver<N: Node> {
    node: N,
    duty: DutyCell,
    checkpoints: Arc<Checkpoints>,
    proofs: Proofs,
    lock: Option<N::Lock>,
    tasks: DutyTasks,
}

impl<N: Node> Driver<N> {
    pub fn new(node: N, duty: DutyCell, checkpoints: Arc<Checkpoints>, proofs: Proofs) -> Self {
        Self {
            node,
            duty,
            checkpoints,
            proofs,
            lock: None,
            tasks: DutyTasks::default(),
        }
    }

    /// Returns after it is told to `stop`, with the listeners closed and the lock released.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let duty = self.duty.clone();
        let report_stop = async {
            stop.await;
            duty.report(Event::Stop);
            pending().await
        };
        tokio::select! {
            outcome = self.drive() => outcome,
            never = report_stop => never,
        }
    }

    async fn drive(mut self) -> Result<()> {
        let duty = self.duty.clone();
        loop {
            let task = duty.now().task();
            if task == Task::Exit {
                break;
            }
            tokio::select! {
                biased;
                () = duty.until(|now| now.task() != task), if !task.must_finish() => {}
                event = self.perform(task) => duty.report(event?),
            }
        }
        match duty.now().phase {
            Phase::Detached { why } => bail!(why),
            _ => Ok(()),
        }
    }

    async fn perform(&mut self, task: Task) -> Result<Event> {
        Ok(match task {
            Task::Wait | Task::Exit => pending().await,
            Task::Challenge(rest) => self.challenge(rest).await?,
            Task::Queue => {
                sleep(HEAD_START).await;
                self.hold(self.node.queue_for_lock().await?)
            }
            Task::Demand => match owner::check(self.flags()) {
                Ok(()) => self.hold(self.node.demand_lock().await?),
                Err(owned) => Event::Excluded(owned.to_string()),
            },
            Task::AwaitOwnership => {
                while owner::check(self.flags()).is_err() {
                    sleep(CHECK_PERIOD).await;
                }
                Event::Admitted
            }
            Task::Begin => self.begin().await?,
            Task::ProveTakeover(rest) => {
                sleep(length_of(rest)).await;
                verdict(self.proofs.of_takeover(&self.node).await)
            }
            Task::ProveOpening(rest) => {
                sleep(length_of(rest)).await;
                verdict(self.proofs.of_opening())
            }
            Task::Drain => {
                sleep(DRAIN).await;
                Event::Cleared
            }
            Task::Enter(mode) => self.enter(mode).await,
            Task::Leave => self.leave().await,
        })
    }

    fn flags(&self) -> &NodeFlags {
        &self.proofs.flags.on_node
    }

    fn hold(&mut self, lock: N::Lock) -> Event {
        self.lock = Some(lock);
        Event::GotLock
    }

    async fn challenge(&mut self, rest: Rest) -> Result<Event> {
        if let Rest::AfterFailures(_) = rest {
            sleep(LONG_HEAD_START).await;
        }
        let prove = async {
            sleep(length_of(rest)).await;
            // An agent that knows less than the one on duty must not replace it.
            self.duty.until(|duty| duty.listed).await;
            // Another release's agent must be told so, and not of pods that it would refuse.
            if let Err(owned) = owner::check(self.flags()) {
                return Event::Excluded(owned.to_string());
            }
            let intent = self.duty.now().intent;
            verdict(self.proofs.of_succession(&self.node, intent).await)
        };
        tokio::select! {
            biased;
            lock = self.abandoned_lock() => {
                self.proofs.waive();
                Ok(self.hold(lock?))
            }
            event = prove => Ok(event),
        }
    }

    /// Any agent is better than none, so this needs no proof.
    async fn abandoned_lock(&self) -> Result<N::Lock> {
        loop {
            let lock = self.node.queue_for_lock().await?;
            match Predecessor::of(self.flags()) {
                Some(predecessor) if predecessor.is_coming_back(&self.node).await => drop(lock),
                _ => return Ok(lock),
            }
            sleep(COMEBACK).await;
            if let Some(lock) = self.node.try_lock()? {
                return Ok(lock);
            }
        }
    }

    async fn begin(&mut self) -> Result<Event> {
        let lock = self.lock.take();
        if let Err(detached) = detach::check(self.flags()) {
            return Ok(Event::Detached(detached.to_string()));
        }
        if let Err(owned) = owner::check(self.flags()) {
            return Ok(Event::Excluded(owned.to_string()));
        }
        self.lock = lock;
        if Predecessor::of(self.flags()).is_some() {
            self.checkpoints.read_again().await;
        }
        let storing = self.checkpoints.begin();
        let mode = self.node.open(&self.tasks).await?;
        let Proofs { flags, ledger, .. } = &self.proofs;
        ledger.sign(mode != Mode::Standby);
        early_pods::note_decision(flags, ledger);
        self.flags()
            .run_dir()
            .point_socket_at(&self.flags().instance)?;
        info!("on duty");

        let write = |over| self.checkpoints.clone().write_until(storing, over);
        self.tasks.spawn_to_finish(write);
        Ok(Event::Began(mode))
    }

    async fn enter(&self, mode: Mode) -> Event {
        let Err(error) = self.node.enter(mode).await else {
            return Event::ModeIs(mode);
        };
        let objection = Event::Objection(format!("{error:#}"));
        self.duty.report(objection.clone());
        sleep(CHECK_PERIOD).await;
        objection
    }

    async fn leave(&mut self) -> Event {
        mem::take(&mut self.tasks).end().await;
        self.node.close().await;
        self.lock = None;
        info!("left the node to the next agent");
        Event::Left
    }
}

fn length_of(rest: Rest) -> Duration {
    match rest {
        Rest::None => Duration::ZERO,
        Rest::AfterObjection => CHECK_PERIOD,
        Rest::AfterFailures(failures) => AFTER_FAILURE.after(failures),
    }
}

fn verdict(proof: Result<(), Blocked>) -> Event {
    match proof {
        Ok(()) => Event::Cleared,
        Err(blocked) => Event::Objection(blocked.to_string()),
    }
}
