//! A real cluster: controller manager, scheduler and nodes, and the chart on it.

use std::{ops::Deref, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    CA, FILES, KUBECONFIG, World, agent,
    api::items,
    daemon,
    node::Node,
    pod::{Pod, Spec},
};
use crate::{
    aws,
    process::{self, Daemon, command, eventually},
    stage,
};

/// The first node's place in the API.
pub const NODE_PATH: &str = "/api/v1/nodes/node1";
const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/interceptor";
const CONTROLLERS: &str = "daemonset,deployment,replicaset,serviceaccount,root-ca-cert-publisher,garbagecollector,nodelifecycle,namespace,job";

/// Its processes end with it.
pub struct Cluster {
    world: World,
    /// A lone node shares the harness's namespaces, so a scenario reaches its files and ports directly.
    pub nodes: Vec<Node>,
    _daemons: Vec<Daemon>,
}

/// A tool that acts on the sealed cluster.
pub fn tool(line: &str) -> Command {
    let mut command = command(line);
    command.env("KUBECONFIG", KUBECONFIG).env("HOME", FILES);
    command
}

/// Its output.
pub fn kubectl(words: &str) -> Result<String> {
    process::run(&mut tool(&format!("kubectl {words}")))
}

/// Its output. It acts in the chart's namespace.
pub fn helm(words: &str) -> Result<String> {
    process::run(&mut tool(&format!("helm --namespace kube-system {words}")))
}

/// `interceptor` as on a laptop: through the kubeconfig.
pub fn laptop(words: &str) -> Command {
    let mut command = agent::cli(words);
    command.env("KUBECONFIG", KUBECONFIG);
    command
}

impl Cluster {
    /// One node, with the chart installed and ready, and the namespace `shop`, which allows every role.
    pub fn start(values: &[&str]) -> Result<Self> {
        let cluster = Self::bare()?;
        cluster.upgrade(values)?;
        Ok(cluster)
    }

    /// The same without the chart.
    pub fn bare() -> Result<Self> {
        let cluster = Self::of(1, "cgroupfs")?;
        cluster.api.namespace("shop", &["*"])?;
        Ok(cluster)
    }

    /// This many nodes with this cgroup driver, all ready, and nothing on them.
    pub fn of(count: usize, driver: &str) -> Result<Self> {
        let world = World::start(
            "--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction",
        )?;
        let shared = format!(
            "--kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0 --kube-api-qps=200"
        );
        let mut controllers = command(&format!(
            "kube-controller-manager {shared} --root-ca-file={CA} --controllers={CONTROLLERS}"
        ));
        let daemons = vec![
            daemon("kube-controller-manager", &mut controllers)?,
            daemon(
                "kube-scheduler",
                &mut command(&format!("kube-scheduler {shared}")),
            )?,
        ];
        let nodes = match count {
            1 => vec![Node::here(&world.api, driver)?],
            _ => (1..=count)
                .map(|number| Node::apart(&world.api, number))
                .collect::<Result<_>>()?,
        };
        eventually(90, || {
            for node in &nodes {
                let object = world.api.get(&node.path())?;
                ensure!(
                    is_ready(&object) && object["spec"]["taints"].is_null(),
                    "{} is not ready",
                    node.name
                );
            }
            world
                .api
                .get("/api/v1/namespaces/kube-system/configmaps/kube-root-ca.crt")?;
            world
                .api
                .get("/api/v1/namespaces/default/serviceaccounts/default")
        })?;
        Ok(Self {
            world,
            nodes,
            _daemons: daemons,
        })
    }

    /// Gives every node one of the images that `cargo xtask` has made.
    pub fn import(&self, image: &str) -> Result<()> {
        self.nodes.iter().try_for_each(|node| node.import(image))
    }

    /// Installs or upgrades the chart with just these values, and does not wait.
    pub fn helm(&self, values: &[&str]) -> Result<String> {
        self.helm_release("interceptor", values)
    }

