//! A migration from a real kiam, whose server is on one node and whose agent is on the other.

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::Dial;
use serde_json::json;

use crate::{
    aws::{self, BASE, REGION, STS_NAME},
    process::{Daemon, eventually, has},
    world::{
        CA, FILES, KUBECONFIG, agent,
        api::items,
        cluster::{Cluster, laptop},
        daemon,
        node::Node,
        old_agent,
        pod::{Pod, annotation, pod},
        write,
    },
};

/// Names a static kiam binary.
pub const KIAM: &str = "INTERCEPTOR_KIAM";
const LABEL: &str = "interceptor";
const AGENT_PORT: u16 = 3100;
const SERVER_PORT: u16 = 9610;

/// kiam's server, in a pod with a network of its own, as its chart runs it.
struct Server {
    pod: Pod,
    address: String,
    /// The flags that name the certificate, which its agent shares.
    tls: String,
}

impl Server {
    fn install(cluster: &Cluster) -> Result<Self> {
        let binary = env::var_os(KIAM)
            .with_context(|| format!("set {KIAM} to the path of a kiam binary"))?;
        fs::copy(binary, format!("{FILES}/kiam"))?;
        cluster
            .api
            .account("kube-system", "kiam-server", json!({}))?;
        let spec = pod("kube-system/kiam-server")
            .account("kiam-server")
            .env("AWS_CA_BUNDLE", CA)
            .with(
                "spec.hostAliases.+",
                json!({"ip": aws::HOST, "hostnames": [STS_NAME]}),
            )
            .with(
                "spec.volumes.+",
                json!({"name": "files", "hostPath": {"path": FILES}}),
            )
            .with(
                "spec.containers.0.volumeMounts.+",
                json!({"name": "files", "mountPath": FILES}),
            );
        let pod = cluster.run(spec)?;
        let address = cluster.address_of(&pod)?;
        let pair = cluster.authority.issue(&[&address])?;
        let certificate = write("kiam.pem", pair.certificate)?;
        let key = write("kiam.key", pair.key)?;
        let tls = format!("--cert={certificate} --key={key} --ca={CA}");
        Ok(Self { pod, address, tls })
    }

    /// A new process has to fetch the node's credentials again.
    fn start_anew(&self) -> Result<()> {
        let script = format!(
            "test ! -e /kiam.pid || {{ kill -9 $(cat /kiam.pid); sleep 1; }}
            {FILES}/kiam server {} --bind=0.0.0.0:{SERVER_PORT} --kubeconfig={KUBECONFIG} \
                --role-base-arn={BASE} --assume-role-arn=kiam-server --region={REGION} >/kiam.log 2>&1 &
            echo $! >/kiam.pid",
            self.tls
        );
        self.pod.sh(&script)?;
        eventually(30, || has(self.pod.sh("cat /kiam.log")?, &["listening"]))
    }

    fn start_agent(&self, node: &Node) -> Result<Daemon> {
        node.sh(&old_agent::dnat_script(true, node.address, AGENT_PORT))?;
        let mut command = node.command();
        command.args([
            &format!("{FILES}/kiam"),
            "agent",
            "--gateway-timeout-creation=30s",
        ]);
        command.arg(format!("--host={}", node.address));
        command.arg(format!("--server-address={}:{SERVER_PORT}", self.address));
        daemon("kiam-agent", command.args(self.tls.split(' ')))
    }
}

/// Only kiam answers `/ping` at the metadata address.
fn is_served_by_kiam(pod: &Pod) -> Result<bool> {
    Ok(pod.get("/ping")?.body == "pong")
}

/// Labels a node, and returns its warnings once its agent is in `mode`.
fn move_node(node: &Node, label: Option<&str>, mode: &str) -> Result<String> {
    node.label(LABEL, label)?;
    eventually(30, || {
        let status = agent::json(&mut laptop(&format!("status --node {}", node.name)))?;
        let status = items(&status).first().context("the node has no agent")?;
        ensure!(status["mode"] == mode, "{status}");
        Ok(status["warnings"].to_string())
    })
}

/// The server's node is taken over first, and kiam goes on serving the other.
pub fn from_kiam() -> Result<()> {
    let cluster = Cluster::of(2, "cgroupfs")?;
    let [control, worker] = [&cluster.nodes[0], &cluster.nodes[1]];
    cluster.api.namespace("shop", &[])?;
    let permitted = json!({"metadata": {"annotations": {annotation("permitted"): ".*"}}});
    cluster.api.patch("/api/v1/namespaces/shop", permitted)?;
    let server = Server::install(&cluster)?;
    server.start_anew()?;
    let _agent = server.start_agent(worker)?;
    let app = |role: &str| cluster.run(pod(&format!("shop/{role}")).role(role).on(worker.name));
    let cart = app("cart")?;
    let session = eventually(40, || cart.gets("cart"))?.session;
    assert!(is_served_by_kiam(&cart)?);

    cluster.upgrade(&[
        "profile=kiam",
        &format!("baseRoleArn={BASE}"),
        &format!("takeoverLabel={LABEL}"),
    ])?;
    has(
        move_node(control, Some("true"), "active")?,
        &["no kube2iam or kiam agent"],
    )?;
    server.start_anew()?;
    let billing = app("billing")?;
    eventually(40, || billing.gets("billing"))?;
    assert!(is_served_by_kiam(&billing)?);

    eventually(20, || cart.gets("cart"))?;
    cart.keep_fetching(Dial::default(), 50)?;
    let warnings = move_node(worker, Some("true"), "active")?;
    ensure!(
        !warnings.contains("no kube2iam or kiam agent"),
        "{warnings}"
    );
    assert!(!is_served_by_kiam(&cart)? && !cart.leaks());
    assert_eq!(cart.gets("cart")?.session, session);
    move_node(worker, None, "standby")?;
    assert!(is_served_by_kiam(&cart)?);
    cart.tally()?.ensure_all("cart")
}
