//! Performs the tasks that the duty names, and holds what an agent on duty holds.
//!
//! In an upgrade the old agent runs `leave` and the new one `begin`. In between nobody listens, so
//! the kernel *holds* each call: it drops the SYN, and TCP sends it again within milliseconds, until
//! the new agent answers.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use super::{
    DutyCell, Event, Proofs,
    machine::{Phase, Rest, Task},
    predecessor::{COMEBACK, Predecessor},
    upkeep::{CHECK_PERIOD, Upkeep},
};
use crate::{
    agent::{
        checkpoint::Checkpoints,
        datapath::{Datapath, Lock, LockFile, detach, owner},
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
pub struct Driver {
    flags: NodeFlags,
    duty: DutyCell,
    datapath: Arc<Datapath>,
    checkpoints: Arc<Checkpoints>,
    proofs: Proofs,
    lock_file: LockFile,
    lock: Option<Lock>,
    upkeep: Upkeep,
    upkeep_tasks: TaskTracker,
    duty_over: CancellationToken,
}

impl Driver {
    pub fn new(upkeep: Upkeep, checkpoints: Arc<Checkpoints>, proofs: Proofs) -> Result<Self> {
        let flags = upkeep.flags.on_node.clone();
        Ok(Self {
            lock_file: LockFile::open(flags.run_dir())?,
            flags,
            duty: upkeep.duty.clone(),
            datapath: upkeep.datapath.clone(),
            checkpoints,
            proofs,
            lock: None,
            upkeep,
            upkeep_tasks: TaskTracker::new(),
            duty_over: CancellationToken::new(),
        })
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
                self.hold(self.lock_file.queue().await?)
            }
            Task::Demand => match owner::check(&self.flags) {
                Ok(()) => self.hold(self.lock_file.demand().await?),
                Err(owned) => Event::Excluded(owned.to_string()),
            },
            Task::AwaitOwnership => {
                while owner::check(&self.flags).is_err() {
                    sleep(CHECK_PERIOD).await;
                }
                Event::Admitted
            }
            Task::Begin => self.begin().await?,
            Task::ProveTakeover(rest) => {
                sleep(length_of(rest)).await;
                verdict(self.proofs.of_takeover().await)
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

    fn hold(&mut self, lock: Lock) -> Event {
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
            if let Err(owned) = owner::check(&self.flags) {
                return Event::Excluded(owned.to_string());
            }
            verdict(self.proofs.of_succession(self.duty.now().intent).await)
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
    async fn abandoned_lock(&self) -> Result<Lock> {
        loop {
            let lock = self.lock_file.queue().await?;
            match Predecessor::of(&self.flags) {
                Some(predecessor) if predecessor.is_coming_back().await => drop(lock),
                _ => return Ok(lock),
            }
            sleep(COMEBACK).await;
            if let Some(lock) = self.lock_file.try_take()? {
                return Ok(lock);
            }
        }
    }

    async fn begin(&mut self) -> Result<Event> {
        let lock = self.lock.take();
        if let Err(detached) = detach::check(&self.flags) {
            return Ok(Event::Detached(detached.to_string()));
        }
        if let Err(owned) = owner::check(&self.flags) {
            return Ok(Event::Excluded(owned.to_string()));
        }
        self.lock = lock;
        if Predecessor::of(&self.flags).is_some() {
            self.checkpoints.read_again().await;
        }
        if owner::current(&self.flags).is_none() {
            owner::claim(&self.flags)?;
        }
        let storing = self.checkpoints.begin();
        let changed_port = self.datapath.changes_port()?;
        let mode = self.datapath.open().await?;
        let Upkeep { flags, ledger, .. } = &self.upkeep;
        ledger.sign(mode != Mode::Standby);
        early_pods::note_decision(flags, ledger);
        self.flags.run_dir().point_socket_at(&self.flags.instance)?;
        info!("on duty");

        // They run on this thread, so none of them reports before `Began` is in.
        self.duty_over = CancellationToken::new();
        self.upkeep_tasks.spawn(
            self.checkpoints
                .clone()
                .write_until(storing, self.duty_over.clone()),
        );
        self.start_task(self.checkpoints.clone().learn_facts());
        self.start_task(self.upkeep.clone().mend_hooks(changed_port));
        self.start_task(self.upkeep.clone().follow_uplinks());
        self.start_task(self.upkeep.clone().mend_boot_guard());
        self.start_task(self.upkeep.clone().note_label());
        self.start_task(self.upkeep.clone().lay_first_wires());
        self.start_task(self.upkeep.clone().hold_place(self.lock_file.clone()));
        Ok(Event::Began(mode))
    }

    fn start_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.upkeep_tasks
            .spawn(self.duty_over.clone().run_until_cancelled_owned(task));
    }

    async fn enter(&self, mode: Mode) -> Event {
        if let Err(error) = self.datapath.enter(mode).await {
            let objection = Event::Objection(format!("{error:#}"));
            self.duty.report(objection.clone());
            sleep(CHECK_PERIOD).await;
            return objection;
        }
        if mode == Mode::Active {
            early_pods::note_last(&self.upkeep.ledger, &self.datapath.kernel.callers);
        }
        self.upkeep.check_uplinks().await;
        Event::ModeIs(mode)
    }

    async fn leave(&mut self) -> Event {
        self.duty_over.cancel();
        self.upkeep_tasks.close();
        self.upkeep_tasks.wait().await;
        self.datapath.close().await;
        if let Err(error) = detach::clear_if_missed(&self.flags) {
            warn!(
                error = format!("{error:#}"),
                "run `interceptor detach` again"
            );
        }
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
