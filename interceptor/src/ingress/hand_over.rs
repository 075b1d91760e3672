//! Passes listeners to the next agent: from the last one in an upgrade, and from the supervisor after a crash.
//!
//! The listener itself changes hands, so the kernel queues calls meanwhile, and none is reset or has to
//! repeat its SYN. One that is missed is opened again.

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    net::sockopt::socket_acceptconn,
    process::{Pid, PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open},
};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::{
    formats::wires::{LeftListener, LeftWire, LeftWires},
    kernel::netns_cookie,
};

/// In the run folder.
const NOTE: &str = "wires.json";
/// How long listeners wait for an agent. The calls in their queues are then reset.
const PATIENCE: Duration = Duration::from_secs(5);
/// Between two looks at whether the note has been taken.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// A copy of one listener, with all that an agent needs to serve it.
pub struct Spare {
    pub kind: SpareKind,
    pub listener: OwnedFd,
    /// The pod's network namespace for a wire, and else the socket by which callers are looked up.
    pub companion: OwnedFd,
}

/// Which way in a listener belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub enum SpareKind {
    Wire {
        uid: String,
    },
    /// The host's has no `uid`.
    Loopback {
        uid: Option<String>,
        is_forced: bool,
    },
}

impl Spare {
    pub(super) fn of(
        kind: SpareKind,
        listener: impl AsFd,
        companion: impl AsFd,
    ) -> io::Result<Self> {
        Ok(Self {
            kind,
            listener: listener.as_fd().try_clone_to_owned()?,
            companion: companion.as_fd().try_clone_to_owned()?,
        })
    }

    /// False once an agent has closed it, which stops every copy.
    pub fn is_listening(&self) -> bool {
        socket_acceptconn(&self.listener) == Ok(true)
    }
}

/// Lists the `spares` in the run folder, and holds them until an agent has taken them, or none comes.
pub fn leave(run_dir: &Path, spares: Vec<Spare>) {
    if spares.is_empty() {
        return;
    }
    let note = run_dir.join(NOTE);
    if let Err(error) = write(&note, &spares) {
        return warn!(%error, "cannot leave the listeners to the next agent");
    }
    tokio::spawn(timeout(PATIENCE, async move {
        while note.exists() {
            sleep(LOOK_AGAIN).await;
        }
        // An agent of 0.2.0 removes the note before it copies.
        sleep(LOOK_AGAIN).await;
        drop(spares);
    }));
}

fn write(note: &Path, spares: &[Spare]) -> io::Result<()> {
    let mut left = LeftWires {
        process: getpid().as_raw_nonzero().get(),
        wires: Vec::new(),
        listeners: Vec::new(),
    };
    for spare in spares {
        let (listener, companion) = (spare.listener.as_raw_fd(), spare.companion.as_raw_fd());
        let cookie = netns_cookie(&spare.listener)?;
        match spare.kind.clone() {
            SpareKind::Wire { uid } => left.wires.push(LeftWire {
                uid,
                netns: companion,
                listener,
                cookie,
            }),
            SpareKind::Loopback { uid, is_forced } => {
                left.listeners.push(LeftListener {
                    uid,
                    diag: companion,
                    listener,
                    cookie,
                    is_forced,
                });
            }
        }
    }
    fs::write(note, serde_json::to_vec(&left)?)
}

/// Those that were left in the run folder, and are still there.
pub(super) fn take(run_dir: &Path) -> Vec<Spare> {
    let note = run_dir.join(NOTE);
    let Ok(text) = fs::read(&note) else {
        return Vec::new();
    };
    let spares = copy_all(&text);
    let _ = fs::remove_file(note);
    spares
        .inspect_err(|error| debug!(%error, "the previous agent's listeners have gone"))
        .unwrap_or_default()
}

fn copy_all(note: &[u8]) -> Result<Vec<Spare>> {
    let left: LeftWires = serde_json::from_slice(note)?;
    let id = Pid::from_raw(left.process).context("no process")?;
    let process = pidfd_open(id, PidfdFlags::empty())?;
    let copy = |kind, listener, companion, cookie| {
        let companion = pidfd_getfd(&process, companion, PidfdGetfdFlags::empty())?;
        let listener = pidfd_getfd(&process, listener, PidfdGetfdFlags::empty())?;
        let spare = Spare {
            kind,
            listener,
            companion,
        };
        // The two are closed together, so this vouches for both.
        ensure!(spare.is_listening() && netns_cookie(&spare.listener)? == cookie);
        Ok(spare)
    };
    let wires = left.wires.into_iter().map(|left| {
        copy(
            SpareKind::Wire { uid: left.uid },
            left.listener,
            left.netns,
            left.cookie,
        )
    });
    let listeners = left.listeners.into_iter().map(|left| {
        let kind = SpareKind::Loopback {
            uid: left.uid,
            is_forced: left.is_forced,
        };
        copy(kind, left.listener, left.diag, left.cookie)
    });
    Ok(wires.chain(listeners).flatten().collect())
}
