//! The agent's own Node object: its takeover label and its start-up taint.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Api, Object, SharedInterest, objects::Raw};

/// The part of a Node that is read.
pub struct Node {
    pub labels: BTreeMap<String, String>,
}

impl Object for Node {
    const PLURAL: &'static str = "nodes";
    type Raw = Raw;

    fn from_raw(raw: Raw, _: &SharedInterest) -> Self {
        Self {
            labels: raw.metadata.labels.unwrap_or_default(),
        }
    }
}

/// Removes every taint with this key, and tells whether there was one.
pub async fn remove_taint(api: &Api, node: &str, key: &str) -> Result<bool> {
    let nodes = kube::Api::<v1::Node>::all;
    let mut object = api
        .call(async move |client| nodes(client).get(node).await)
        .await?;
    let mut taints = object
        .spec
        .take()
        .and_then(|spec| spec.taints)
        .unwrap_or_default();
    if taints.extract_if(.., |taint| taint.key == key).count() == 0 {
        return Ok(false);
    }
    // With the version, the patch fails if another controller has changed the taints meanwhile.
    let version = object.metadata.resource_version;
    let patch =
        Patch::Merge(json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}}));
    api.call(async move |client| {
        nodes(client)
            .patch_metadata(node, &PatchParams::default(), &patch)
            .await
    })
    .await?;
    Ok(true)
}
