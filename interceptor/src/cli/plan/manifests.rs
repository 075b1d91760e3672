//! The workloads, namespaces and NetworkPolicies of a cluster, or of manifest files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kube::core::{Request, params::ListParams};
use serde_json::Value;

use crate::{
    cli::{files::read_text, rule_books},
    cluster::describe,
    support::yaml,
};

/// It is read whole, and takes many times its size once parsed.
const LARGEST_FILE: u64 = 64 * 1024 * 1024;

/// Each kind, where the API server lists it, and where its pod template is.
const KINDS: [(&str, &str, Option<&str>); 9] = [
    ("Namespace", "/api/v1/namespaces", None),
    (
        "NetworkPolicy",
        "/apis/networking.k8s.io/v1/networkpolicies",
        None,
    ),
    ("Pod", "/api/v1/pods", Some("")),
    (
        "Deployment",
        "/apis/apps/v1/deployments",
        Some("/spec/template"),
    ),
    (
        "ReplicaSet",
        "/apis/apps/v1/replicasets",
        Some("/spec/template"),
    ),
    (
        "StatefulSet",
        "/apis/apps/v1/statefulsets",
        Some("/spec/template"),
    ),
    (
        "DaemonSet",
        "/apis/apps/v1/daemonsets",
        Some("/spec/template"),
    ),
    ("Job", "/apis/batch/v1/jobs", Some("/spec/template")),
    (
        "CronJob",
        "/apis/batch/v1/cronjobs",
        Some("/spec/jobTemplate/spec/template"),
    ),
];

/// The pod template of a workload that no other of these kinds controls.
pub fn template(object: &Value) -> Option<&Value> {
    let kind = |object: &Value| KINDS.iter().find(|(kind, ..)| object["kind"] == *kind);
    let mut owners = object["metadata"]["ownerReferences"]
        .as_array()
        .into_iter()
        .flatten();
    // A ReplicaSet of an unknown controller stands for it, unless it is an old one with no pods.
    let retired = object["kind"] == "ReplicaSet" && object["spec"]["replicas"] == 0;
    if retired || owners.any(|owner| kind(owner).is_some()) {
        return None;
    }
    object
        .pointer(kind(object).map_or(Some("/spec/template"), |(.., place)| *place)?)
        .filter(|template| template["spec"].is_object())
}

/// Lists every kind that matters, in all namespaces.
pub async fn of_cluster(client: kube::Client, with_accounts: bool) -> Result<Vec<Value>> {
    let mut objects = rule_books::of_cluster(&client).await?;
    let accounts = with_accounts.then_some(("ServiceAccount", "/api/v1/serviceaccounts", None));
    for (kind, path, place) in KINDS.into_iter().chain(accounts) {
        let mut params = ListParams::default().limit(500);
        loop {
            let page = client
                .request::<Value>(Request::new(path).list(&params)?)
                .await
                .map_err(describe);
            let mut page = page.with_context(|| format!("listing {path}"))?;
            for mut object in page["items"]
                .as_array_mut()
                .map(std::mem::take)
                .unwrap_or_default()
            {
                object["kind"] = kind.into();
                // It is most of an object's size.
                object["metadata"]["managedFields"] = Value::Null;
                if place.is_none() || template(&object).is_some() {
                    objects.push(object);
                }
            }
            params.continue_token = page["metadata"]["continue"]
                .as_str()
                .filter(|token| !token.is_empty())
                .map(Into::into);
            if params.continue_token.is_none() {
                break;
            }
        }
    }
    Ok(objects)
}

/// Files, folders of them, or `-` for standard input.
pub fn of_files(paths: &[PathBuf]) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for path in paths {
        if path.is_dir() {
            let is_manifest = |path: &Path| {
                path.is_dir()
                    || path.extension().is_some_and(|extension| {
                        extension == "yaml" || extension == "yml" || extension == "json"
                    })
            };
            let mut inside: Vec<_> = fs::read_dir(path)?
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| is_manifest(path))
                .collect();
            inside.sort();
            objects.extend(of_files(&inside)?);
        } else {
            let file = if path == "-" {
                Path::new("/dev/stdin")
            } else {
                path
            };
            let documents = read_text(file, LARGEST_FILE).and_then(|text| parse(&text));
            objects.extend(documents.with_context(|| format!("reading {}", path.display()))?);
        }
    }
    Ok(objects)
}

fn parse(text: &str) -> Result<Vec<Value>> {
    let documents = serde_json::from_str(text)
        .map(|document| vec![document])
        .or_else(|_| yaml::documents(text))?;
    let unlisted = |document: Value| {
        document["items"]
            .as_array()
            .cloned()
            .unwrap_or(vec![document])
    };
    let mut objects: Vec<_> = documents
        .into_iter()
        .flat_map(unlisted)
        .filter(Value::is_object)
        .collect();
    objects.iter_mut().for_each(drop_nulls);
    Ok(objects)
}

/// To Kubernetes, a key with no value is no key.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
