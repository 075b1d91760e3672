//! Performs the tasks that the duty names, and holds what an agent on duty holds.
//!
//! In an upgrade the old agent runs `leave` and the new one `begin`. In between nobody listens, so
//! the kernel holds each call's SYN, and the new agent answers its retry.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use super::{
    DutyCell, Event,
    machine::{HookCheck, Phase, Rest, Task},
    proof,
};
use crate::{
    agent::{
        checkpoint::Checkpoints,
        datapath::{Datapath, Lock, detach, owner},
    },
    broker::PodResolver,
    formats::report::Mode,
    kernel::uplinks::NetworkChanges,
    settings::NodeFlags,
    support::{admin, backoff::Backoff},
};

/// Between two checks of the hooks, and between two tries at anything that was objected to.
const CHECK_PERIOD: Duration = Duration::from_secs(2);
/// Time for calls to the previous tool to finish.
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
    checkpoints: Checkpoints,
    resolver: Arc<PodResolver>,
    started: Instant,
    lock: Option<Lock>,
    /// What runs for as long as the agent is on duty.
    chores: TaskTracker,
    shift_over: CancellationToken,
}

impl Driver {
    /// Does nothing until it is run.
    pub fn new(
        flags: NodeFlags,
        duty: DutyCell,
        datapath: Arc<Datapath>,
        checkpoints: Checkpoints,
        resolver: Arc<PodResolver>,
    ) -> Self {
        Self {
            flags,
            duty,
            datapath,
            checkpoints,
            resolver,
            started: Instant::now(),
            lock: None,
            chores: TaskTracker::new(),
            shift_over: CancellationToken::new(),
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
        let run_dir = self.flags.run_dir();
        Ok(match task {
            Task::Wait | Task::Exit => pending().await,
            Task::Challenge(rest) => self.challenge(rest).await?,
            Task::Queue => {
                sleep(HEAD_START).await;
                self.hold(Lock::queue(&run_dir).await?)
            }
            Task::Demand => match owner::check(&self.flags) {
                Ok(()) => self.hold(Lock::demand(&run_dir).await?),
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
                verdict(proof::of_takeover(&self.resolver.roster).await)
            }
            Task::Drain => {
                sleep(DRAIN).await;
                Event::Cleared
            }
            Task::Enter(mode) => self.enter(mode).await,
            Task::Leave { remove_filters } => self.leave(remove_filters).await,
        })
    }

    fn hold(&mut self, lock: Lock) -> Event {
        self.lock = Some(lock);
        Event::GotLock
    }

    async fn challenge(&mut self, rest: Rest) -> Result<Event> {
        let run_dir = self.flags.run_dir();
        if let Rest::AfterFailures(_) = rest {
            sleep(LONG_HEAD_START).await;
        }
        let prove = async {
            sleep(length_of(rest)).await;
            // An agent that knows less than the one on duty must not replace it.
            self.duty.until(|duty| duty.listed).await;
            proof::of_succession(&self.resolver.roster, &run_dir).await
        };
        tokio::select! {
            biased;
            lock = Lock::queue(&run_dir) => Ok(self.hold(lock?)),
            proof = prove => Ok(verdict(proof)),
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
        // While it waited without the API server, the agent on duty will have learnt more.
        let has_heard =
            self.resolver.pods.health().listed || self.resolver.namespaces.health().listed;
        if self.started.elapsed() > HEAD_START && !has_heard {
            self.checkpoints.read_again().await;
        }
        if owner::current(&self.flags).is_none() {
            owner::claim(&self.flags)?;
        }
        let changed_port = self.datapath.changes_port()?;
        let mode = self.datapath.open().await?;
        self.flags.run_dir().point_socket_at(&self.flags.instance)?;
        info!("on duty");

        // They run on this thread, so none of them reports before `Began` is in.
        self.shift_over = CancellationToken::new();
        self.chores
            .spawn(self.checkpoints.clone().keep(self.shift_over.clone()));
        self.start_chore(keep_hooks(
            self.flags.clone(),
            self.datapath.clone(),
            self.duty.clone(),
            changed_port,
        ));
        self.start_chore(keep_uplinks(self.datapath.clone(), self.duty.clone()));
        Ok(Event::Began(mode))
    }

    fn start_chore(&self, chore: impl Future<Output = ()> + Send + 'static) {
        self.chores
            .spawn(self.shift_over.clone().run_until_cancelled_owned(chore));
    }

    async fn enter(&self, mode: Mode) -> Event {
        if let Err(error) = self.datapath.enter(mode).await {
            let objection = Event::Objection(format!("{error:#}"));
            self.duty.report(objection.clone());
            sleep(CHECK_PERIOD).await;
            return objection;
        }
        self.duty.report(check_uplinks(&self.datapath).await);
        Event::ModeIs(mode)
    }

    async fn leave(&mut self, remove_filters: bool) -> Event {
        self.shift_over.cancel();
        self.chores.close();
        self.chores.wait().await;
        self.datapath.close(remove_filters).await;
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

fn verdict(proof: Result<()>) -> Event {
    fault(proof).map_or(Event::Cleared, Event::Objection)
}

fn fault(outcome: Result<()>) -> Option<String> {
    outcome.err().map(|error| format!("{error:#}"))
}

async fn keep_hooks(flags: NodeFlags, datapath: Arc<Datapath>, duty: DutyCell, changed_port: bool) {
    let is_another_agent =
        |socket: &std::path::PathBuf| *socket != flags.own_socket() && admin::is_listening(socket);
    loop {
        // A withdrawn exemption must not wait for the next check.
        let exemptions_change = datapath.exemptions_change();
        let host_listener_fault = fault(datapath.listen_on_host());
        let hooks = datapath.repair_and_test().await;
        // Only a release whose hooks work takes the node from another.
        let hooks = hooks.and_then(|()| owner::claim(&flags));
        duty.report(check_uplinks(&datapath).await);
        let is_healthy = hooks.is_ok() && host_listener_fault.is_none();
        let has_fallback = !is_healthy && flags.run_dir().sockets().iter().any(is_another_agent);
        duty.report(Event::HooksChecked(HookCheck {
            fault: fault(hooks),
            host_listener_fault,
            changed_port,
            has_fallback,
        }));
        let _ = tokio::time::timeout(CHECK_PERIOD, exemptions_change).await;
    }
}

/// Guards each interface as soon as it appears, without waiting for the next check.
async fn keep_uplinks(datapath: Arc<Datapath>, duty: DutyCell) {
    /// Pods come and go in bursts, and each is several changes.
    const GAP: Duration = Duration::from_millis(200);
    let follow = async {
        let changes = NetworkChanges::follow()?;
        loop {
            changes.next().await?;
            duty.report(check_uplinks(&datapath).await);
            sleep(GAP).await;
        }
    };
    let Err::<std::convert::Infallible, std::io::Error>(error) = follow.await;
    warn!(%error, "cannot follow the node's interfaces, so a new one is guarded only at the next check");
}

async fn check_uplinks(datapath: &Datapath) -> Event {
    Event::UplinksChecked {
        fault: fault(datapath.guard_uplinks().await),
    }
}
