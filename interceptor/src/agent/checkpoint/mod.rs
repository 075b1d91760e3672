//! Keeps the checkpoint as the roster is, and takes from it what another agent knew.
//!
//! Most changes are written a moment later. A new "no" is written before it takes effect.

mod contents;
mod file;
#[cfg(test)]
mod tests;
mod token_key;

use std::{mem, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::sync::CancellationToken;

#[cfg(test)]
pub use self::file::UNFINISHED;
pub use self::{
    contents::restore,
    file::{histories, read, remove},
};
use self::{contents::snapshot, token_key::TokenKey};
use super::Surroundings;
use crate::{
    broker::{Broker, Storing},
    cluster::Watch,
    formats::{checkpoint::Checkpoint, history::Histories},
    support::{admin::RunDir, warning::Warning},
};

/// Between two writes, so that a burst of pods costs one.
const GAP: Duration = Duration::from_millis(250);
/// SDKs find their region in these, and should find it while the real service is down.
const FACTS: [&str; 4] = [
    "meta-data/placement/region",
    "meta-data/placement/availability-zone",
    "meta-data/instance-id",
    "dynamic/instance-identity/document",
];

/// Only the agent on duty may have it write.
pub struct Checkpoints {
    run_dir: RunDir,
    broker: Arc<Broker>,
    watches: Vec<Arc<Watch>>,
    around: Surroundings,
    /// The node's key for IMDSv2 tokens.
    pub token_key: TokenKey,
    /// Held from a snapshot until it is saved, so that an older one cannot overtake it.
    writing: Mutex<()>,
    needs_mending: Notify,
    /// Why the last write failed.
    pub fault: Warning,
}

impl Checkpoints {
    /// Writes only the token key, if the node has none.
    pub fn new(
        run_dir: RunDir,
        broker: Arc<Broker>,
        watches: Vec<Arc<Watch>>,
        around: &Surroundings,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            token_key: token_key::of_node(&run_dir)?,
            run_dir,
            broker,
            watches,
            around: around.clone(),
            writing: Mutex::default(),
            needs_mending: Notify::new(),
            fault: Warning::default(),
        }))
    }

    /// Goes on from an earlier agent's inventory and record of calls.
    pub fn resume_records(&self, checkpoint: &mut Checkpoint) {
        let Broker { records, usage, .. } = &*self.broker;
        let pods = self.around.callers.pods().into_iter();
        let histories = mem::take(&mut checkpoint.histories);
        records.resume(histories, pods.map(|(pod, _)| pod.uid));
        usage.restore(mem::take(&mut checkpoint.inventory));
    }

    /// Takes what another agent has written since this one started.
    pub async fn read_again(&self) {
        let resolver = &self.broker.resolver;
        let mut checkpoint = read(&self.run_dir);
        self.resume_records(&mut checkpoint);
        let restored = restore(&mut checkpoint, &resolver.roster).await;
        if !resolver.pods.health().listed {
            self.around.replicas.send_replace(checkpoint.replicas);
            resolver.survey_static_pods().await;
        }
        if restored.was_newer {
            // One of them is behind.
            self.watches.iter().for_each(|watch| watch.ask_for_list());
        }
    }

    /// Writes now, and from here on before each new "no". Call it before any pod is answered.
    pub fn begin(self: &Arc<Self>) -> Storing {
        let checkpoints = self.clone();
        let roster = &self.broker.resolver.roster;
        let storing = roster.store_with(move || checkpoints.write(false));
        self.write(false);
        storing
    }

    /// Writes after each change or deletion, and for the last time when the duty is `over`.
    pub async fn write_until(self: Arc<Self>, storing: Storing, over: CancellationToken) {
        let roster = &self.broker.resolver.roster;
        let mut pods = roster.changes();
        let mut sessions = roster.cache.changes();
        let mut replicas = self.around.replicas.subscribe();
        let mut options = self.around.instance.changes();
        let mut usage = self.broker.usage.changes();
        let mut histories = self.broker.records.changes();
        while over.run_until_cancelled(sleep(GAP)).await.is_some() {
            pods.mark_unchanged();
            sessions.mark_unchanged();
            replicas.mark_unchanged();
            options.mark_unchanged();
            usage.mark_unchanged();
            histories.mark_unchanged();
            let checkpoints = self.clone();
            let _ = tokio::task::spawn_blocking(move || checkpoints.write(false)).await;
            tokio::select! {
                _ = pods.changed() => {}
                _ = sessions.changed() => {}
                _ = replicas.changed() => {}
                _ = options.changed() => {}
                _ = usage.changed() => {}
                _ = histories.changed() => {}
                () = self.needs_mending.notified() => {}
                () = over.cancelled() => {}
            }
        }
        drop(storing);
        self.write(true);
    }

    /// Asks the real service for the facts that the checkpoint is to hold.
    pub async fn learn_facts(self: Arc<Self>) {
        for item in FACTS {
            let _ = self.around.metadata.fact(item).await;
        }
    }

    /// Has it written again if it is gone, or if the last write failed.
    pub fn restore(&self) {
        if self.fault.get().is_some() || file::is_missing(&self.run_dir) {
            self.needs_mending.notify_one();
        }
    }

    fn write(&self, is_final: bool) {
        let _turn = self.writing.lock();
        let checkpoint = Checkpoint {
            inventory: self.broker.usage.remembered(|pod| pod),
            histories: Histories {
                is_final,
                pods: self.broker.records.all(),
            },
            facts: self.around.metadata.known(),
            metadata_options: self.around.instance.known(),
            replicas: self.around.replicas.borrow().clone(),
            ..snapshot(&self.broker.resolver.roster)
        };
        let saved = file::save(&checkpoint, &self.run_dir)
            .and_then(|()| token_key::agree_on(&self.run_dir, self.token_key));
        let fault = saved.err().map(|error| {
            let folder = self.run_dir.0.display();
            format!("cannot write the checkpoint in {folder}, so a restart may need the API server and STS: {error}")
        });
        self.fault.set(fault);
    }
}
