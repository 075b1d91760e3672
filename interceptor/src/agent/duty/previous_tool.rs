//! Learns what the previous tool gives a pod, by asking from inside the pod's network namespace.
//!
//! kube2iam and kiam know a pod by its address, and have no other way to be asked.

use std::{io::ErrorKind, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::{Request, StatusCode, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use interceptor_ebpf::{METADATA_PORT, METADATA_V4};
use tokio::{net::TcpSocket, time::timeout};

use crate::{
    identity::{Callers, PodCgroup},
    kernel::namespaces::{NetnsThread, on_host_network},
    support::http,
};

const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
/// The tool is on the same node. A pod whose SYN is not answered by now has no way to it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Both tools wait a few seconds for a pod that they do not know.
const TIMEOUT: Duration = Duration::from_secs(8);
/// Far above a document with credentials.
const LARGEST_BODY: usize = 16 * 1024;

/// Whatever answers pods at the metadata address while we stand by.
pub struct PreviousTool {
    pub callers: Arc<Callers>,
    pub netns_thread: Arc<NetnsThread>,
}

impl PreviousTool {
    /// The role whose credentials the pod gets. An error means that it could not be learnt.
    pub async fn role_of(&self, pod: &PodCgroup) -> Result<Option<String>> {
        let Some(listing) = self.get(pod, ROLES).await? else {
            return Ok(None);
        };
        let role = String::from_utf8_lossy(&listing).trim().to_owned();
        if role.is_empty() {
            return Ok(None);
        }
        Ok(self
            .get(pod, &format!("{ROLES}{role}"))
            .await?
            .map(|_credentials| role))
    }

    /// `None` if the pod cannot read that path.
    async fn get(&self, pod: &PodCgroup, path: &str) -> Result<Option<Bytes>> {
        let mut threads = self.callers.threads_of(pod);
        threads.retain(|&thread| !on_host_network(thread));
        let socket = self
            .netns_thread
            .find(threads, || TcpSocket::new_v4().map(Some))
            .await?;
        // A pod that has no process yet has nothing to lose.
        let Some(socket) = socket else {
            return Ok(None);
        };
        let stream = match timeout(
            CONNECT_TIMEOUT,
            socket.connect((METADATA_V4, METADATA_PORT).into()),
        )
        .await
        {
            Ok(Ok(stream)) => stream,
            // The tool may be restarting.
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                return Err(error.into());
            }
            _ => return Ok(None),
        };
        let exchange = async {
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let request = Request::get(path).header(HOST, METADATA_V4.to_string());
            let reply = sender
                .send_request(request.body(Empty::<Bytes>::new())?)
                .await?;
            anyhow::ensure!(
                reply.status() != StatusCode::UNAUTHORIZED,
                "it wants a token"
            );
            if reply.status() != StatusCode::OK {
                return Ok(None);
            }
            http::read(reply.into_body(), LARGEST_BODY).await.map(Some)
        };
        timeout(TIMEOUT, exchange).await.context("no answer came")?
    }
}
