//! Removes everything that agents have left on the node. It needs no working agent, and no API server.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{LockFile, boot_guard, owner};
use crate::{
    agent::{checkpoint, ledger, record::Folder},
    formats::report::Removed,
    kernel::{Pins, boot_block, rules, uplinks},
    settings::{NodeFlags, on_node},
    support::admin,
};

/// An agent that is frozen cannot yield, and is not waited for.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Keeps the agent of an existing pod from attaching again when its container restarts.
/// It lists the releases that it is for, or is empty if it is for all.
fn tombstone(socket: PathBuf) -> PathBuf {
    socket.with_extension("detached")
}

/// Fails if the node has been detached since this agent's pod started.
pub fn check(flags: &NodeFlags) -> Result<()> {
    let tombstone = tombstone(flags.own_socket());
    let is_for_us = |releases: String| {
        releases.is_empty()
            || flags
                .release
                .as_ref()
                .is_none_or(|ours| releases.lines().any(|named| named == ours))
    };
    ensure!(
        !fs::read_to_string(&tombstone).is_ok_and(is_for_us),
        "the node was detached: to attach again, delete this pod or {}",
        tombstone.display()
    );
    Ok(())
}

/// Stops the node's agents for good, and takes everything off the node.
pub async fn run(flags: &NodeFlags) -> Result<Removed> {
    let run_dir = flags.run_dir();
    let lock_file = LockFile::open(run_dir.clone())?;
    owner::check(flags)?;
    // Another release that waits for the node may have it once it is cleared.
    let releases = flags
        .release
        .iter()
        .flat_map(|ours| [Some(ours.clone()), owner::current(flags)]);
    let releases = releases.flatten().collect::<Vec<_>>().join("\n");
    for socket in run_dir.sockets() {
        fs::write(tombstone(socket), &releases)?;
    }
    let _lock = tokio::time::timeout(LOCK_PATIENCE, lock_file.demand())
        .await
        .ok()
        .transpose()?;
    let _ = fs::remove_file(run_dir.socket());
    clear(flags)
}

/// For an agent that was frozen with the lock while the node was detached. What it was in the
/// middle of may have put something back.
pub fn clear_if_missed(flags: &NodeFlags) -> Result<()> {
    // Until its wait for the lock is over, `detach` leaves the link to the agent on duty.
    if check(flags).is_err() && flags.run_dir().instance_on_duty().is_none() {
        clear(flags)?;
    }
    Ok(())
}

fn clear(flags: &NodeFlags) -> Result<Removed> {
    let pins = Pins::at(&flags.bpf_mount).ok();
    // Whatever cannot be removed must not keep the rest in place.
    let uplinks = uplinks::remove_all(pins.as_ref());
    let boot_guard = boot_guard::remove();
    let links = pins.map_or(Ok(0), |pins| pins.remove_all())?;
    let rules = rules::remove()?;
    let was_blocked = boot_block::remove()?;
    checkpoint::remove(&flags.run_dir());
    ledger::remove(&flags.run_dir());
    Folder(on_node(&flags.record_dir)).remove();
    Ok(Removed {
        links,
        rules,
        uplinks: uplinks?,
        boot_guard: boot_guard? || was_blocked,
    })
}

/// Empties the run folder, unless an agent runs: it may be one that is being installed again.
pub fn tidy(flags: &NodeFlags) -> Result<()> {
    let run_dir = flags.run_dir();
    if !run_dir
        .sockets()
        .iter()
        .any(|socket| admin::is_listening(socket))
    {
        fs::remove_dir_all(run_dir.instances_folder()).context("emptying the run folder")?;
        let _ = fs::remove_file(run_dir.0.join("lock"));
    }
    Ok(())
}
