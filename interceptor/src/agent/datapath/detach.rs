//! Removes everything that agents have left on the node. It needs no working agent, and no API server.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::{
    agent::{
        checkpoint,
        duty::{lock::Lock, owner},
    },
    kernel::{Pins, rules, uplinks},
    settings::NodeFlags,
    support::{admin, admin::RunDir},
};

#[derive(Serialize)]
pub struct Removed {
    pub links: usize,
    pub rules: usize,
    pub uplinks: usize,
}

/// Keeps the agent of an existing pod from attaching again when its container restarts.
/// It lists the releases that it is for, or is empty if it is for all.
fn tombstone(socket: PathBuf) -> PathBuf {
    socket.with_extension("detached")
}

pub fn check(flags: &NodeFlags) -> Result<()> {
    let tombstone = tombstone(RunDir(flags.run_dir.clone()).socket_of(&flags.instance));
    let is_for_us = |releases: String| {
        releases.is_empty()
            || flags.release.as_ref().is_none_or(|ours| releases.lines().any(|named| named == ours))
    };
    ensure!(
        !fs::read_to_string(&tombstone).is_ok_and(is_for_us),
        "the node was detached: to attach again, delete this pod or {}",
        tombstone.display()
    );
    Ok(())
}

pub async fn run(flags: &NodeFlags) -> Result<Removed> {
    let run_dir = RunDir(flags.run_dir.clone());
    run_dir.create()?;
    owner::check(flags)?;
    // Another release that waits for the node may have it once it is cleared.
    let releases = flags.release.iter().flat_map(|ours| [Some(ours.clone()), owner::current(flags)]);
    let releases = releases.flatten().collect::<Vec<_>>().join("\n");
    for socket in run_dir.sockets() {
        fs::write(tombstone(socket), &releases)?;
    }
    // An agent that is frozen cannot yield. It cannot repair anything either.
    let _lock =
        tokio::time::timeout(Duration::from_secs(5), Lock::demand(&run_dir)).await.ok().transpose()?;
    let pins = Pins::at(&flags.bpf_mount).ok();
    // Whatever cannot be removed must not keep the rest in place.
    let uplinks = uplinks::remove_all(pins.as_ref());
    let links = pins.map_or(Ok(0), |pins| pins.remove_all())?;
    let rules = rules::remove()?;
    checkpoint::remove(&run_dir);
    let _ = fs::remove_file(run_dir.socket());
    Ok(Removed { links, rules, uplinks: uplinks? })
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
