//! All that the driver and the proofs do to the node. The simulation gives them a node in memory.

use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    formats::{admin::Command, report::Mode},
    identity::PodCgroup,
};

/// A node as one agent reaches it.
pub(crate) trait Node {
    /// Its holder alone may call [`Self::open`], [`Self::enter`] and [`Self::close`].
    type Lock;

    /// The lock, if it is free.
    fn try_lock(&self) -> Result<Option<Self::Lock>>;
    /// Takes the lock when its holder dies or leaves.
    async fn queue_for_lock(&self) -> Result<Self::Lock>;
    /// Asks the lock's holder to let go, until it has.
    async fn demand_lock(&self) -> Result<Self::Lock>;

    /// Sends a command to the agent at that socket.
    async fn ask<T: DeserializeOwned>(&self, socket: &Path, command: &Command) -> Result<T>;
    /// The host's cgroups that reach the real service now, and would not under this agent.
    async fn host_losses(&self) -> Result<Vec<String>>;
    /// The role whose credentials the previous tool gives this pod.
    async fn role_from_previous_tool(&self, pod: &PodCgroup) -> Result<Option<String>>;

    /// Begins to answer calls, and starts its upkeep among the `tasks`. Returns the mode that was left.
    async fn open(&self, tasks: &DutyTasks) -> Result<Mode>;
    /// Changes the mode. If this fails, the mode is as it was.
    async fn enter(&self, mode: Mode) -> Result<()>;
    /// Answers what is queued, and leaves later calls to the next agent.
    async fn close(&self);
}

/// The tasks of one spell of duty.
#[derive(Default)]
pub struct DutyTasks {
    over: CancellationToken,
    tracker: TaskTracker,
}

impl DutyTasks {
    /// The task is dropped when the duty ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_to_finish(|over| async move {
            over.run_until_cancelled(task).await;
        });
    }

    /// The task is told when the duty is over, and is waited for.
    pub fn spawn_to_finish<Task: Future<Output = ()> + Send + 'static>(
        &self,
        task: impl FnOnce(CancellationToken) -> Task,
    ) {
        self.tracker.spawn(task(self.over.clone()));
    }

    /// Returns when all have ended.
    pub async fn end(self) {
        self.over.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
