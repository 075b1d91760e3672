//! What every listener does when it has no call to take, and at its end.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use rustix::net::{Shutdown, shutdown};
use tokio::time::sleep;

use crate::kernel::Readable;

/// Waits until `accept` is worth trying again after this `error`. Fails if it never will be.
pub async fn wait_after(error: io::Error, listener: &Readable) -> io::Result<()> {
    match error.kind() {
        ErrorKind::WouldBlock => listener.wait().await,
        // Something has destroyed it, as `ss --kill` does.
        ErrorKind::InvalidInput => Err(error),
        // Out of descriptors, most likely. The call stays queued.
        _ => {
            sleep(Duration::from_millis(20)).await;
            Ok(())
        }
    }
}

/// Stops it in every process that has a copy, where dropping it would leave calls to queue.
pub fn stop_listening(listener: &Readable) {
    // It fails for one that has stopped already.
    let _ = shutdown(listener.source(), Shutdown::Both);
}
