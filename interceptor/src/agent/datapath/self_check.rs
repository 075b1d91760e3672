//! A real connection to the metadata address, through the hooks and back to this agent.
//!
//! It has a port of its own, so that no pod can make it fail by taking the listeners' port.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, ensure};
use interceptor_ebpf::{METADATA_PORT, METADATA_V4};
use tokio::net::{TcpListener, TcpSocket};

use crate::{
    identity::Callers,
    kernel::{CgroupId, Diag, Maps},
};

/// Several of the hold's retries.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Succeeds if a connection from the agent's `own` cgroup is redirected, and known for the agent's.
pub async fn run(maps: &Maps, callers: &Callers, own: CgroupId) -> Result<()> {
    let outcome = tokio::time::timeout(TIMEOUT, call(maps, callers, own))
        .await
        .context("it was not answered");
    outcome
        .flatten()
        .context("a test call through the hooks failed")
}

async fn call(maps: &Maps, callers: &Callers, own: CgroupId) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    maps.mark_listener(&listener)?;
    let socket = TcpSocket::new_v4()?;
    maps.mark_probe(&socket, address.port())?;
    // The connect hooks see only what is below `kubepods`.
    let in_pod = callers.identify(own).pod.is_some();
    let stream = socket
        .connect(if in_pod {
            (METADATA_V4, METADATA_PORT).into()
        } else {
            address
        })
        .await?;
    ensure!(stream.peer_addr()? == address, "it was not redirected");
    let caller = Diag::open()?.cgroup_of(stream.local_addr()?, address)?;
    ensure!(
        caller == own,
        "the agent did not recognise itself as the caller"
    );
    Ok(())
}
