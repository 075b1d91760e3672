//! The node's record on disk: the keys that pods were given, and the inventory. It outlives a reboot.

mod folder;
mod keys;
#[cfg(test)]
mod tests;

use std::{fs, io, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use tokio::{
    sync::broadcast::error::RecvError,
    task::spawn_blocking,
    time::{sleep, timeout},
};

pub use self::folder::Folder;
use self::keys::{KEPT_BYTES, KeyFile};
use crate::{
    broker::{Broker, Given, usage::MEMORY},
    formats::record::{Coverage, FoundKeys, INVENTORY_FILE, KeyQuery, Line, StoredInventory},
    model::Pod,
    support::{clock, warning::Warning},
};

/// Between two writes of the inventory: at the least, and at the most.
const SHORTEST_GAP: Duration = Duration::from_secs(10);
const LONGEST_GAP: Duration = Duration::from_mins(10);
/// An inventory that is older than this shows that no agent ran meanwhile.
const UNATTENDED: Duration = Duration::from_mins(30);

/// Whether the agent that was on duty before this one kept a record.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    Recorded,
    Unrecorded,
}

/// One agent's access to it.
pub struct Record {
    keys: KeyFile,
    broker: Arc<Broker>,
    /// Why the last write of keys failed.
    pub key_fault: Warning,
    /// The same for the inventory.
    pub inventory_fault: Warning,
    /// Reading takes a thread for a while, so questions wait for each other.
    reading: tokio::sync::Mutex<()>,
}

impl Record {
    /// Records each key from now on, also those of the last calls after the duty.
    pub fn start(folder: Folder, broker: Arc<Broker>) -> Arc<Self> {
        let given = broker.given();
        let record = Arc::new(Self {
            keys: KeyFile {
                folder,
                kept_bytes: KEPT_BYTES,
            },
            broker,
            key_fault: Warning::default(),
            inventory_fault: Warning::default(),
            reading: tokio::sync::Mutex::default(),
        });
        tokio::spawn(record.clone().keep_keys(given));
        record
    }

    /// The keys that are asked for.
    pub async fn find(&self, query: KeyQuery) -> Result<FoundKeys> {
        let (_turn, keys) = (self.reading.lock().await, self.keys.clone());
        spawn_blocking(move || keys.find(&query))
            .await?
            .context("reading the node's record of keys")
    }

    /// Goes on from the stored inventory, and stores it after each change. Only the agent on duty may.
    pub async fn keep_inventory(self: Arc<Self>, earlier: Earlier) {
        let mut changes = self.broker.usage.changes();
        let record = self.clone();
        let _ = spawn_blocking(move || record.resume(earlier)).await;
        loop {
            changes.mark_unchanged();
            let record = self.clone();
            let _ = spawn_blocking(move || record.write_inventory()).await;
            sleep(SHORTEST_GAP).await;
            if self.inventory_fault.get().is_none() {
                let _ = timeout(LONGEST_GAP, changes.changed()).await;
            }
        }
    }

    async fn keep_keys(self: Arc<Self>, mut given: tokio::sync::broadcast::Receiver<Arc<Given>>) {
        // Keys have been lost since then.
        let mut lost_since: Option<Timestamp> = None;
        let mut last_write = clock::now();
        loop {
            let mut batch = Vec::new();
            while batch.is_empty() || !given.is_empty() {
                match given.recv().await {
                    Ok(one) => batch.push(one),
                    Err(RecvError::Lagged(_)) => drop(lost_since.get_or_insert(last_write)),
                    Err(RecvError::Closed) => return,
                }
            }
            let (record, now) = (self.clone(), clock::now());
            let gap = lost_since.map(|since| Line::Coverage(Coverage::gap(since, now)));
            let written = spawn_blocking(move || {
                let roster = &record.broker.resolver.roster;
                let keys = batch
                    .iter()
                    .map(|one| Line::Key(one.described(roster).into()));
                record.append(Vec::from_iter(keys.chain(gap)))
            });
            lost_since = match written.await {
                Ok(true) => None,
                _ => lost_since.or(Some(last_write)),
            };
            last_write = now;
        }
    }

    /// Tells whether that worked.
    fn append(&self, lines: Vec<Line>) -> bool {
        let written = self.keys.append(&lines);
        self.key_fault
            .set(fault(&written, "`trace` will miss keys"));
        written.is_ok()
    }

    fn resume(&self, earlier: Earlier) {
        let (usage, now) = (&self.broker.usage, clock::now());
        let stored = fs::read(self.keys.folder.0.join(INVENTORY_FILE)).ok();
        let stored =
            stored.and_then(|bytes| serde_json::from_slice::<StoredInventory>(&bytes).ok());
        let Some(StoredInventory {
            mut coverage,
            written,
            workloads,
        }) = stored
        else {
            // An earlier release did not say when it began, so only its oldest call shows that it had.
            let calls = usage
                .all()
                .into_iter()
                .flat_map(|(_, calls)| calls.into_values());
            let since = calls.map(|called| called.last).min().unwrap_or(now);
            usage.coverage.lock().narrow(Coverage::beginning(since));
            self.append(Vec::new());
            return;
        };
        usage.restore(workloads);
        let has_gap = earlier == Earlier::Unrecorded || written + UNATTENDED < now;
        let gap = has_gap.then(|| Coverage::gap(written, now));
        coverage.narrow(gap.clone().unwrap_or_default());
        self.append(Vec::from_iter(gap.map(Line::Coverage)));
        let mut ours = usage.coverage.lock();
        // If this agent has been on duty before, its gaps are among the stored ones.
        ours.gaps.clear();
        ours.narrow(coverage);
    }

    fn write_inventory(&self) {
        let (usage, now) = (&self.broker.usage, clock::now());
        let external_id = &self.broker.resolver.roster.policy.external_id_key;
        let discreet = |mut pod: Pod| {
            pod.annotations.remove(external_id);
            pod
        };
        let workloads = usage.remembered(discreet);
        usage
            .coverage
            .lock()
            .narrow(Coverage::beginning(now - MEMORY));
        let coverage = usage.coverage.lock().clone();
        let stored = StoredInventory {
            coverage,
            written: now,
            workloads,
        };
        let folder = &self.keys.folder;
        let written = folder.lock().and_then(|_turn| {
            folder.replace(INVENTORY_FILE, |writer| {
                Ok(serde_json::to_writer(writer, &stored)?)
            })
        });
        self.inventory_fault
            .set(fault(&written, "a reboot will lose the inventory"));
    }
}

fn fault(outcome: &io::Result<()>, effect: &str) -> Option<String> {
    let error = outcome.as_ref().err()?;
    Some(format!(
        "cannot write to the node's --record-dir, so {effect}: {error}"
    ))
}
