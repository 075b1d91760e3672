//! Asks the container runtime what the kubelet told it about a pod. No pod can write that.
//!
//! This is the little of the Container Runtime Interface that is needed: gRPC on a Unix socket.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, client::conn::http2, header::CONTENT_TYPE};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use serde_json::Value;
use tokio::{net::UnixStream, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::cri::{
    Container, ContainerFilter, Containers, Describe, Described, Filter, List, ListContainers,
    Listed, ListedSandbox,
};
use crate::{model::Texts, support::http};

/// A healthy runtime answers from memory, and a call may be waiting.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The kubelet's own limit on a reply.
const LARGEST_REPLY: usize = 16 * 1024 * 1024;
/// Before each gRPC message: whether it is compressed, and its length.
const FRAME_HEADER: usize = 5;

const UID_LABEL: &str = "io.kubernetes.pod.uid";
/// The kubelet sets it on every pod, over whatever the pod's owner wrote.
const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
/// `NamespaceMode::NODE`.
const NODE_NAMESPACE: i32 = 2;

/// The node's container runtime.
pub struct Runtime {
    /// Where it may be.
    sockets: Vec<PathBuf>,
    /// Of the agent's own pod.
    own_uid: String,
    kubelets: OnceLock<PathBuf>,
}

/// A pod as the kubelet started it.
pub struct Sandbox {
    pub namespace: String,
    pub name: String,
    pub labels: Texts,
    pub annotations: Texts,
    pub host_network: bool,
    /// The kubelet read it from a file or a URL, not from the API server.
    pub is_static: bool,
}

/// What the runtime says of a pod's network namespace.
pub enum Network {
    /// This path on the node.
    At(String),
    NoSandbox,
    /// The interface does not oblige a runtime to say.
    Untold,
}

#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Plain,
    Verbose,
}

impl Runtime {
    /// Nothing is asked yet.
    pub fn new(sockets: Vec<PathBuf>, own_uid: &str) -> Self {
        Self {
            sockets,
            own_uid: own_uid.into(),
            kubelets: OnceLock::new(),
        }
    }

    /// Whether one of its sockets is there.
    pub fn is_found(&self) -> bool {
        self.sockets.iter().any(|socket| socket.exists())
    }

    /// Fails, and says why, if the runtime cannot be asked.
    pub async fn check(&self) -> Result<()> {
        call(self.socket().await?, "Version", ()).await
    }

    /// The name of the container with this ID, if it is one of the pod with this UID.
    pub async fn container_name(&self, uid: &str, id: &str) -> Result<Option<String>> {
        let filter = Some(ContainerFilter { id: id.into() });
        let listed: Containers = call(
            self.socket().await?,
            "ListContainers",
            ListContainers { filter },
        )
        .await?;
        let is_meant = |container: &Container| {
            container.id == id
                && container
                    .labels
                    .get(UID_LABEL)
                    .is_some_and(|label| label == uid)
        };
        let container = listed.containers.into_iter().find(is_meant);
        Ok(container.and_then(|container| Some(container.names?.name)))
    }

    /// Where the pod's network namespace is.
    pub async fn network_of(&self, uid: &str) -> Result<Network> {
        let Some(described) = self.describe_newest(uid, Detail::Verbose).await? else {
            return Ok(Network::NoSandbox);
        };
        let untold = match described.status {
            Some(status) if status.is_not_ready => Network::NoSandbox,
            _ => Network::Untold,
        };
        // containerd and CRI-O both show the OCI configuration that they made.
        let Some(info) = described.info.get("info") else {
            return Ok(untold);
        };
        let info: Value = serde_json::from_str(info)?;
        let namespaces = info["runtimeSpec"]["linux"]["namespaces"].as_array();
        let network = namespaces
            .into_iter()
            .flatten()
            .find(|namespace| namespace["type"] == "network");
        let path = network.and_then(|network| network["path"].as_str());
        Ok(path.map_or(untold, |path| Network::At(path.into())))
    }

