//! The harness's own client of the API server.

use std::time::Duration;

use anyhow::{Context, Result};
use hyper::{Request, header::CONTENT_TYPE};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use super::pod::annotation;
use crate::process::{RUNTIME, eventually, patience};

/// It acts as an administrator, and never retries.
#[derive(Clone)]
pub struct Api(kube::Client);

impl Api {
    /// Nothing is sent yet.
    pub(super) fn connect(kubeconfig: &str) -> Result<Self> {
        RUNTIME.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig)?;
            let mut config =
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
            config.default_retry = false;
            config.connect_timeout = Some(Duration::from_secs(5));
            Ok(Self(config.try_into()?))
        })
    }

    /// For callers that are async already.
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        let kind = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(body)?
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, kind)
            .body(body)?;
        let answer = tokio::time::timeout(patience(30), self.0.request_text(request)).await;
        answer?.with_context(|| format!("{method} {path}"))
    }

    fn json(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_str(
            &RUNTIME.block_on(self.send(method, path, body))?,
        )?)
    }

    /// A GET whose answer is not JSON.
    pub fn text(&self, path: &str) -> Result<String> {
        RUNTIME.block_on(self.send("GET", path, &Value::Null))
    }

    /// One object.
    pub fn get(&self, path: &str) -> Result<Value> {
        self.json("GET", path, &Value::Null)
    }

    /// The items of a collection.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path)?["items"].take())?)
    }

    /// Returns it as it was stored.
    pub fn create(&self, path: &str, object: Value) -> Result<Value> {
        self.json("POST", path, &object)
    }

    /// A merge patch.
    pub fn patch(&self, path: &str, patch: Value) -> Result<Value> {
        self.json("PATCH", path, &patch)
    }

    /// It does not wait for the object to go.
    pub fn delete(&self, path: &str) -> Result<()> {
        self.json("DELETE", path, &Value::Null).map(drop)
    }

    /// Makes a namespace whose `allowed-roles` are these, or that has no rule.
    pub fn namespace(&self, name: &str, allowed: &[&str]) -> Result<()> {
        let annotations = if allowed.is_empty() {
            json!({})
        } else {
            rule(allowed)
        };
        self.create(
            "/api/v1/namespaces",
            json!({"metadata": {"name": name, "annotations": annotations}}),
        )?;
        self.account(name, "default", json!({}))
    }

    /// Replaces a namespace's `allowed-roles`.
    pub fn allow(&self, namespace: &str, allowed: &[&str]) -> Result<()> {
        self.patch(
            &format!("/api/v1/namespaces/{namespace}"),
            json!({"metadata": {"annotations": rule(allowed)}}),
        )
        .map(drop)
    }

    /// Makes a RuntimeClass of this name.
    pub fn runtime_class(&self, name: &str, handler: &str) -> Result<()> {
        let class = json!({"metadata": {"name": name}, "handler": handler});
        self.create("/apis/node.k8s.io/v1/runtimeclasses", class)
            .map(drop)
    }

    /// Makes a service account, unless it is there.
    pub fn account(&self, namespace: &str, name: &str, annotations: Value) -> Result<()> {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
        let account = json!({"metadata": {"name": name, "annotations": annotations}});
        // The controller manager may have made it first, and admission may still see an ended namespace of this name.
        eventually(10, || {
            self.create(&path, account.clone())
                .or_else(|refusal| self.get(&format!("{path}/{name}")).or(Err(refusal)))
        })
        .map(drop)
    }

    /// A service account's token that is bound to `pod`, as the kubelet would project it.
    pub fn token(&self, pod: &Value, audience: &str) -> Result<String> {
        let [namespace, account] = [
            &pod["metadata"]["namespace"],
            &pod["spec"]["serviceAccountName"],
        ]
        .map(text);
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]});
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        Ok(text(
            &self.create(
                &path,
                json!({"spec": {"audiences": [audience], "boundObjectRef": bound}}),
            )?["status"]["token"],
        ))
    }
}

fn rule(allowed: &[&str]) -> Value {
    json!({annotation("allowed-roles"): json!(allowed).to_string()})
}

/// Empty if it is no string.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Empty if it is no list.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// What an agent tells the server that it has seen: a pod's annotations, then its namespace's.
pub fn digest(annotations: &[(&str, &str)]) -> String {
    let pairs: Vec<_> = annotations
        .iter()
        .map(|(key, value)| (annotation(key), value))
        .collect();
    let hash = ring::digest::digest(
        &ring::digest::SHA256,
        json!([false, pairs]).to_string().as_bytes(),
    );
    hash.as_ref()[..16]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
