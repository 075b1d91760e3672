//! IRSA's real webhook, and pods that use a real SDK under it.

use std::process::Command;

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use super::{
    KUBECONFIG, NODE_IP,
    cluster::{Cluster, kubectl},
    daemon,
    pod::{Spec, pod},
    write,
};
use crate::{
    aws,
    process::{Daemon, eventually, has},
    stage,
};

const PORT: u16 = 8443;

/// Starts it, and has STS trust the cluster's issuer.
pub fn start(cluster: &Cluster) -> Result<Daemon> {
    cluster.sts.controls.lock().cluster_keys = cluster.api.get("/openid/v1/jwks")?;
    let pair = cluster.authority.issue(&[NODE_IP])?;
    let mut webhook = Command::new(stage::part(
        "irsa-webhook/bin/amazon-eks-pod-identity-webhook",
    ));
    webhook.args([
        "--in-cluster=false".into(),
        format!("--kubeconfig={KUBECONFIG}"),
        format!("--port={PORT}"),
        format!("--aws-default-region={}", aws::REGION),
        format!("--tls-cert={}", write("webhook/tls.pem", pair.certificate)?),
        format!("--tls-key={}", write("webhook/tls.key", pair.key)?),
    ]);
    let webhook = daemon("irsa-webhook", &mut webhook)?;
    let hook = json!({
        "name": "irsa.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1beta1"], "failurePolicy": "Ignore",
        "clientConfig": {"url": format!("https://{NODE_IP}:{PORT}/mutate"), "caBundle": STANDARD.encode(cluster.authority.certificate())},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
    });
    cluster.api.create(
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
        json!({"metadata": {"name": "irsa"}, "webhooks": [hook]}),
    )?;
    Ok(webhook)
}

/// Waits until it gives new pods of this account in `shop` their role.
pub fn until_it_knows(account: &str) -> Result<()> {
    let manifest = write("trial.json", pod("shop/trial").account(account).manifest)?;
    eventually(30, || {
        has(
            kubectl(&format!("create --dry-run=server -o json -f {manifest}"))?,
            &["AWS_ROLE_ARN"],
        )
    })
}

/// Lets a pod run [`sdk`].
pub fn with_sdk(spec: Spec) -> Spec {
    spec.with_host_files().env("AWS_ENDPOINT_URL_STS", aws::STS)
}

/// A command that prints the region, and the key that the SDK for Rust finds with the pod's own environment.
pub fn sdk() -> String {
    format!("/host{} --once", stage::built("rust-sdk").display())
}
