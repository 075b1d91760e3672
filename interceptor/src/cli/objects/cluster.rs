//! The objects of a cluster.

use std::collections::HashSet;

use anyhow::{Context, Result};
use kube::core::{Request, params::ListParams};
use serde_json::{Value, json};

use super::{
    tidy,
    workloads::{ACCOUNT_KEYS, mentions, roles_in_texts},
};
use crate::{cli::output, cluster::describe};

/// kubectl's own size.
const PAGE: u32 = 500;

/// Each built-in kind that matters, with its group and its plural.
const KINDS: [(&str, &str, &str); 9] = [
    (
        "NetworkPolicy",
        "apis/networking.k8s.io/v1",
        "networkpolicies",
    ),
    ("Pod", "api/v1", "pods"),
    ("ReplicationController", "api/v1", "replicationcontrollers"),
    ("Deployment", "apis/apps/v1", "deployments"),
    ("ReplicaSet", "apis/apps/v1", "replicasets"),
    ("StatefulSet", "apis/apps/v1", "statefulsets"),
    ("DaemonSet", "apis/apps/v1", "daemonsets"),
    ("Job", "apis/batch/v1", "jobs"),
    ("CronJob", "apis/batch/v1", "cronjobs"),
];

/// A cluster, or one namespace of it.
pub struct Cluster {
    pub client: kube::Client,
    pub namespace: Option<String>,
}

impl Cluster {
    /// Every kind that matters, and each custom resource that has the annotation `role_key` anywhere
    /// or, `with_accounts`, names a service account.
    pub async fn objects(&self, role_key: &str, with_accounts: bool) -> Result<Vec<Value>> {
        let mut objects = Vec::new();
        objects.extend(match &self.namespace {
            Some(name) => vec![self.get(&format!("/api/v1/namespaces/{name}")).await?],
            None => {
                self.list("Namespace", "/api/v1/namespaces", |_| true)
                    .await?
            }
        });
        let accounts = with_accounts.then_some(("ServiceAccount", "api/v1", "serviceaccounts"));
        // Of one owner's equal pods, one is enough.
        let mut seen = HashSet::new();
        let mut is_new = |object: &Value| {
            let metadata = &object["metadata"];
            let likeness = json!([
                metadata["ownerReferences"][0]["uid"],
                metadata["annotations"][role_key]
            ]);
            object["kind"] != "Pod" || likeness[0].is_null() || seen.insert(likeness.to_string())
        };
        for (kind, group, plural) in KINDS.into_iter().chain(accounts) {
            objects.extend(
                self.list(kind, &self.path(group, plural), &mut is_new)
                    .await?,
            );
        }
        let mut keys = vec![role_key];
        if with_accounts {
            keys.extend(ACCOUNT_KEYS);
        }
        objects.extend(self.custom_resources(&keys).await);
        Ok(objects)
    }

    /// Those that have the annotation `role_key` in a text, as CI runners keep their pod templates.
    pub async fn config_maps_with(&self, role_key: &str) -> Result<Vec<Value>> {
        let has_role = |object: &Value| !roles_in_texts(object, role_key).is_empty();
        self.list("ConfigMap", &self.path("api/v1", "configmaps"), has_role)
            .await
    }

    /// One object, by its path.
    pub async fn get(&self, path: &str) -> Result<Value> {
        let request = hyper::Request::get(path).body(Vec::new())?;
        self.client
            .request(request)
            .await
            .map_err(describe)
            .with_context(|| format!("reading {path}"))
    }

    /// One that makes no pod at this moment, as a schedule may not, would otherwise go unseen.
    async fn custom_resources(&self, keys: &[&str]) -> Vec<Value> {
        let or_warn = |listed: Result<Vec<Value>>| {
            listed.unwrap_or_else(|error| {
                output::warning(&format!("some custom resources are left out: {error:#}"));
                Vec::new()
            })
        };
        let is_namespaced = |definition: &Value| definition["spec"]["scope"] == "Namespaced";
        let definitions = self
            .list(
                "",
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                is_namespaced,
            )
            .await;
        let mut objects = Vec::new();
        for definition in or_warn(definitions) {
            let spec = &definition["spec"];
            let mut versions = spec["versions"].as_array().into_iter().flatten();
            let Some(version) = versions.find(|version| version["served"] == true) else {
                continue;
            };
            let [kind, group, version, plural] = [
                &spec["names"]["kind"],
                &spec["group"],
                &version["name"],
                &spec["names"]["plural"],
            ]
            .map(|text| text.as_str().unwrap_or_default());
            let path = self.path(&format!("apis/{group}/{version}"), plural);
            objects.extend(or_warn(
                self.list(kind, &path, |object| {
                    keys.iter().any(|key| mentions(object, key))
                })
                .await,
            ));
        }
        objects
    }

    fn path(&self, group: &str, plural: &str) -> String {
        match &self.namespace {
            Some(namespace) => format!("/{group}/namespaces/{namespace}/{plural}"),
            None => format!("/{group}/{plural}"),
        }
    }

    async fn list(
        &self,
        kind: &str,
        path: &str,
        mut is_wanted: impl FnMut(&Value) -> bool,
    ) -> Result<Vec<Value>> {
        let mut objects = Vec::new();
        let mut params = ListParams::default().limit(PAGE);
        loop {
            let page = self
                .client
                .request::<Value>(Request::new(path).list(&params)?)
                .await;
            let mut page = page
                .map_err(describe)
                .with_context(|| format!("listing {path}"))?;
            for mut object in page["items"]
                .as_array_mut()
                .map(std::mem::take)
                .unwrap_or_default()
            {
                object["kind"] = kind.into();
                tidy(&mut object);
                objects.extend(is_wanted(&object).then_some(object));
            }
            params.continue_token = page["metadata"]["continue"]
                .as_str()
                .filter(|token| !token.is_empty())
                .map(Into::into);
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }
}
