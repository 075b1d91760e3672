//! Finds out whether something that is not EC2 has the metadata address.
//!
//! Other clouds have their own metadata there, and GKE can have the pods' DNS. Pods would lose either.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use hyper::{Method, Response, StatusCode, Uri, header::SERVER};
use tokio::{net::UdpSocket, time::timeout};

use super::MetadataService;

/// Whatever has a link-local address is close by, and the guard waits for this.
const PATIENCE: Duration = Duration::from_millis(500);
/// A question for the root's name servers.
const DNS_QUERY: [u8; 17] = [0xa9, 0xfe, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 1];
const DNS_PORT: u16 = 53;
/// OpenStack imitates EC2, but its IDs have kept the length that EC2 gave up in 2016.
const OPENSTACK_ID: usize = "i-12345678".len();

/// Fails if another service answers at the `endpoint`. EC2 may, and so may nothing.
pub async fn check_address(endpoint: &str) -> Result<()> {
    let host = endpoint
        .parse::<Uri>()?
        .host()
        .unwrap_or_default()
        .to_owned();
    let service = MetadataService::new(endpoint.into(), [].into());
    let by_dns = tokio::spawn(timeout(PATIENCE, ask_dns(host.clone())));
    let by_http = service.send(Method::GET, "/latest/meta-data/instance-id", None);
    let what = match timeout(PATIENCE, by_http).await {
        Ok(Ok(reply)) if may_be_ec2(&reply) => return Ok(()),
        Ok(Ok(_)) => "a metadata service that is not EC2's",
        _ if matches!(by_dns.await, Ok(Ok(Ok(())))) => "a DNS server",
        _ => return Ok(()),
    };
    bail!(
        "{what} answers at {host}, and pods would lose it, so this node is left alone: \
         keep the agent off it with the chart's nodeSelector"
    )
}

fn may_be_ec2(reply: &Response<Bytes>) -> bool {
    let has_id = reply.body().starts_with(b"i-") && reply.body().len() != OPENSTACK_ID;
    reply
        .headers()
        .get(SERVER)
        .is_some_and(|name| name == "EC2ws")
        || match reply.status() {
            StatusCode::OK => has_id,
            StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS => true,
            status => status.is_server_error(),
        }
}

async fn ask_dns(host: String) -> std::io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0").await?;
    socket.connect((host, DNS_PORT)).await?;
    socket.send(&DNS_QUERY).await?;
    socket.recv(&mut [0; 512]).await.map(drop)
}