    /// The same for the release of this name.
    pub fn helm_release(&self, release: &str, values: &[&str]) -> Result<String> {
        self.helm_chart(release, &stage::checkout("deploy/chart"), values)
    }

    /// The same with another chart.
    pub fn helm_chart(&self, release: &str, chart: &Path, values: &[&str]) -> Result<String> {
        let mut helm = tool(&format!(
            "helm upgrade --install --reset-values --namespace kube-system {release}"
        ));
        helm.arg(chart);
        let ours = [
            "image.repository=local/interceptor",
            "image.tag=test",
            "image.pullPolicy=Never",
            &format!("sts.endpoint={}", aws::STS),
        ];
        process::run(
            helm.args(
                ours.iter()
                    .chain(values)
                    .map(|value| format!("--set={value}")),
            ),
        )
    }

    /// The same, and waits until the rollout is complete.
    pub fn upgrade(&self, values: &[&str]) -> Result<()> {
        self.helm(values)?;
        eventually(120, || self.rolled_out()).map_err(|error| error.context(self.logs()))
    }

    /// Fails unless each node has just the newest agent, and every agent and server is ready.
    pub fn rolled_out(&self) -> Result<()> {
        let set = self.api.get(DAEMON_SET)?;
        let status = &set["status"];
        let current = status["observedGeneration"] == set["metadata"]["generation"];
        let count = self.nodes.len();
        let done = status["updatedNumberScheduled"] == count && status["numberAvailable"] == count;
        let pods = self.pods_of("agent")?;
        ensure!(
            current && done && pods.len() == count && pods.iter().all(is_ready),
            "the rollout is not complete: {status}"
        );
        let servers = self.pods_of("server")?;
        ensure!(
            servers
                .iter()
                .all(|server| is_ready(server) && server["metadata"]["deletionTimestamp"].is_null()),
            "a server is not ready"
        );
        Ok(())
    }

    /// The chart's pods: of the `agent` or the `server`.
    pub fn pods_of(&self, component: &str) -> Result<Vec<Value>> {
        self.api.list(&format!(
            "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/component%3D{component}"
        ))
    }

    /// How often the kubelets have restarted the agents' containers.
    pub fn agent_restarts(&self) -> Result<u64> {
        let restarts = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["restartCount"]
                .as_u64()
                .unwrap_or(0)
        };
        Ok(self.pods_of("agent")?.iter().map(restarts).sum())
    }

    /// What the chart's pods have logged.
    pub fn logs(&self) -> String {
        let of_node = |node: &Node| node.sh("cat /var/log/pods/kube-system_interceptor*/*/*.log");
        self.nodes.iter().flat_map(of_node).collect()
    }

    /// Creates a pod, and waits until it runs.
    pub fn run(&self, spec: Spec) -> Result<Pod> {
        spec.create(&self.api)?.running()
    }

    /// The same for many at once.
    pub fn run_all(&self, specs: impl IntoIterator<Item = Spec>) -> Result<Vec<Pod>> {
        let made: Vec<_> = specs
            .into_iter()
            .map(|spec| spec.create(&self.api))
            .collect::<Result<_>>()?;
        made.into_iter().map(Pod::running).collect()
    }

    /// Deletes a pod, and waits until it is gone.
    pub fn remove(&self, pod: &Pod) -> Result<()> {
        self.api.delete(&pod.path)?;
        self.gone(pod)
    }

    /// Waits until the kubelet has ended a deleted pod.
    pub fn gone(&self, pod: &Pod) -> Result<()> {
        eventually(60, || {
            process::fails(self.api.get(&pod.path).map(drop), &["not found"])
        })
    }

    /// Waits until the API server knows a pod's IP address.
    pub fn address_of(&self, pod: &Pod) -> Result<String> {
        eventually(30, || {
            self.api.get(&pod.path)?["status"]["podIP"]
                .as_str()
                .map(String::from)
                .context("it has no IP")
        })
    }
}

/// By the condition of a pod or a node.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

impl Deref for Cluster {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}
