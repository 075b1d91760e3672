//! A real call to the metadata address, through the hooks and back to this agent.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use interceptor_ebpf::{METADATA_PORT, METADATA_V4};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
};

use super::Agent;

const TIMEOUT: Duration = Duration::from_secs(3);

pub async fn run(agent: &Agent) -> Result<()> {
    let outcome = tokio::time::timeout(TIMEOUT, call(agent)).await.context("it was not answered");
    outcome.flatten().context("a test call through the hooks failed")
}

async fn call(agent: &Agent) -> Result<()> {
    let listener = SocketAddr::from((Ipv4Addr::LOCALHOST, agent.flags.listener_port));
    let socket = TcpSocket::new_v4()?;
    agent.maps.mark_probe(&socket)?;
    // The connect hooks see only what is below `kubepods`.
    let in_pod = agent.callers.identify(agent.own_cgroup).pod.is_some();
    let mut stream =
        socket.connect(if in_pod { (METADATA_V4, METADATA_PORT).into() } else { listener }).await?;
    ensure!(stream.peer_addr()? == listener, "it was not redirected");
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    ensure!(reply.ends_with(crate::imds::RECOGNISED), "the agent did not recognise itself as the caller");
    Ok(())
}
