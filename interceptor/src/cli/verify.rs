//! `verify`: shows from pods on every node that its role and secrets are out of their reach.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    daemons::{NAME, Way},
    output::{BAD, GOOD, NOTE, Output, PLAIN, paint, table},
    pod_state::PodState,
    progress::Progress,
    reach::ClusterFlags,
    release::{Release, container_of},
};
use crate::{
    cluster::describe,
    formats::exposure::{Attempt, Exposure},
    support::clock,
};

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor verify
  interceptor verify -o json > evidence.json";

/// Each has two pods.
const NODES_AT_ONCE: usize = 32;
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// Its value tells one run's pods from another's.
const LABEL: &str = "interceptor/verify";

#[derive(clap::Args)]
pub struct Flags {
    /// How long each pod may take
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Run the pods in this namespace [default: the release's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only the nodes with these labels, as in pool=web,zone!=a
    #[arg(short = 'l', long, value_name = "LABELS", conflicts_with = "node")]
    selector: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// With `-o json`, the output is a list of these.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Verified {
    node: String,
    time: Timestamp,
    result: Exposure,
    /// By the kind of pod: `unprivileged` and `hostNetwork`.
    pods: BTreeMap<&'static str, Vec<Attempt>>,
}

/// What all of one run's pods share.
struct Run {
    pods: Api<Pod>,
    id: String,
    /// It has the image, and the secrets to pull that with.
    agent: PodSpec,
    /// What the settings open, and no pod can tell from a role of its own.
    of_settings: Option<Attempt>,
    timeout: Duration,
}

/// Returns whether every node is closed.
pub async fn run(flags: &Flags) -> Result<bool> {
    let client = flags.cluster.client().await?;
    let mut nodes = Way::Cluster(client.clone())
        .nodes(flags.selector.as_deref())
        .await?;
    nodes.retain(|node| flags.node.as_ref().is_none_or(|only| only == node));
    let chosen = flags.node.as_ref().or(flags.selector.as_ref());
    ensure!(
        !nodes.is_empty(),
        "there is no node to check{}",
        chosen
            .map(|by| format!(": none fits {by}"))
            .unwrap_or_default()
    );
    let run = Run::new(&client, flags).await?;

    let mut progress = Progress::of(nodes.len());
    let checks = stream::iter(nodes)
        .map(|node| run.check(node))
        .buffer_unordered(NODES_AT_ONCE);
    let checked = tokio::select! {
        all = checks.inspect(|_| progress.advance()).collect::<Vec<_>>() => Some(all),
        () = interruption() => None,
    };
    drop(progress);
    let removed = run.remove_pods().await;
    let mut nodes = checked.context("it was interrupted")?;
    nodes.sort_by_key(|node| (std::cmp::Reverse(node.result), node.node.clone()));
    flags.output.show(&nodes, |nodes| text(nodes));
    removed?;
    Ok(nodes.iter().all(|node| node.result == Exposure::Closed))
}

/// Ctrl-C, or the end of a CI job.
async fn interruption() {
    use tokio::signal::unix::{SignalKind, signal};
    let terminated = async { signal(SignalKind::terminate()).ok()?.recv().await };
    tokio::select! {
        Ok(()) = tokio::signal::ctrl_c() => {}
        Some(()) = terminated => {}
    }
}

impl Run {
    async fn new(client: &Client, flags: &Flags) -> Result<Self> {
        let release = Release::all_in(client).await?.into_iter().next();
        let release = release.context("no Interceptor agent runs in this cluster")?;
        let namespace = flags.namespace.as_ref().unwrap_or(&release.rules.namespace);
        let is_default_role = release.settings()?.policy.discover_default_role;
        Ok(Self {
            pods: Api::namespaced(client.clone(), namespace),
            id: format!("{:08x}", fastrand::u32(..)),
            of_settings: is_default_role.then(|| {
                unsent(
                    Exposure::Open,
                    "--discover-default-role gives pods the node's role".into(),
                )
            }),
            agent: release.agent,
            timeout: flags.timeout,
        })
    }

    async fn check(&self, node: String) -> Verified {
        let from = async |host_network| {
            let attempts = self.attempts(&node, host_network).await;
            let mut attempts = attempts
                .unwrap_or_else(|error| vec![unsent(Exposure::NotChecked, format!("{error:#}"))]);
            attempts.extend(self.of_settings.clone());
            attempts
        };
        let (unprivileged, on_host) = tokio::join!(from(false), from(true));
        let pods = BTreeMap::from([("unprivileged", unprivileged), ("hostNetwork", on_host)]);
        let worst = pods.values().flatten().map(|attempt| attempt.result).max();
        Verified {
            node,
            time: clock::now(),
            result: worst.unwrap_or(Exposure::NotChecked),
            pods,
        }
    }

