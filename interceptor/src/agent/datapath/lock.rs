//! The node's lock. Its holder alone listens, changes the kernel's state and writes the checkpoint.

use std::{
    fs::{File, TryLockError},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::{
    formats::admin::Command,
    support::admin::{self, RunDir},
};

/// Both are well within the 250 ms that Go's SDK gives a dial.
const QUEUE_PERIOD: Duration = Duration::from_millis(20);
const DEMAND_PERIOD: Duration = Duration::from_millis(1);
/// The holder may not have been on duty yet when it was asked.
const ASK_AGAIN: Duration = Duration::from_secs(1);

/// The kernel releases it when its process dies.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] File);

impl Lock {
    fn try_take(run_dir: &RunDir) -> Result<Option<Self>> {
        let file = File::create(run_dir.0.join("lock")).context("opening the node's lock")?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).context("taking the node's lock"),
        }
    }

    /// Takes it when it falls free, which is when its holder dies or leaves.
    pub async fn queue(run_dir: &RunDir) -> Result<Self> {
        Self::wait(run_dir, QUEUE_PERIOD).await
    }

    async fn wait(run_dir: &RunDir, period: Duration) -> Result<Self> {
        loop {
            if let Some(lock) = Self::try_take(run_dir)? {
                return Ok(lock);
            }
            sleep(period).await;
        }
    }

    /// Asks the holder to let go. Calls are held from then until we have the lock, so we look often.
    pub async fn demand(run_dir: &RunDir) -> Result<Self> {
        loop {
            let _asked = admin::send(
                &run_dir.socket(),
                &Command::Yield {
                    keeps_filters: true,
                },
            )
            .await;
            if let Ok(lock) = timeout(ASK_AGAIN, Self::wait(run_dir, DEMAND_PERIOD)).await {
                return lock;
            }
        }
    }
}
