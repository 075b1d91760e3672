//! Reaches agents and servers: through the admin socket on a node, and from elsewhere by running
//! `interceptor relay` in their pods. The right to do that is the only authorisation there is.

use std::{
    collections::{BTreeSet, HashSet},
    env,
    path::PathBuf,
    pin::Pin,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{AttachParams, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{output::Output, pod_state::PodState, progress::Progress};
use crate::{
    cluster::describe,
    formats::{
        admin::Command,
        readiness::{self, Outstanding},
    },
    model::MIRROR,
    support::admin::{self, RunDir},
};

/// The labels by which our pods are found.
pub const NAME: &str = "app.kubernetes.io/name";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// Nodes of these kinds are no EC2 instances that an agent could run on.
const COULD_HAVE_AGENT: &str = "eks.amazonaws.com/compute-type notin (fargate,hybrid)";

/// Each is a connection through the API server to a kubelet.
pub const DAEMONS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Reach {
    #[command(flatten)]
    pub output: Output,
    /// The namespace, unless the argument names one
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub place: Place,
}

// Not a doc comment, which clap would show in place of the command's own.
#[derive(clap::Args)]
pub struct Place {
    /// Only the agent on this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// Where the node's admin socket is; it is used when no kubeconfig is named
    #[arg(
        long,
        value_name = "FOLDER",
        env = "INTERCEPTOR_RUN_DIR",
        default_value = "/run/interceptor"
    )]
    run_dir: PathBuf,
}

#[derive(clap::Args)]
pub struct ClusterFlags {
    /// The kubeconfig file [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl ClusterFlags {
    /// Nothing is sent yet.
    pub async fn client(&self) -> Result<Client> {
        let file = self
            .kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let file = file.context("there is no kubeconfig, and no agent on this machine")?;
        let mut config = kube::Config::from_custom_kubeconfig(file, &options).await?;
        config.connect_timeout = Some(admin::TIMEOUT);
        config.default_retry = false;
        Ok(Client::try_from(config)?)
    }
}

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
        state: PodState,
    },
}

impl Place {
    /// By the node's socket if there is one and no kubeconfig is named, and else by the cluster.
    pub async fn way(&self) -> Result<Way> {
        let named = self.cluster.kubeconfig.is_some()
            || self.cluster.context.is_some()
            || env::var_os("KUBECONFIG").is_some();
        let as_plugin = env::args_os()
            .next()
            .is_some_and(|program| program.to_string_lossy().ends_with("kubectl-interceptor"));
        if named || as_plugin || !self.run_dir.exists() {
            return Ok(Way::Cluster(self.cluster.client().await?));
        }
        Ok(Way::Socket(RunDir(self.run_dir.clone())))
    }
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

    async fn every_agent(&self, node: Option<&str>) -> Result<Vec<Daemon>> {
        Ok(match self {
            Self::Socket(run_dir) => local(run_dir),
            Self::Cluster(client) => remote(client, agent_pods(client, node).await?),
        })
    }

    /// The daemons that [`Self::agents`] leaves out and that may not be ready: a node's second
    /// agent, and the servers.
    pub async fn unready_beside(&self, node: Option<&str>) -> Result<Vec<Daemon>> {
        let mut seen = HashSet::new();
        let mut others = self.every_agent(node).await?;
        others.retain(|agent| !seen.insert(agent.node().to_owned()));
        if node.is_none() {
            others.extend(self.servers().await?);
        }
        others.retain(|daemon| {
            matches!(
                daemon,
                Daemon::Local(_)
                    | Daemon::Remote {
                        state: PodState::Unready(_),
                        ..
                    }
            )
        });
        Ok(others)
    }

    /// The nodes that none of these agents is on.
    pub async fn nodes_without(&self, agents: &[Daemon]) -> Result<Vec<String>> {
        let Self::Cluster(client) = self else {
            return Ok(Vec::new());
        };
        let covered: HashSet<_> = agents.iter().map(Daemon::node).collect();
        let nodes = Api::<Node>::all(client.clone())
            .list_metadata(&ListParams::default().labels(COULD_HAVE_AGENT))
            .await;
        let names = nodes
            .map_err(describe)?
            .into_iter()
            .filter_map(|node| node.metadata.name);
        Ok(names
            .filter(|name| !covered.contains(name.as_str()))
            .collect())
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
