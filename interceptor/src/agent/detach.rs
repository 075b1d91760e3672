//! Removes everything that agents have left on the node. It needs no working agent, and no API server.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::{checkpoint, lock::Lock};
use crate::{
    admin::{self, RunDir},
    kernel::{Pins, rules},
    settings::NodeFlags,
};

#[derive(Serialize)]
pub struct Removed {
    pub links: usize,
    pub rules: usize,
}

/// Keeps the agent of an existing pod from attaching again when its container restarts.
fn tombstone(socket: PathBuf) -> PathBuf {
    socket.with_extension("detached")
}

pub(super) fn check(run_dir: &RunDir, instance: &str) -> Result<()> {
    let tombstone = tombstone(run_dir.socket_of(instance));
    ensure!(
        !tombstone.exists(),
        "the node was detached: to attach again, delete this pod or {}",
        tombstone.display()
    );
    Ok(())
}

pub async fn run(flags: &NodeFlags) -> Result<Removed> {
    let run_dir = RunDir(flags.run_dir.clone());
    run_dir.create()?;
    for socket in run_dir.sockets() {
        fs::write(tombstone(socket), "")?;
    }
    // An agent that is frozen cannot yield. It cannot repair anything either.
    let _lock =
        tokio::time::timeout(Duration::from_secs(5), Lock::demand(&run_dir)).await.ok().transpose()?;
    let links = Pins::at(&flags.bpf_mount).map_or(Ok(0), |pins| pins.remove_all())?;
    let rules = rules::remove()?;
    checkpoint::remove(&run_dir);
    let _ = fs::remove_file(run_dir.socket());
    Ok(Removed { links, rules })
}

/// Empties the run folder, unless an agent runs: it may be one that is being installed again.
pub fn tidy(flags: &NodeFlags) -> Result<()> {
    let run_dir = RunDir(flags.run_dir.clone());
    if !run_dir.sockets().iter().any(|socket| admin::is_listening(socket)) {
        fs::remove_dir_all(run_dir.0.join("instances")).context("emptying the run folder")?;
        let _ = fs::remove_file(run_dir.0.join("lock"));
    }
    Ok(())
}
