//! Asks the container runtime what the kubelet told it about a pod. No pod can write that.
//!
//! This is the little of the Container Runtime Interface that is needed: gRPC on a Unix socket.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, client::conn::http2, header::CONTENT_TYPE};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{net::UnixStream, time::timeout};
use tokio_util::task::AbortOnDropHandle;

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
    /// Where it may be. The first that exists is used.
    pub sockets: Vec<PathBuf>,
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

impl Runtime {
    /// The newest sandbox of the pod with this UID, or `None` if it has none yet.
    pub async fn sandbox(&self, uid: &str) -> Result<Option<Sandbox>> {
        let filter = Filter {
            labels: [(UID_LABEL.into(), uid.into())].into(),
        };
        let listed: Listed = self
            .call(
                "ListPodSandbox",
                List {
                    filter: Some(filter),
                },
            )
            .await?;
        let Some(newest) = listed
            .sandboxes
            .into_iter()
            .max_by_key(|sandbox| sandbox.created_at)
        else {
            return Ok(None);
        };
        let described: Described = self
            .call("PodSandboxStatus", Describe { id: newest.id })
            .await?;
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

    async fn call<R: Message + Default>(&self, method: &str, question: impl Message) -> Result<R> {
        let socket = self
            .sockets
            .iter()
            .find(|socket| socket.exists())
            .context("its socket is not there")?;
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
}

// The messages of `runtime.v1`, with just the fields that are used.

#[derive(Message)]
struct List {
    #[prost(message, tag = 1)]
    filter: Option<Filter>,
}

#[derive(Message)]
struct Filter {
    #[prost(btree_map = "string, string", tag = 3)]
    labels: BTreeMap<String, String>,
}

#[derive(Message)]
struct Listed {
    #[prost(message, repeated, tag = 1)]
    sandboxes: Vec<ListedSandbox>,
}

#[derive(Message)]
struct ListedSandbox {
    #[prost(string, tag = 1)]
    id: String,
    #[prost(int64, tag = 4)]
    created_at: i64,
}

#[derive(Message)]
struct Describe {
    #[prost(string, tag = 1)]
    id: String,
}

#[derive(Message)]
struct Described {
    #[prost(message, tag = 1)]
    status: Option<Status>,
}

#[derive(Message)]
struct Status {
    #[prost(message, tag = 2)]
    names: Option<Names>,
    #[prost(message, tag = 6)]
    linux: Option<Linux>,
    #[prost(btree_map = "string, string", tag = 7)]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 8)]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct Names {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    uid: String,
    #[prost(string, tag = 3)]
    namespace: String,
}

#[derive(Message)]
struct Linux {
    #[prost(message, tag = 1)]
    namespaces: Option<Namespaces>,
}

#[derive(Message)]
struct Namespaces {
    #[prost(message, tag = 2)]
    options: Option<NamespaceOptions>,
}

#[derive(Message)]
struct NamespaceOptions {
    #[prost(int32, tag = 1)]
    network: i32,
}
