//! The agent that is on duty, or was last, as one that wants its place sees it.

use std::{collections::HashSet, path::PathBuf, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    broker::Roster,
    formats::{
        admin::Command,
        readiness::{DUTY, Outstanding, START, TAKEOVER},
        report::{Mode, Status},
        serving::{Served, Serving},
    },
    settings::NodeFlags,
    support::admin,
};

/// How long one that has crashed has to come back. Its supervisor needs a fraction of this.
pub const COMEBACK: Duration = Duration::from_secs(3);
/// Between two questions to one that is coming back.
const ASK_AGAIN: Duration = Duration::from_millis(100);

/// Another agent, which may be dead.
pub struct Predecessor {
    socket: PathBuf,
}

/// What a predecessor does for the node's pods.
pub enum Service {
    Nothing,
    /// It leaves them to the previous tool, on purpose.
    StandsBy {
        has_audited: bool,
    },
    Serves(Serving),
}

impl Predecessor {
    /// `None` if no other agent has been on duty since this one last was.
    pub fn of(flags: &NodeFlags) -> Option<Self> {
        let run_dir = flags.run_dir();
        let instance = run_dir
            .instance_on_duty()
            .filter(|instance| *instance != flags.instance)?;
        Some(Self {
            socket: run_dir.socket_of(&instance),
        })
    }

    /// Whether it has crashed, and is not on duty again yet. One that stops removes its socket.
    pub async fn is_coming_back(&self) -> bool {
        match admin::ask::<Outstanding>(&self.socket, &Command::Ready).await {
            Ok(outstanding) => outstanding.contains_key(START) || outstanding.contains_key(DUTY),
            Err(_) => self.socket.exists(),
        }
    }

    /// Waits for one that is coming back, since its crash must not let a worse agent in.
    pub async fn service(&self, roster: &Roster) -> Service {
        let mut deadline = None;
        loop {
            let service = self.ask(roster).await;
            if !self.is_coming_back().await
                && let Some(service) = service
            {
                return service;
            }
            let deadline = *deadline.get_or_insert(Instant::now() + COMEBACK);
            if !self.socket.exists() || Instant::now() > deadline {
                return Service::Nothing;
            }
            sleep(ASK_AGAIN).await;
        }
    }

    async fn ask(&self, roster: &Roster) -> Option<Service> {
        let status: Status = admin::ask(&self.socket, &Command::Status).await.ok()?;
        if status.mode == Mode::Standby {
            let works = status.waiting_for.keys().all(|key| key == TAKEOVER);
            return Some(if works {
                Service::StandsBy {
                    has_audited: status.audit,
                }
            } else {
                Service::Nothing
            });
        }
        match admin::ask(&self.socket, &Command::Serving).await {
            Ok(serving) => Some(Service::Serves(serving)),
            Err(_) => self
                .ask_as_version_0_1(&status, roster)
                .await
                .map(Service::Serves),
        }
    }

    /// That names served pods by their objects' UIDs, and exempt ones by their titles.
    async fn ask_as_version_0_1(&self, status: &Status, roster: &Roster) -> Option<Serving> {
        let uids: HashSet<String> = admin::ask(&self.socket, &Command::Served).await.ok()?;
        let entries = roster.select(|pod| !pod.finished);
        let served = entries.iter().filter_map(|entry| {
            let exempt = status.node_role_pods.contains(&entry.pod.title());
            let served = Served {
                uid: entry.pod.cgroup_uid().into(),
                exempt,
                ..Served::default()
            };
            (exempt || uids.contains(&entry.pod.uid)).then_some(served)
        });
        Some(Serving {
            pods: served.collect(),
            ..Serving::default()
        })
    }
}
