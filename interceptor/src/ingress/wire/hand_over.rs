//! Passes the wires' listeners from one agent to the next.
//!
//! A sandbox waits a whole second before it repeats a SYN, and SDKs give up by then. So the listener
//! itself changes hands, and the kernel queues calls meanwhile. A wire that is missed is laid again.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use tracing::debug;

use super::Wire;
use crate::{
    formats::wires::{LeftWire, LeftWires},
    identity::{Callers, PodCgroup},
    kernel::{Readable, netns_cookie},
};

/// The caller keeps the wires open for a while.
pub fn leave(note: &Path, wires: &[Arc<Wire>]) -> Result<()> {
    if wires.is_empty() {
        return Ok(());
    }
    let listeners = wires
        .iter()
        .flat_map(|wire| wire.listeners.iter().map(move |listener| (wire, listener)));
    let describe = |(wire, listener): (&Arc<Wire>, &Readable)| {
        Ok(LeftWire {
            uid: wire.pod.uid.clone(),
            netns: wire.netns.as_raw_fd(),
            listener: listener.source().as_raw_fd(),
            cookie: netns_cookie(listener.source())?,
        })
    };
    let left = LeftWires {
        process: getpid().as_raw_nonzero().get(),
        wires: listeners.map(describe).collect::<Result<_>>()?,
    };
    Ok(fs::write(note, serde_json::to_vec(&left)?)?)
}

/// Those of the previous agent's wires that are still there.
pub fn take(note: &Path, callers: &Callers) -> Vec<Wire> {
    let Ok(text) = fs::read(note) else {
        return Vec::new();
    };
    let _ = fs::remove_file(note);
    copy_all(&text, callers)
        .inspect_err(|error| debug!(%error, "the previous agent's wires have gone"))
        .unwrap_or_default()
}

fn copy_all(note: &[u8], callers: &Callers) -> Result<Vec<Wire>> {
    let left: LeftWires = serde_json::from_slice(note)?;
    let process = pidfd_open(
        Pid::from_raw(left.process).context("no process")?,
        PidfdFlags::empty(),
    )?;
    let pods = callers.pods().into_iter();
    let mut pods: HashMap<_, _> = pods.map(|(pod, _)| (pod.uid.clone(), pod)).collect();
    let copied = left
        .wires
        .chunk_by(|one, next| one.uid == next.uid)
        .filter_map(|ways| copy(&process, ways, pods.remove(&ways[0].uid)?).ok());
    Ok(copied.collect())
}

/// `ways` are all that are listed for the pod, and there is at least one.
fn copy(process: &OwnedFd, ways: &[LeftWire], pod: PodCgroup) -> Result<Wire> {
    let netns = pidfd_getfd(process, ways[0].netns, PidfdGetfdFlags::empty())?;
    let listener = |way: &LeftWire| {
        let listener = pidfd_getfd(process, way.listener, PidfdGetfdFlags::empty())?;
        // It is closed together with the namespace, so this vouches for both.
        ensure!(netns_cookie(&listener)? == way.cookie, "it has been closed");
        Ok(listener.into())
    };
    let listeners = ways.iter().map(listener).collect::<Result<_>>()?;
    Ok(Wire::new(pod, Arc::new(File::from(netns)), listeners)?)
}