    /// The newest sandbox of the pod with this UID, or `None` if it has none yet.
    pub async fn sandbox(&self, uid: &str) -> Result<Option<Sandbox>> {
        let Some(described) = self.describe_newest(uid, Detail::Plain).await? else {
            return Ok(None);
        };
        let status = described.status.context("the runtime gave no status")?;
        let names = status
            .names
            .filter(|names| names.uid == uid)
            .context("the runtime described another pod")?;
        let network = status
            .linux
            .and_then(|linux| Some(linux.namespaces?.options?.network));
        let source = status.annotations.get(SOURCE_ANNOTATION);
        Ok(Some(Sandbox {
            is_static: source.is_some_and(|source| source == "file" || source == "http"),
            host_network: network == Some(NODE_NAMESPACE),
            namespace: names.namespace,
            name: names.name,
            labels: status.labels,
            annotations: status.annotations,
        }))
    }

    async fn describe_newest(&self, uid: &str, detail: Detail) -> Result<Option<Described>> {
        let socket = self.socket().await?;
        let sandboxes = sandboxes_of(socket, uid).await?;
        let Some(newest) = sandboxes
            .into_iter()
            .max_by_key(|sandbox| sandbox.created_at)
        else {
            return Ok(None);
        };
        let question = Describe {
            id: newest.id,
            verbose: detail == Detail::Verbose,
        };
        call(socket, "PodSandboxStatus", question).await.map(Some)
    }

    /// A node may have a second runtime, as Docker brings. The kubelet's is the one that knows the agent's pod.
    async fn socket(&self) -> Result<&Path> {
        if let Some(known) = self.kubelets.get() {
            return Ok(known);
        }
        let present: Vec<_> = self
            .sockets
            .iter()
            .filter(|socket| socket.exists())
            .collect();
        for &socket in present.iter().filter(|_| present.len() > 1) {
            if sandboxes_of(socket, &self.own_uid)
                .await
                .is_ok_and(|found| !found.is_empty())
            {
                return Ok(self.kubelets.get_or_init(|| socket.clone()));
            }
        }
        Ok(present
            .into_iter()
            .next()
            .context("its socket is not there")?)
    }
}

async fn sandboxes_of(socket: &Path, uid: &str) -> Result<Vec<ListedSandbox>> {
    let filter = Some(Filter {
        labels: [(UID_LABEL.into(), uid.into())].into(),
    });
    let listed: Listed = call(socket, "ListPodSandbox", List { filter }).await?;
    Ok(listed.sandboxes)
}

async fn call<R: Message + Default>(
    socket: &Path,
    method: &str,
    question: impl Message,
) -> Result<R> {
    let exchange = async {
        let stream = TokioIo::new(UnixStream::connect(socket).await?);
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let question = question.encode_to_vec();
        let framed = [&[0][..], &(question.len() as u32).to_be_bytes(), &question].concat();
        let request = Request::post(format!(
            "http://localhost/runtime.v1.RuntimeService/{method}"
        ))
        .header(CONTENT_TYPE, "application/grpc")
        .header("te", "trailers")
        .body(Full::new(Bytes::from(framed)))?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let reply = http::read(body, LARGEST_REPLY).await?;
        // A failure has no message, only headers.
        ensure!(
            reply.len() >= FRAME_HEADER,
            "it refused: {:?}",
            head.headers.get("grpc-message")
        );
        Ok(R::decode(&reply[FRAME_HEADER..])?)
    };
    let outcome = timeout(TIMEOUT, exchange)
        .await
        .context("no answer came")
        .flatten();
    outcome.with_context(|| format!("{method} at {}", socket.display()))
}

#[cfg(test)]
mod tests {
    use hyper::{Response, server::conn::http2::Builder, service::service_fn};
    use tokio::net::UnixListener;

    use super::*;

    /// A runtime that lists this many sandboxes, whatever it is asked.
    fn listen(socket: &Path, count: usize) {
        let listener = UnixListener::bind(socket).unwrap();
        let answer = move |_| async move {
            let sandboxes = (0..count).map(|_| ListedSandbox::default()).collect();
            let framed = [vec![0; FRAME_HEADER], Listed { sandboxes }.encode_to_vec()].concat();
            anyhow::Ok(Response::new(Full::new(Bytes::from(framed))))
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service_fn(answer)),
                );
            }
        });
    }

    #[tokio::test]
    async fn of_two_runtimes_the_one_that_knows_the_agents_pod_is_asked() {
        let folder = tempfile::tempdir().unwrap();
        let [dockers, kubelets] = ["docker", "kubelet"].map(|name| folder.path().join(name));
        listen(&dockers, 0);
        listen(&kubelets, 1);
        let runtime = Runtime::new(vec![dockers, kubelets.clone()], "agent");
        assert_eq!(runtime.socket().await.unwrap(), kubelets);
    }
}
