//! The tool that is being replaced: a small stand-in, or a real kube2iam, behind the same DNAT rule.

use std::{env, net::IpAddr, process::Command, sync::Arc};

use anyhow::{Context, Result};
use bytes::Bytes;
use hyper::Request;
use interceptor_tests::client::ROLES;
use serde_json::Value;

use super::{
    NODE_IP, PROXIED_KUBECONFIG, World, agent,
    api::{Api, items},
    daemon,
    pod::annotation,
};
use crate::{
    aws::{self, Metadata, Sts},
    http::{self, Reply, reply},
    process::{Daemon, eventually, sh},
};

/// Names a kube2iam binary.
pub const KUBE2IAM: &str = "INTERCEPTOR_KUBE2IAM";
/// The session name of what the stand-in gives out.
pub const SESSION: &str = "old-agent";
/// kube2iam's.
pub const PORT: u16 = 8181;

/// Adds or deletes kube2iam's rule.
pub fn dnat(on: bool) -> Result<()> {
    sh(&dnat_script(on, NODE_IP, PORT)).map(drop)
}

/// Adds or deletes the rule that sends a node's pods to an old agent.
pub fn dnat_script(on: bool, address: &str, port: u16) -> String {
    let verb = if on { "--append" } else { "--delete" };
    format!(
        "iptables-legacy --table nat {verb} PREROUTING --in-interface veth+ --protocol tcp \
         --destination 169.254.169.254 --dport 80 --jump DNAT --to-destination {address}:{port}"
    )
}

/// Returns when it answers. [`dnat`] sends pods to it.
pub fn start_kube2iam(node: &str, flags: &str) -> Result<Daemon> {
    let binary = env::var_os(KUBE2IAM)
        .with_context(|| format!("set {KUBE2IAM} to the path of a kube2iam binary"))?;
    let mut command = Command::new(binary);
    command.args([
        "--kubeconfig",
        PROXIED_KUBECONFIG,
        "--node",
        node,
        "--base-role-arn",
        aws::BASE,
        "--log-level=warn",
    ]);
    command.envs([
        ("AWS_REGION", aws::REGION),
        ("AWS_ENDPOINT_URL_STS", aws::STS),
        ("AWS_ENDPOINT_URL_EC2", aws::STS),
    ]);
    let kube2iam = daemon("kube2iam", command.args(flags.split_whitespace()))?;
    eventually(30, || agent::page(PORT, "/latest/meta-data/instance-id"))?;
    Ok(kube2iam)
}

/// Like both tools, it finds the pod by its IP address and passes other paths on.
struct StandIn {
    api: Api,
    sts: Arc<Sts>,
    metadata: Arc<Metadata>,
}

/// Pods are sent to it at once.
pub fn start_stand_in(world: &World) -> Result<()> {
    let stand_in = Arc::new(StandIn {
        api: world.api.clone(),
        sts: world.sts.clone(),
        metadata: world.metadata.clone(),
    });
    http::listen(format!("{NODE_IP}:{PORT}").parse()?, move |stream| {
        let stand_in = stand_in.clone();
        let from = stream.peer_addr();
        async move {
            let from = from?.ip();
            http::serve(stream, |request| async {
                stand_in.respond(from, request).await.ok()
            })
            .await;
            anyhow::Ok(())
        }
    })?;
    dnat(true)
}

impl StandIn {
    async fn respond(&self, from: IpAddr, request: Request<Bytes>) -> Result<Reply> {
        let Some(asked) = request.uri().path().strip_prefix(ROLES) else {
            return Ok(self.metadata.respond(from, &request));
        };
        let pods = self
            .api
            .send(
                "GET",
                &format!("/api/v1/pods?fieldSelector=status.podIP%3D{from}"),
                &Value::Null,
            )
            .await?;
        let pods: Value = serde_json::from_str(&pods)?;
        let role = items(&pods["items"])
            .first()
            .and_then(|pod| pod["metadata"]["annotations"][annotation("role")].as_str());
        Ok(match role {
            Some(role) if asked.is_empty() => reply(200, role.to_owned()),
            Some(role) if asked == role => reply(200, self.sts.document(role, SESSION)),
            Some(_) => reply(403, "Invalid role"),
            None => reply(404, ""),
        })
    }
}
