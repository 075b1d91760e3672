//! The real node: its lock, its kernel, and the other agents on it.

use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use tracing::warn;

use super::{DutyTasks, Node, Upkeep, previous_tool::PreviousTool};
use crate::{
    agent::{
        datapath::{Lock, LockFile, detach, owner},
        early_pods,
        record::Earlier,
    },
    formats::{admin::Command, report::Mode},
    identity::PodCgroup,
    support::admin,
};

/// The node that this process runs on.
pub struct ThisNode {
    upkeep: Upkeep,
    lock_file: LockFile,
    previous_tool: PreviousTool,
}

impl ThisNode {
    /// Takes nothing yet.
    pub fn new(upkeep: Upkeep) -> Result<Self> {
        Ok(Self {
            lock_file: LockFile::open(upkeep.flags.on_node.run_dir())?,
            previous_tool: PreviousTool {
                callers: upkeep.datapath.kernel.callers.clone(),
                netns_thread: upkeep.datapath.parts.listener_thread.clone(),
            },
            upkeep,
        })
    }
}

impl Node for ThisNode {
    type Lock = Lock;

    fn try_lock(&self) -> Result<Option<Lock>> {
        self.lock_file.try_take()
    }

    async fn queue_for_lock(&self) -> Result<Lock> {
        self.lock_file.queue().await
    }

    async fn demand_lock(&self) -> Result<Lock> {
        self.lock_file.demand().await
    }

    async fn ask<T: DeserializeOwned>(&self, socket: &Path, command: &Command) -> Result<T> {
        admin::ask(socket, command).await
    }

    async fn host_losses(&self) -> Result<Vec<String>> {
        self.upkeep.datapath.host_losses().await
    }

    async fn role_from_previous_tool(&self, pod: &PodCgroup) -> Result<Option<String>> {
        self.previous_tool.role_of(pod).await
    }

    async fn open(&self, tasks: &DutyTasks) -> Result<Mode> {
        let Upkeep {
            flags,
            datapath,
            ledger,
            ..
        } = &self.upkeep;
        if owner::current(&flags.on_node).is_none() {
            owner::claim(&flags.on_node)?;
        }
        let changed_port = datapath.changes_port()?;
        let mode = datapath.open().await?;

        // They run on this thread, so none of them reports before the driver has.
        let upkeep = || self.upkeep.clone();
        tasks.spawn(upkeep().mend_hooks(changed_port));
        tasks.spawn(upkeep().follow_uplinks());
        tasks.spawn(upkeep().checkpoints.learn_facts());
        // The releases that keep no record keep no ledger either.
        let earlier = if ledger.has_missed_an_agent() {
            Earlier::Unrecorded
        } else {
            Earlier::Recorded
        };
        tasks.spawn(upkeep().record.keep_inventory(earlier));
        tasks.spawn(upkeep().mend_boot_guard());
        tasks.spawn(upkeep().note_label());
        tasks.spawn(upkeep().lay_first_wires());
        tasks.spawn(upkeep().hold_place(self.lock_file.clone()));
        Ok(mode)
    }

    async fn enter(&self, mode: Mode) -> Result<()> {
        let Upkeep {
            datapath, ledger, ..
        } = &self.upkeep;
        datapath.enter(mode).await?;
        if mode == Mode::Active {
            early_pods::note_last(ledger, &datapath.kernel.callers);
        }
        self.upkeep.check_uplinks().await;
        Ok(())
    }

    async fn close(&self) {
        self.upkeep.datapath.close().await;
        if let Err(error) = detach::clear_if_missed(&self.upkeep.flags.on_node) {
            let error = format!("{error:#}");
            warn!(error, "run `interceptor detach` again");
        }
    }
}
