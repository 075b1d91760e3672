//! A real node: controller manager, scheduler, kubelet, containerd and CNI, and the chart on it.

use std::{fs, ops::Deref, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{
    CA, FILES, KUBECONFIG, NODE, NODE_IP, World, agent,
    api::{items, text},
    daemon,
    pod::{IMAGE, Pod, Spec},
    write,
};
use crate::{
    aws,
    process::{self, Daemon, command, eventually},
    stage,
};

pub const NODE_PATH: &str = "/api/v1/nodes/node1";
const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/interceptor";
const CONTROLLERS: &str = "daemonset,deployment,replicaset,serviceaccount,root-ca-cert-publisher,garbagecollector,nodelifecycle,namespace,job";

pub struct Node {
    world: World,
    _daemons: Vec<Daemon>,
}

/// A tool that acts on the sealed cluster.
pub fn tool(line: &str) -> Command {
    let mut command = command(line);
    command.env("KUBECONFIG", KUBECONFIG).env("HOME", FILES);
    command
}

pub fn kubectl(words: &str) -> Result<String> {
    process::run(&mut tool(&format!("kubectl {words}")))
}

/// `interceptor` as on a laptop: through the kubeconfig.
pub fn laptop(words: &str) -> Command {
    let mut command = agent::cli(words);
    command.env("KUBECONFIG", KUBECONFIG);
    command
}

impl Node {
    /// With the chart installed and ready, and the namespace `shop`, which allows every role.
    pub fn start(values: &[&str]) -> Result<Self> {
        let node = Self::bare()?;
        node.upgrade(values)?;
        Ok(node)
    }

    /// Without the chart.
    pub fn bare() -> Result<Self> {
        let node = Self::with_driver("cgroupfs")?;
        node.api.namespace("shop", &["*"])?;
        Ok(node)
    }

    pub fn with_driver(driver: &str) -> Result<Self> {
        let world = World::start(
            "--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction",
        )?;
        let containerd = start_containerd(driver)?;
        let shared = format!(
            "--kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0 --kube-api-qps=200"
        );
        let mut controllers = command(&format!(
            "kube-controller-manager {shared} --root-ca-file={CA} --controllers={CONTROLLERS}"
        ));
        let daemons = vec![
            containerd,
            start_kubelet(driver)?,
            daemon("kube-controller-manager", &mut controllers)?,
            daemon(
                "kube-scheduler",
                &mut command(&format!("kube-scheduler {shared}")),
            )?,
        ];
        import("interceptor")?;
        eventually(90, || {
            let node = world.api.get(NODE_PATH)?;
            ensure!(
                is_ready(&node) && node["spec"]["taints"].is_null(),
                "the node is not ready"
            );
            world
                .api
                .get("/api/v1/namespaces/kube-system/configmaps/kube-root-ca.crt")?;
            world
                .api
                .get("/api/v1/namespaces/default/serviceaccounts/default")
        })?;
        Ok(Self {
            world,
            _daemons: daemons,
        })
    }

    /// Installs or upgrades the chart with just these values, and does not wait.
    pub fn helm(&self, values: &[&str]) -> Result<String> {
        self.helm_release("interceptor", values)
    }

    /// The same for the release of this name.
    pub fn helm_release(&self, release: &str, values: &[&str]) -> Result<String> {
        let mut helm = tool(&format!(
            "helm upgrade --install --reset-values --namespace kube-system {release}"
        ));
        helm.arg(stage::checkout("deploy/chart"));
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

    pub fn rolled_out(&self) -> Result<()> {
        let set = self.api.get(DAEMON_SET)?;
        let status = &set["status"];
        let current = status["observedGeneration"] == set["metadata"]["generation"];
        let done = status["updatedNumberScheduled"] == 1 && status["numberAvailable"] == 1;
        let pods = self.pods_of("agent")?;
        ensure!(
            current && done && pods.len() == 1 && is_ready(&pods[0]),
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
        process::sh("cat /var/log/pods/kube-system_interceptor*/*/*.log").unwrap_or_default()
    }

    pub fn run(&self, spec: Spec) -> Result<Pod> {
        spec.create(&self.api)?.running()
    }

    pub fn run_all(&self, specs: impl IntoIterator<Item = Spec>) -> Result<Vec<Pod>> {
        let made: Vec<_> = specs
            .into_iter()
            .map(|spec| spec.create(&self.api))
            .collect::<Result<_>>()?;
        made.into_iter().map(Pod::running).collect()
    }

    /// Hands the pod to the kubelet as a file.
    pub fn run_static(&self, spec: Spec) -> Result<Pod> {
        write(
            &format!(
                "manifests/{}.json",
                text(&spec.manifest["metadata"]["name"])
            ),
            &spec.manifest,
        )?;
        spec.known_as("").running()
    }

    pub fn remove(&self, pod: &Pod) -> Result<()> {
        self.api.delete(&pod.path)?;
        self.gone(pod)
    }

    pub fn gone(&self, pod: &Pod) -> Result<()> {
        eventually(60, || {
            process::fails(self.api.get(&pod.path).map(drop), &["not found"])
        })
    }

    pub fn address_of(&self, pod: &Pod) -> Result<String> {
        eventually(30, || {
            self.api.get(&pod.path)?["status"]["podIP"]
                .as_str()
                .map(String::from)
                .context("it has no IP")
        })
    }

    /// Leaves new pods only `count` addresses, so that they must reuse them.
    pub fn limit_addresses(&self, count: u8) -> Result<()> {
        // containerd reads its CNI folder again when a file there is written to, but not when one is replaced.
        write_cni(200, 199 + count)?;
        process::sh(&format!("echo >> {FILES}/cni/pods.conflist; sleep 1")).map(drop)
    }

    pub fn label(&self, key: &str, value: Option<&str>) -> Result<()> {
        self.api
            .patch(NODE_PATH, json!({"metadata": {"labels": {key: value}}}))
            .map(drop)
    }
}

pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// Imports one of the images that `cargo xtask` has made.
pub fn import(image: &str) -> Result<()> {
    // Without this file containerd reads the archive's other index, and completes the image's name.
    let script = r#"tar --delete oci-layout < "$0" | ctr --namespace k8s.io images import -"#;
    process::run(
        Command::new("sh")
            .args(["-ec", script])
            .arg(stage::built(&format!("images/{image}.tar"))),
    )
    .map(drop)
}

fn write_cni(first: u8, last: u8) -> Result<()> {
    let v4 = json!({"subnet": "198.51.100.0/24", "rangeStart": format!("198.51.100.{first}"), "rangeEnd": format!("198.51.100.{last}")});
    let ipam = json!({"type": "host-local", "ranges": [[v4]], "routes": [{"dst": "0.0.0.0/0"}]});
    write(
        "cni/pods.conflist",
        json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}),
    )
    .map(drop)
}

fn start_containerd(driver: &str) -> Result<Daemon> {
    write_cni(2, 254)?;
    let plugins = process::sh(r#"dirname "$(command -v host-local)""#)?;
    let config = format!(
        r#"version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{ bin_dir = {plugins:?}, conf_dir = "{FILES}/cni" }}
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        options = {{ SystemdCgroup = {} }}"#,
        driver == "systemd"
    );
    let containerd = daemon(
        "containerd",
        command("containerd --config").arg(write("containerd.toml", config)?),
    )?;
    eventually(30, || {
        process::run(&mut command("ctr --connect-timeout 100ms version"))
    })?;
    import("tools")?;
    Ok(containerd)
}

fn start_kubelet(driver: &str) -> Result<Daemon> {
    fs::create_dir_all(format!("{FILES}/manifests"))?;
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "cgroupDriver": driver, "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "staticPodPath": format!("{FILES}/manifests"), "volumePluginDir": format!("{FILES}/volume-plugins"),
        "maxPods": 250, "resolvConf": "", "makeIPTablesUtilChains": false,
        // The machine may have swap, a full disk and no CAP_SYS_RESOURCE.
        "failSwapOn": false, "oomScoreAdj": 0, "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "50Mi"},
        "featureGates": {"KubeletInUserNamespace": true, "KubeletCrashLoopBackOffMax": true},
        "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    });
    let config = write("kubelet.json", config)?;
    daemon(
        "kubelet",
        &mut command(&format!(
            "kubelet --config={config} --kubeconfig={FILES}/node1-kubeconfig --node-ip={NODE_IP} --hostname-override={NODE}"
        )),
    )
}

impl Deref for Node {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}
