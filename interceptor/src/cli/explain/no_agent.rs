//! Why a node has no agent: its DaemonSet passes it by, or has gone.

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::ConfigMap};
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::{
    cli::daemons::{COMPONENT, NAME},
    formats::{Cause, Finding},
};

const CLEARING: &str = "install it again under the same name and namespace: as it was, or with --set detach=true to clear the nodes";

/// `missing` says where no agent runs.
pub async fn why(client: &Client, missing: &anyhow::Error) -> Finding {
    let ours = format!("{NAME}=interceptor");
    let sets = Api::<DaemonSet>::all(client.clone())
        .list_metadata(&ListParams::default().labels(&ours))
        .await;
    if !sets.is_ok_and(|sets| sets.items.is_empty()) {
        return Finding::new(Cause::NoAgent, missing.to_string());
    }
    // Helm keeps this ConfigMap when it leaves the nodes as they are.
    let left = ListParams::default().labels(&format!("{ours},{COMPONENT}=leftovers"));
    let notices = Api::<ConfigMap>::all(client.clone())
        .list_metadata(&left)
        .await;
    let namespace = notices
        .ok()
        .and_then(|notices| notices.items.first()?.namespace());
    match namespace {
        Some(namespace) => Finding::new(
            Cause::Uninstalled,
            format!("Interceptor was uninstalled from {namespace}, and a node that it guarded still refuses every call"),
        )
        .fixed_by(CLEARING),
        None => Finding::new(Cause::NoAgent, format!("{missing}, and Interceptor is not installed"))
            .fixed_by(format!("install it; if it was removed, its nodes still refuse every call, so {CLEARING}")),
    }
}
