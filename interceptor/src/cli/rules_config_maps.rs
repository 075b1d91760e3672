//! Finds the chart's ConfigMap of access rules, in a cluster or among manifests.

use anyhow::{Context, Result};
use kube::core::{Request, params::ListParams};
use serde_json::Value;

use super::daemons;
use crate::{
    cluster::describe,
    policy::{AccessRules, RulesConfigMap},
};

const COMPONENT: &str = "app.kubernetes.io/component";

/// Those beside the agents. Anyone could put the labels on a ConfigMap elsewhere.
pub async fn of_cluster(client: &kube::Client) -> Result<Vec<Value>> {
    let wanted = ListParams::default().labels(&format!(
        "app.kubernetes.io/name=interceptor,{COMPONENT}=rules"
    ));
    let mut found = Vec::new();
    for namespace in daemons::our_namespaces(client).await? {
        let request =
            Request::new(format!("/api/v1/namespaces/{namespace}/configmaps")).list(&wanted)?;
        let list = client
            .request::<Value>(request)
            .await
            .map_err(describe)
            .context("reading the access rules")?;
        for mut object in list["items"].as_array().cloned().unwrap_or_default() {
            object["kind"] = "ConfigMap".into();
            found.push(object);
        }
    }
    Ok(found)
}

/// The first among `objects`, and its rules.
pub fn among(objects: &[Value]) -> Option<(RulesConfigMap, Result<AccessRules>)> {
    let is_ours = |object: &&Value| {
        object["kind"] == "ConfigMap"
            && object["metadata"]["labels"][COMPONENT] == "rules"
            && object["data"][RulesConfigMap::KEY].is_string()
    };
    let object = objects.iter().find(is_ours)?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let config_map = RulesConfigMap {
        namespace: text(&object["metadata"]["namespace"]),
        name: text(&object["metadata"]["name"]),
    };
    let rules = AccessRules::parse(&text(&object["data"][RulesConfigMap::KEY]));
    let rules =
        rules.with_context(|| format!("reading the rules in the ConfigMap {}", config_map.name));
    Some((config_map, rules))
}
