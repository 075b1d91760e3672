//! The agent's own Node object: its takeover label and its start-up taint.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::{Api, Keep, Object, objects::Raw};

pub struct Node {
    pub labels: BTreeMap<String, String>,
}

impl Object for Node {
    const PLURAL: &'static str = "nodes";
    type Raw = Raw;

    fn from_raw(raw: Raw, _: &Keep) -> Self {
        Self { labels: raw.metadata.labels.unwrap_or_default() }
    }
}

/// Removes every taint with this key, and tells whether there was one.
pub async fn remove_taint(api: &Api, node: &str, key: &str) -> Result<bool> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Spec {
        taints: Vec<Taint>,
    }
    #[derive(Deserialize)]
    struct Taint {
        key: String,
    }

    let path = format!("/api/v1/nodes/{node}");
    let taints = api.read::<Raw<Spec>>(&path).await?.spec.taints;
    let ours = taints.iter().enumerate().rev().filter(|(_, taint)| taint.key == key);
    // The test fails the patch if another controller has moved the taints meanwhile.
    let steps = ours.flat_map(|(index, _)| {
        let taint = format!("/spec/taints/{index}");
        [
            json!({"op": "test", "path": format!("{taint}/key"), "value": key}),
            json!({"op": "remove", "path": taint}),
        ]
    });
    let steps: Vec<_> = steps.collect();
    if steps.is_empty() {
        return Ok(false);
    }
    api.patch(&path, &steps.into()).await.map(|()| true)
}
