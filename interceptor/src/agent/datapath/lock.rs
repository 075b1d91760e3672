//! The node's lock. Its holder alone listens, changes the kernel's state and writes the checkpoint.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{
    agent::run_folder,
    formats::admin::Command,
    support::admin::{self, RunDir},
};

const FILE: &str = "lock";
/// Both are well within the 250 ms that Go's SDK gives a dial.
const QUEUE_PERIOD: Duration = Duration::from_millis(20);
const DEMAND_PERIOD: Duration = Duration::from_millis(1);
/// The holder may not have been on duty yet when it was asked.
const ASK_AGAIN: Duration = Duration::from_secs(1);

/// The way to the lock. It stays open, so that deleting the file frees the lock for nobody.
#[derive(Clone)]
pub struct LockFile {
    run_dir: RunDir,
    file: Arc<Mutex<File>>,
}

/// The kernel releases it when its process dies.
pub struct Lock(LockFile);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.file.lock().unlock();
    }
}

impl LockFile {
    /// Takes nothing yet.
    pub fn open(run_dir: RunDir) -> Result<Self> {
        let file = Arc::new(open(&run_dir)?.into());
        Ok(Self { run_dir, file })
    }

    /// The lock, if it is free.
    pub fn try_take(&self) -> Result<Option<Lock>> {
        Ok(self.lock_in_place()?.then(|| Lock(self.clone())))
    }

    /// Locks the file that has the lock's name now. The holder calls it again to outlast a deletion.
    pub fn lock_in_place(&self) -> Result<bool> {
        let mut file = self.file.lock();
        if !try_lock(&file)? {
            return Ok(false);
        }
        let inode = file.metadata()?.ino();
        if fs::metadata(self.run_dir.0.join(FILE)).is_ok_and(|named| named.ino() == inode) {
            return Ok(true);
        }
        // The new one is locked before the old one is let go, since others wait on that.
        let replacement = open(&self.run_dir)?;
        let is_ours = try_lock(&replacement)?;
        *file = replacement;
        Ok(is_ours)
    }

    /// Takes it when it falls free, which is when its holder dies or leaves.
    pub async fn queue(&self) -> Result<Lock> {
        self.wait(QUEUE_PERIOD).await
    }

    async fn wait(&self, period: Duration) -> Result<Lock> {
        loop {
            if let Some(lock) = self.try_take()? {
                return Ok(lock);
            }
            sleep(period).await;
        }
    }

    /// Asks the holder to let go. Calls are held from then until we have the lock, so we look often.
    pub async fn demand(&self) -> Result<Lock> {
        let command = Command::Yield {
            keeps_filters: true,
            takes_listeners: true,
        };
        loop {
            let _asked = admin::send(&self.run_dir.socket(), &command).await;
            if let Ok(lock) = timeout(ASK_AGAIN, self.wait(DEMAND_PERIOD)).await {
                return lock;
            }
        }
    }
}

fn open(run_dir: &RunDir) -> Result<File> {
    run_folder::restore(run_dir)?;
    File::create(run_dir.0.join(FILE)).context("opening the node's lock")
}

fn try_lock(file: &File) -> Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).context("taking the node's lock"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deleting_the_file_frees_the_lock_for_nobody() {
        let folder = tempfile::tempdir().unwrap();
        let open = || LockFile::open(RunDir(folder.path().into())).unwrap();
        let holder = open();
        let waiter = open();
        let lock = holder.try_take().unwrap().unwrap();

        fs::remove_dir_all(folder.path()).unwrap();
        assert!(waiter.try_take().unwrap().is_none());
        assert!(holder.lock_in_place().unwrap());
        assert!(waiter.try_take().unwrap().is_none());
        assert!(open().try_take().unwrap().is_none());
        drop(lock);
        assert!(waiter.try_take().unwrap().is_some());
    }
}
