//! The chart's hook for `onUninstall: detach`: runs `detach` on every node, and names those that it missed.
//!
//! Helm waits for a Job and not for a DaemonSet, so this Job makes the DaemonSet and waits for it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, PostParams},
};
use tokio::time::{Instant, sleep};

use crate::{
    cli::output,
    cluster::{Api, Events, node},
    model,
    settings::ApiFlags,
    startup,
};

const POLL: Duration = Duration::from_millis(500);

// Not a doc comment, which clap would show in place of the command's own.
#[derive(clap::Args)]
pub struct Flags {
    /// A DaemonSet, in JSON, whose pods are ready once their node is clear
    #[arg(long, env = "INTERCEPTOR_DAEMON_SET")]
    daemon_set: String,
    /// How long to wait for the nodes
    #[arg(long, value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Also remove this taint from each node that is clear
    #[arg(long)]
    startup_taint: Option<String>,
    /// The pod that this runs in, which gets the Event
    #[arg(long, env = "POD_NAME")]
    pod: String,
    #[arg(long, env = "POD_UID")]
    pod_uid: String,
    #[command(flatten)]
    api: ApiFlags,
}

/// How far the DaemonSet has come.
#[derive(Default)]
struct Progress {
    cleared: Vec<String>,
    missed: Vec<String>,
    is_complete: bool,
}

/// It reports a failure and succeeds all the same, since a hook that fails holds up the removal.
pub async fn run(flags: &Flags) {
    if let Err(error) = detach_all(flags).await {
        output::error(&error.context("nodes may still have the hooks"));
    }
}

async fn detach_all(flags: &Flags) -> Result<()> {
    let deadline = Instant::now() + flags.timeout;
    let api = startup::connect(&flags.api).await?;
    let mut manifest: DynamicObject =
        serde_json::from_str(&flags.daemon_set).context("reading the DaemonSet")?;
    // It goes with this pod, even if this process is killed.
    let owner = serde_json::json!({"apiVersion": "v1", "kind": "Pod", "name": flags.pod, "uid": flags.pod_uid});
    manifest
        .owner_references_mut()
        .push(serde_json::from_value(owner)?);
    let set = DetachSet {
        api: api.clone(),
        namespace: manifest.namespace().unwrap_or_default(),
        name: manifest.name_any(),
    };

    let mut progress = set.advance(&manifest).await;
    while !progress.as_ref().is_ok_and(|progress| progress.is_complete) && Instant::now() < deadline
    {
        sleep(POLL).await;
        progress = set.advance(&manifest).await;
    }
    let Progress {
        cleared,
        missed,
        is_complete,
    } = progress?;
    output::print(format_args!("Detached {} node(s).", cleared.len()));
    if !is_complete {
        let nodes = if missed.is_empty() {
            "nodes that got no pod".into()
        } else {
            missed.join(", ")
        };
        let message = format!(
            "could not reach {nodes}: reboot each, or run `interceptor detach` there as root"
        );
        output::warning(&message);
        let own = model::Pod {
            namespace: set.namespace.clone(),
            name: flags.pod.clone(),
            uid: flags.pod_uid.clone(),
            ..model::Pod::default()
        };
        Events::new(api.clone(), String::new())
            .record(&own, "NodesNotDetached", &message)
            .await;
    }
    if let Some(taint) = &flags.startup_taint {
        for name in &cleared {
            if let Err(error) = node::remove_taint(&api, name, taint).await {
                output::warning(&format!(
                    "{name} may still have the taint {taint}: {error:#}"
                ));
            }
        }
    }
    set.delete().await
}

struct DetachSet {
    api: Arc<Api>,
    namespace: String,
    name: String,
}

impl DetachSet {
    /// Makes it unless it is there, and looks at its pods.
    async fn advance(&self, manifest: &DynamicObject) -> Result<Progress> {
        let get_or_create = async move |client| {
            let sets = self.sets(client);
            match sets.get_opt(&self.name).await? {
                Some(set) => Ok(set),
                None => sets.create(&PostParams::default(), manifest).await,
            }
        };
        let set = self
            .api
            .call(get_or_create)
            .await
            .context("making the DaemonSet")?;
        let selector =
            ListParams::default().labels(&format!("app.kubernetes.io/component={}", self.name));
        let list = async move |client| {
            kube::Api::<Pod>::namespaced(client, &self.namespace)
                .list(&selector)
                .await
        };
        let mut pods = self.api.call(list).await.context("listing its pods")?.items;
        pods.retain(|pod| {
            pod.owner_references()
                .iter()
                .any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
        });

        let (ready, unready): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| is_ready(pod));
        let status = &set.data["status"];
        let is_counted = status["observedGeneration"].is_number();
        Ok(Progress {
            is_complete: is_counted
                && unready.is_empty()
                && status["desiredNumberScheduled"] == ready.len(),
            cleared: ready.into_iter().filter_map(node_of).collect(),
            missed: unready.into_iter().filter_map(node_of).collect(),
        })
    }

    async fn delete(&self) -> Result<()> {
        let delete = async move |client| {
            self.sets(client)
                .delete(&self.name, &DeleteParams::background())
                .await
        };
        self.api
            .call(delete)
            .await
            .map(drop)
            .context("deleting the DaemonSet")
    }

    fn sets(&self, client: kube::Client) -> kube::Api<DynamicObject> {
        kube::Api::namespaced_with(
            client,
            &self.namespace,
            &ApiResource::erase::<DaemonSet>(&()),
        )
    }
}

fn is_ready(pod: &Pod) -> bool {
    let mut containers = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten());
    containers.any(|container| container.ready)
}

/// Until it is scheduled, a DaemonSet's pod names its node only in its affinity.
fn node_of(pod: &Pod) -> Option<String> {
    let spec = pod.spec.clone()?;
    spec.node_name.or_else(|| {
        let required = spec
            .affinity?
            .node_affinity?
            .required_during_scheduling_ignored_during_execution?;
        required
            .node_selector_terms
            .into_iter()
            .next()?
            .match_fields?
            .pop()?
            .values?
            .pop()
    })
}
