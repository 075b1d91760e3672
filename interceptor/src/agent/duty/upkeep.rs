//! What runs for as long as the agent is on duty. Each reports what it finds to the duty.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{DutyCell, Event, TakeoverIntent, machine::HookCheck};
use crate::{
    agent::{
        checkpoint::Checkpoints,
        datapath::{Datapath, LockFile, detach, owner},
        ledger::Ledger,
        record::Record,
        run_folder,
    },
    aws::InstanceOptions,
    formats::{boot::MetadataOptions, report::Mode},
    kernel::uplinks::NetworkChanges,
    settings::AgentFlags,
    support::admin,
};

/// Between two checks of the hooks, and between two tries at anything that was objected to.
pub const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// The parts that the tasks of an agent on duty work with.
#[derive(Clone)]
pub struct Upkeep {
    pub flags: Arc<AgentFlags>,
    pub duty: DutyCell,
    pub datapath: Arc<Datapath>,
    pub ledger: Arc<Ledger>,
    pub record: Arc<Record>,
    pub checkpoints: Arc<Checkpoints>,
    pub instance: Arc<InstanceOptions>,
}

impl Upkeep {
    /// Repairs the hooks and tests them, again and again.
    pub async fn mend_hooks(self, changed_port: bool) {
        let Self { duty, datapath, .. } = &self;
        let flags = &self.flags.on_node;
        let is_another_agent =
            |socket: &PathBuf| *socket != flags.own_socket() && admin::is_listening(socket);
        let roster = &datapath.parts.broker.resolver.roster;
        loop {
            let host_listener_fault = fault(datapath.listen_on_host());
            let hooks = datapath.repair_and_test().await;
            if self.finds_node_detached() {
                return;
            }
            // Only a release whose hooks work takes the node from another.
            let hooks = hooks.and_then(|()| owner::claim(flags));
            self.check_uplinks().await;
            let is_healthy = hooks.is_ok() && host_listener_fault.is_none();
            let has_fallback =
                !is_healthy && flags.run_dir().sockets().iter().any(is_another_agent);
            duty.report(Event::HooksChecked(HookCheck {
                fault: fault(hooks),
                host_listener_fault,
                changed_port,
                has_fallback,
            }));
            // A withdrawn exemption must not wait for the next check.
            let _ = timeout(CHECK_PERIOD, roster.host_exemptions_changed()).await;
        }
    }

    /// A node is guarded before its pods are known, so its sandboxes get their wires afterwards.
    pub async fn lay_first_wires(self) {
        self.duty.until(|duty| duty.listed).await;
        self.datapath.get_ready_for_pods().await;
        self.duty.report(Event::WiresLaid);
    }

    /// Keeps a boot guard on the host for as long as the node is guarded, unless the instance needs none.
    pub async fn mend_boot_guard(self) {
        loop {
            let before = self.duty.now();
            let is_wanted = match (before.mode(), &before.intent) {
                (Some(Mode::Standby), Some(TakeoverIntent::StandBy)) => Some(false),
                // After a reboot, it is all that guards the node until the takeover.
                (Some(Mode::Standby) | None, _) => None,
                _ => self
                    .instance
                    .known()
                    .map(MetadataOptions::leave_gap)
                    .or(before.listed.then_some(true)),
            };
            if let Some(is_wanted) = is_wanted {
                self.datapath.mend_boot_guard(is_wanted).await;
            }
            let _ = timeout(CHECK_PERIOD, self.duty.until(|now| *now != before)).await;
        }
    }

    /// Stores whether the label holds the node, since only then may taking it off open the node.
    pub async fn note_label(self) {
        use TakeoverIntent::{Always, AtOnce, OnceProven};
        loop {
            let intent = self.duty.now().intent;
            if matches!(intent, Some(Always | AtOnce | OnceProven)) {
                let label = self.flags.label().map(String::from);
                self.ledger.edit(|entries| entries.held_by_label = label);
            }
            self.duty.until(|now| now.intent != intent).await;
        }
    }

    /// Guards each interface as soon as it appears, without waiting for the next check.
    pub async fn follow_uplinks(self) {
        /// Pods come and go in bursts, and each is several changes.
        const GAP: Duration = Duration::from_millis(200);
        let follow = async {
            let changes = NetworkChanges::follow()?;
            loop {
                changes.next().await?;
                self.check_uplinks().await;
                sleep(GAP).await;
            }
        };
        let Err::<Infallible, std::io::Error>(error) = follow.await;
        warn!(%error, "cannot follow the node's interfaces, so a new one is guarded only at the next check");
    }

    /// Mends the guard on the uplinks, once.
    pub async fn check_uplinks(&self) {
        let fault = fault(self.datapath.guard_uplinks().await);
        self.duty.report(Event::UplinksChecked { fault });
    }

    /// Puts back the lock, the ledger, the checkpoint and the link to this agent's socket, if they are deleted.
    pub async fn hold_place(self, lock_file: LockFile) {
        loop {
            sleep(run_folder::CHECK_PERIOD).await;
            if self.finds_node_detached() {
                return;
            }
            let run_dir = self.flags.on_node.run_dir();
            let outcome = match lock_file.lock_in_place() {
                // An agent that started after the deletion has made a lock of its own.
                Ok(false) => {
                    return self.duty.report(Event::AskedToYield);
                }
                Ok(true) if run_dir.instance_on_duty().is_none() => {
                    run_dir.point_socket_at(&self.flags.on_node.instance)
                }
                outcome => outcome.map(drop),
            };
            if let Some(error) = fault(outcome) {
                warn!(error, "cannot restore the run folder");
            }
            self.ledger.restore();
            self.checkpoints.restore();
        }
    }

    fn finds_node_detached(&self) -> bool {
        let why = fault(detach::check(&self.flags.on_node));
        why.map(|why| self.duty.report(Event::Detached(why)))
            .is_some()
    }
}

fn fault(outcome: Result<()>) -> Option<String> {
    outcome.err().map(|error| format!("{error:#}"))
}
