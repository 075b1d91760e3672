//! Reaches agents and servers: through the admin socket on a node, and from elsewhere by running
//! `interceptor relay` in their pods. The right to do that is the only authorisation there is.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
    pin::Pin,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{AttachParams, ListParams},
};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{pod_state::PodState, progress::Progress, release::container_of};
use crate::{
    cluster::describe,
    formats::{
        admin::Command,
        readiness::{self, Outstanding},
        report::Status,
    },
    model::MIRROR,
    support::admin::{self, RunDir},
};

/// The labels by which our pods are found.
pub const NAME: &str = "app.kubernetes.io/name";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// Every node but those of the kinds that the chart passes by.
const COULD_HAVE_AGENT: &str =
    "eks.amazonaws.com/compute-type notin (fargate,hybrid,auto),kubernetes.io/os!=windows";

/// Each is a connection through the API server to a kubelet.
pub const DAEMONS_AT_ONCE: usize = 64;

/// The pods could be listed, and none is an agent.
#[derive(Debug, thiserror::Error)]
#[error("no Interceptor agent runs {place}")]
pub struct NoAgent {
    place: String,
}

/// How daemons are reached from here.
pub enum Way {
    Socket(RunDir),
    Cluster(Client),
}

/// An agent or a server that can be asked.
pub enum Daemon {
    Local(PathBuf),
    Remote {
        pods: Box<Api<Pod>>,
        pod: String,
        node: String,
        image: String,
        state: PodState,
    },
}

/// The agent on duty first. With nobody on duty, one that is starting can say what it waits for.
fn local(run_dir: &RunDir) -> Vec<Daemon> {
    let on_duty = run_dir
        .instance_on_duty()
        .map(|instance| run_dir.socket_of(&instance));
    let mut sockets = run_dir.sockets();
    sockets.retain(|socket| admin::is_listening(socket));
    sockets.sort_by_key(|socket| Some(socket) != on_duty.as_ref());
    if sockets.is_empty() {
        sockets.push(run_dir.socket());
    }
    sockets.into_iter().map(Daemon::Local).collect()
}

impl Way {
    /// One agent for each node, and at least one.
    pub async fn agents(&self, node: Option<&str>) -> Result<Vec<Daemon>> {
        let mut agents = self.every_agent(node).await?;
        agents.dedup_by(|later, first| later.node() == first.node());
        let place = node.map_or("in this cluster".into(), |node| {
            format!("on the node {node}")
        });
        if agents.is_empty() {
            return Err(NoAgent { place }.into());
        }
        Ok(agents)
    }

    /// A node has two during an upgrade.
    pub async fn every_agent(&self, node: Option<&str>) -> Result<Vec<Daemon>> {
        Ok(match self {
            Self::Socket(run_dir) => {
                let agents = local(run_dir);
                if let Some(node) = node
                    && let Ok(Status { node: own, .. }) = agents[0].ask(&Command::Status).await
                {
                    ensure!(
                        own == node,
                        "this is the node {own}: for {node}, name a kubeconfig"
                    );
                }
                agents
            }
            Self::Cluster(client) => remote(client, agent_pods(client, node).await?),
        })
    }

    /// The nodes that none of these agents is on.
    pub async fn nodes_without(&self, agents: &[Daemon]) -> Result<Vec<String>> {
        let covered: HashSet<_> = agents.iter().map(Daemon::node).collect();
        let mut nodes = self.nodes(None).await?;
        nodes.retain(|name| !covered.contains(name.as_str()));
        Ok(nodes)
    }

    /// Those that could have an agent, and that fit the `selector`. From a node, none is known.
    pub async fn nodes(&self, selector: Option<&str>) -> Result<Vec<String>> {
        let Self::Cluster(client) = self else {
            return Ok(Vec::new());
        };
        let labels = Vec::from_iter([COULD_HAVE_AGENT].into_iter().chain(selector)).join(",");
        let nodes = Api::<Node>::all(client.clone())
            .list_metadata(&ListParams::default().labels(&labels))
            .await;
        let nodes = nodes.map_err(describe)?.into_iter();
        Ok(nodes.filter_map(|node| node.metadata.name).collect())
    }

    /// Every server. From a node there is no way to them.
    pub async fn servers(&self) -> Result<Vec<Daemon>> {
        let Self::Cluster(client) = self else {
            return Ok(Vec::new());
        };
        // A server needs no privilege, so it is known by its namespace, which only administrators can write to.
        let agents = agent_pods(client, None).await?;
        let ours: BTreeSet<_> = agents.iter().filter_map(ResourceExt::namespace).collect();
        let mut servers = labelled(client, "server", None).await?;
        servers.retain(|pod| ours.contains(&pod.namespace().unwrap_or_default()));
        Ok(remote(client, servers))
    }
}

/// Anyone can wear the labels, but only an administrator's pod shares the node's processes.
pub async fn agent_pods(client: &Client, node: Option<&str>) -> Result<Vec<Pod>> {
    let mut pods = labelled(client, "agent", node).await?;
    pods.retain(|pod| {
        pod.spec
            .as_ref()
            .is_some_and(|spec| spec.host_pid == Some(true))
    });
    Ok(pods)
}

/// Without mirror pods, which a node can make up in any namespace.
pub async fn labelled(client: &Client, component: &str, node: Option<&str>) -> Result<Vec<Pod>> {
    let labels = format!("{NAME}=interceptor,{COMPONENT}={component}");
    let mut wanted = ListParams::default().labels(&labels);
    wanted.field_selector = node.map(|node| format!("spec.nodeName={node}"));
    let mut pods = Api::<Pod>::all(client.clone())
        .list(&wanted)
        .await
        .map_err(describe)?
        .items;
    pods.retain(|pod| !pod.annotations().contains_key(MIRROR));
    Ok(pods)
}

