//! What the agent holds, which must return to where it was once its pods have gone.

use std::thread;

use anyhow::{Result, ensure};

use super::agent;
use crate::process::{descriptors, eventually, sh};

/// One moment's.
#[derive(Debug, PartialEq)]
pub struct Holdings {
    descriptors: usize,
    listeners: Option<u64>,
    sessions: Option<u64>,
    /// The network namespaces that its threads are in. Its sockets hold others, and are descriptors.
    namespaces: String,
}

impl Holdings {
    /// Of the agent on duty.
    pub fn now() -> Result<Self> {
        let id = agent::id()?;
        let status = agent::status()?;
        // A check or a list has a few descriptors open for a moment.
        let fewest = (0..10).map(|_| {
            thread::sleep(std::time::Duration::from_millis(30));
            descriptors(id).unwrap_or(usize::MAX)
        });
        Ok(Self {
            descriptors: fewest.min().unwrap_or_default(),
            listeners: status["listeners"].as_u64(),
            sessions: status["sessions"].as_u64(),
            namespaces: sh(&format!("readlink /proc/{id}/task/*/ns/net | sort -u"))?,
        })
    }

    /// Waits until it holds no more than this.
    pub fn are_back(&self) -> Result<()> {
        // Connections to STS stay open for reuse, for up to 90 s.
        eventually(120, || {
            let now = Self::now()?;
            let same = Self {
                descriptors: now.descriptors.max(self.descriptors),
                ..now
            };
            ensure!(same == *self, "it held {self:?}, and now holds {same:?}");
            Ok(())
        })
    }
}
