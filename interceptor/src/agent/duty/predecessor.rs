//! The agent that is on duty, or was last, as one that wants its place sees it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::Node;
use crate::{
    formats::{
        admin::Command,
        inventory::Inventory,
        readiness::{DUTY, Outstanding, START, TAKEOVER},
        report::{Mode, Status},
        serving::Serving,
    },
    settings::NodeFlags,
};

/// How long one that has crashed has to come back. Its supervisor needs a fraction of this.
pub const COMEBACK: Duration = Duration::from_secs(3);
/// Between two questions to one that is coming back.
const ASK_AGAIN: Duration = Duration::from_millis(100);

/// Another agent, which may be dead.
pub struct Predecessor {
    socket: PathBuf,
}

/// Why a predecessor gives no account.
pub enum Silence {
    /// It has stopped, or the run folder was deleted and is not back yet.
    NoSocket,
    /// It hangs, or has crashed for good.
    NoAnswer,
}

/// What an agent says of its work.
pub struct Account {
    pub status: Status,
    pub serving: Serving,
    pub inventory: Inventory,
}

impl Account {
    /// `None` if the agent at that socket does not answer.
    pub async fn of(node: &impl Node, socket: &Path) -> Option<Self> {
        let (status, serving, inventory) = tokio::try_join!(
            node.ask(socket, &Command::Status),
            node.ask(socket, &Command::Serving),
            node.ask(socket, &Command::Inventory),
        )
        .ok()?;
        Some(Self {
            status,
            serving,
            inventory,
        })
    }

    /// Whether it leaves the node's pods to the previous tool on purpose, and not since it is broken.
    pub fn stands_by(&self) -> bool {
        let Status {
            mode, waiting_for, ..
        } = &self.status;
        *mode == Mode::Standby && waiting_for.keys().all(|key| key == TAKEOVER)
    }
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
    pub async fn is_coming_back(&self, node: &impl Node) -> bool {
        match node.ask::<Outstanding>(&self.socket, &Command::Ready).await {
            Ok(outstanding) => is_starting(&outstanding),
            Err(_) => self.socket.exists(),
        }
    }

    /// One that is coming back is waited for, since its crash must not let a worse agent in.
    pub async fn account(&self, node: &impl Node) -> Result<Account, Silence> {
        let mut deadline = None;
        loop {
            let account = Account::of(node, &self.socket).await;
            let is_late = *deadline.get_or_insert(Instant::now() + COMEBACK) < Instant::now();
            match account {
                // One that is slow to go on duty again may still say whom it serves.
                Some(account) if is_late || !is_starting(&account.status.waiting_for) => {
                    return Ok(account);
                }
                None if !self.socket.exists() => return Err(Silence::NoSocket),
                None if is_late => return Err(Silence::NoAnswer),
                _ => {}
            }
            sleep(ASK_AGAIN).await;
        }
    }
}

fn is_starting(outstanding: &Outstanding) -> bool {
    outstanding.contains_key(START) || outstanding.contains_key(DUTY)
}