/// By node, with a daemon that is ready before one that is not.
fn remote(client: &Client, mut pods: Vec<Pod>) -> Vec<Daemon> {
    let node_of = |pod: &Pod| {
        pod.spec
            .as_ref()
            .and_then(|spec| spec.node_name.clone())
            .unwrap_or_default()
    };
    pods.sort_by_key(|pod| (node_of(pod), !matches!(PodState::of(pod), PodState::Ready)));
    let daemon = |pod: Pod| Daemon::Remote {
        node: node_of(&pod),
        pods: Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default()).into(),
        pod: pod.name_any(),
        image: pod
            .spec
            .as_ref()
            .and_then(|spec| container_of(spec)?.image.clone())
            .unwrap_or_default(),
        state: PodState::of(&pod),
    };
    pods.into_iter().map(daemon).collect()
}

/// Each one's first answer, in order.
pub async fn ask_all<T: serde::de::DeserializeOwned>(
    daemons: &[Daemon],
    command: &Command,
) -> Vec<Result<T>> {
    let mut progress = Progress::of(daemons.len());
    // Unordered, so that one that is silent holds up no other.
    let mut answers: Vec<_> = stream::iter(daemons.iter().enumerate())
        .map(async |(index, daemon)| (index, daemon.ask(command).await))
        .buffer_unordered(DAEMONS_AT_ONCE)
        .inspect(|_| progress.advance())
        .collect()
        .await;
    answers.sort_by_key(|(index, _)| *index);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

impl Daemon {
    /// Whether Kubernetes has its pod for ready, and as staying.
    pub fn is_ready(&self) -> bool {
        matches!(
            self,
            Self::Remote {
                state: PodState::Ready,
                ..
            }
        )
    }

    /// Whether its pod is not ready, or that is not known. One that is leaving does not count.
    pub fn may_be_unready(&self) -> bool {
        matches!(
            self,
            Self::Local(_)
                | Self::Remote {
                    state: PodState::Unready(_),
                    ..
                }
        )
    }

    /// Its pod's name, or on a node its instance.
    pub fn name(&self) -> String {
        match self {
            Self::Local(socket) => {
                format!("agent {}", socket.file_stem().unwrap_or_default().display())
            }
            Self::Remote { pod, .. } => format!("pod {pod}"),
        }
    }

    /// What its probe says, if that fails. `relay` would ask the agent on duty instead.
    pub async fn obstacle(&self) -> Option<String> {
        let Self::Remote {
            state: PodState::Unready(why),
            ..
        } = self
        else {
            return match self.ask::<Outstanding>(&Command::Ready).await {
                Ok(outstanding) => {
                    readiness::is_blocking(&outstanding).then(|| readiness::describe(&outstanding))
                }
                Err(error) => Some(format!("{error:#}")),
            };
        };
        let probe = async {
            let mut said = String::new();
            self.exec(&["ready"])
                .await?
                .read_to_string(&mut said)
                .await?;
            anyhow::Ok(said)
        };
        let said = tokio::time::timeout(admin::TIMEOUT, probe)
            .await
            .ok()
            .and_then(Result::ok);
        said.map(|said| said.trim().into())
            .filter(|said: &String| !said.is_empty())
            .or(Some(why.clone()))
    }

    /// Its pod's. On a node that is not known.
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Local(_) => None,
            Self::Remote { pods, .. } => pods.namespace(),
        }
    }

    /// Its node's name.
    pub fn node(&self) -> &str {
        match self {
            Self::Local(_) => "this node",
            Self::Remote { node, .. } => node,
        }
    }

    /// Returns the stream of its answers.
    pub async fn send(&self, command: &Command) -> Result<Pin<Box<dyn AsyncRead>>> {
        match self {
            Self::Local(socket) => Ok(Box::pin(admin::send(socket, command).await?)),
            Self::Remote { .. } => {
                self.exec(&["relay", &serde_json::to_string(command)?])
                    .await
            }
        }
    }

    /// Runs `interceptor` with these words in its pod, and returns the output.
    async fn exec(&self, words: &[&str]) -> Result<Pin<Box<dyn AsyncRead>>> {
        let Self::Remote { pods, pod, .. } = self else {
            anyhow::bail!("it is in no pod that is known")
        };
        let command = [&["interceptor"], words].concat();
        let streams = AttachParams::default().stdin(true).stderr(false);
        let started = tokio::time::timeout(admin::TIMEOUT, pods.exec(pod, command, &streams)).await;
        let started = started
            .context("no answer came")
            .and_then(|process| process.map_err(describe));
        let mut process =
            started.with_context(|| format!("cannot run a command in the pod {pod}"))?;
        let output = process.stdout().context("the pod gave no output")?;
        // The relay ends with its input, which stays open for as long as `process` is kept here.
        Ok(Box::pin(output.chain(Keeping(process))))
    }

    /// Returns its first answer.
    pub async fn ask<T: serde::de::DeserializeOwned>(&self, command: &Command) -> Result<T> {
        admin::first(self.send(command).await?).await
    }
}

/// Reads as empty, and owns something meanwhile.
struct Keeping<T>(T);

impl<T> AsyncRead for Keeping<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut std::task::Context,
        _: &mut tokio::io::ReadBuf,
    ) -> std::task::Poll<std::io::Result<()>> {
        std::task::Poll::Ready(Ok(()))
    }
}