    async fn attempts(&self, node: &str, host_network: bool) -> Result<Vec<Attempt>> {
        let made = self
            .pods
            .create(&PostParams::default(), &self.pod(node, host_network)?)
            .await;
        let name = made.map_err(describe).context("making its pod")?.name_any();
        let deadline = Instant::now() + self.timeout;
        loop {
            sleep(LOOK_AGAIN).await;
            let pod = self.pods.get(&name).await.map_err(describe)?;
            let status = pod.status.clone().unwrap_or_default();
            let mut containers = status.container_statuses.into_iter().flatten();
            if let Some(ended) = containers.find_map(|container| container.state?.terminated) {
                let report = ended.message.unwrap_or_default();
                return serde_json::from_str(&report)
                    .context("its pod gave no report, as that of an older release would");
            }
            ensure!(
                status.phase.as_deref() != Some("Failed"),
                "its pod failed: {}",
                status.message.unwrap_or_default()
            );
            match PodState::of(&pod) {
                _ if Instant::now() < deadline => {}
                PodState::Unready(why) => bail!("its pod did not end in time: {why}"),
                _ => bail!("its pod did not end in time"),
            }
        }
    }

    fn pod(&self, node: &str, host_network: bool) -> Result<Pod> {
        let agent = container_of(&self.agent).context("the agent has no container")?;
        let container = json!({
            "name": "verify",
            "image": agent.image,
            "imagePullPolicy": agent.image_pull_policy,
            "args": ["self-test", "/dev/termination-log"],
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65532,
                "readOnlyRootFilesystem": true,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        });
        Ok(serde_json::from_value(json!({
            "metadata": {"generateName": "interceptor-verify-", "labels": {NAME: "interceptor", LABEL: self.id}},
            "spec": {
                "nodeName": node,
                "hostNetwork": host_network,
                "restartPolicy": "Never",
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "tolerations": [{"operator": "Exists"}],
                "imagePullSecrets": self.agent.image_pull_secrets,
                "containers": [container],
            },
        }))?)
    }

    /// At once, since a node that is down would never confirm it.
    async fn remove_pods(&self) -> Result<()> {
        let selector = format!("{LABEL}={}", self.id);
        let ours = ListParams::default().labels(&selector);
        let removed = self
            .pods
            .delete_collection(&DeleteParams::default().grace_period(0), &ours)
            .await;
        removed
            .map(drop)
            .map_err(describe)
            .with_context(|| format!("deleting the pods labelled {selector}"))
    }
}

fn unsent(result: Exposure, detail: String) -> Attempt {
    Attempt {
        by: String::new(),
        what: "the node's role and secrets".into(),
        result,
        detail,
    }
}

fn text(nodes: &[Verified]) -> String {
    let word = |result| match result {
        Exposure::Closed => paint(GOOD, "closed"),
        Exposure::NotChecked => paint(NOTE, "not checked"),
        Exposure::Open => paint(BAD, "OPEN"),
    };
    let mut rows = Vec::new();
    let mut notes = Vec::new();
    for Verified { node, pods, .. } in nodes {
        let worst = |kind| {
            pods[kind]
                .iter()
                .map(|attempt| attempt.result)
                .max()
                .unwrap_or(Exposure::NotChecked)
        };
        rows.push([
            paint(PLAIN, node),
            word(worst("unprivileged")),
            word(worst("hostNetwork")),
        ]);
        for (kind, attempts) in pods {
            for Attempt {
                by, what, detail, ..
            } in attempts
                .iter()
                .filter(|attempt| attempt.result != Exposure::Closed)
            {
                notes.push([node, *kind, by, what, detail].map(|cell| paint(PLAIN, cell)));
            }
        }
    }
    let closed = nodes
        .iter()
        .filter(|node| node.result == Exposure::Closed)
        .count();
    let parts = [
        table(Some(["NODE", "UNPRIVILEGED POD", "HOSTNETWORK POD"]), rows),
        table(None, notes),
        format!(
            "{closed} of {} nodes are closed, by IPv4 and IPv6.",
            nodes.len()
        ),
    ];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n")
}
