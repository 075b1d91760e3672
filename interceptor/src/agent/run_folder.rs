//! Puts the run folder back when something has deleted it.
//!
//! Any agent restores the folder and its own socket. The one on duty restores the rest.

use std::{fs, os::unix::fs::MetadataExt, time::Duration};

use anyhow::{Context, Result};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::{
    formats::admin::Command,
    kernel::mounts,
    settings::NodeFlags,
    support::{
        admin::{self, Answers, RunDir},
        metrics,
    },
};

/// Between two looks at the folder. The probe allows for several.
pub const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Makes the folder, if need be.
pub fn restore(run_dir: &RunDir) -> Result<()> {
    // A container keeps its mount of a folder that the host has deleted, and can write nothing there.
    if fs::metadata(&run_dir.0).is_ok_and(|folder| folder.nlink() == 0) {
        mounts::mount_from_host(&run_dir.0).context("mounting the run folder again")?;
    }
    run_dir.create()
}

/// Answers commands at the agent's own socket, until the result is dropped.
pub fn keep_listening(
    flags: &NodeFlags,
    handler: impl Fn(Command) -> Answers + Clone + Send + 'static,
) -> Result<AbortOnDropHandle<()>> {
    let run_dir = flags.run_dir();
    let socket = flags.own_socket();
    let listen =
        move |socket: &_| restore(&run_dir).and_then(|()| admin::listen(socket, handler.clone()));
    let mut listening = listen(&socket)?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            sleep(CHECK_PERIOD).await;
            if socket.exists() {
                continue;
            }
            match listen(&socket) {
                Ok(anew) => {
                    std::mem::replace(&mut listening, anew).abort();
                    metrics().repairs("socket", 1);
                    warn!("restored the run folder, which something else had removed");
                }
                Err(error) => warn!(
                    error = format!("{error:#}"),
                    "cannot restore the run folder"
                ),
            }
        }
    })))
}
