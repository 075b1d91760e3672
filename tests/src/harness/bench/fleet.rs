//! One server replica, and 1,000 simulated agents that all start at once with empty caches.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use super::{
    arena::STS_DELAY,
    report::{percentile, record_ours},
    scale::{add_namespaces, in_parallel},
};
use crate::{
    aws, pki,
    process::{self, RUNTIME, cpu_seconds, eventually, mebibytes, pause, resident},
    world::{self, KUBECONFIG, NODE_IP, agent::cli, api::digest, daemon, pod::pod, rig::Rig},
};

/// A large cluster.
pub const NODES: usize = 1000;
const PODS_PER_NODE: usize = 30;
/// Pods with one namespace, service account and role, which share a session.
const REPLICAS: usize = 10;
const NAMESPACES: usize = 300;
/// How many requests an agent has in flight at most.
const AGENT_REQUESTS: usize = 4;
/// The chart's `startupSpread`.
const SPREAD: Duration = Duration::from_secs(10);

/// Times the restart against a cold server, and then a warm one.
pub fn fleet() -> Result<()> {
    let rig = Rig::start()?;
    rig.sts.controls.lock().delay = STS_DELAY;
    add_namespaces(&rig.api, NAMESPACES)?;
    rig.api.account("kube-system", "interceptor", json!({}))?;
    rig.api.create(
        "/api/v1/namespaces/kube-system/configmaps",
        json!({"metadata": {"name": "interceptor-server"}}),
    )?;
    let tokens = in_parallel(NODES, |node| {
        let agent = pod(&format!("kube-system/agent{node}"))
            .account("interceptor")
            .with("spec.nodeName", format!("worker{node}"));
        rig.api.token(
            &rig.api.get(&agent.create(&rig.api)?.path)?,
            "interceptor-server",
        )
    })?;
    let asks = in_parallel(NODES * PODS_PER_NODE, |index| {
        let workload = index / REPLICAS;
        let name = format!("app{index}");
        let namespace = format!("team{}", workload % NAMESPACES);
        let role = format!("role{workload}");
        let spec = pod(&format!("{namespace}/{name}"))
            .role(&role)
            .with("spec.nodeName", format!("worker{}", index % NODES));
        let seen = digest(&[("role", &role), ("allowed-roles", r#"["*"]"#)]);
        Ok(json!({"namespace": namespace, "pod": name, "podUid": spec.create(&rig.api)?.uid, "annotations": seen}).to_string())
    })?;

    let pair = rig.authority.issue(&[NODE_IP])?;
    let began = Instant::now();
    let certificate = world::write("server.pem", pair.certificate)?;
    let key = world::write("server.key", pair.key)?;
    let flags = format!(
        "server --instance=server --advertise={NODE_IP} --kubeconfig={KUBECONFIG} --sts-endpoint={} \
         --tls-cert={certificate} --tls-key={key} --log-level=warn",
        aws::STS
    );
    let server = daemon("server", &mut cli(&flags))?;
    eventually(120, || process::run(&mut cli("ready --instance=server")))?;
    record_ours(
        "Fleet: the server's start, with 31,000 pods",
        "s",
        began.elapsed().as_secs_f64(),
    )?;

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(
        rig.authority.certificate().as_bytes(),
    )?)?;
    let tls = rustls::ClientConfig::builder_with_provider(pki::crypto())
        .with_safe_default_protocol_versions()?;
    let tls = Arc::new(tls.with_root_certificates(roots).with_no_client_auth());
    for caches in ["cold", "warm"] {
        let began = Instant::now();
        let spent = cpu_seconds(server.id())?;
        let called = rig.sts.calls("").len();
        let agents = (0..NODES).map(|node| {
            restart(
                &tls,
                node,
                &tokens[node],
                asks[node..].iter().step_by(NODES),
            )
        });
        let waits: Vec<_> = RUNTIME
            .block_on(try_join_all(agents))?
            .into_iter()
            .flatten()
            .collect();
        let at = format!("Fleet restart, {caches} server");
        let calls = rig.sts.calls("").split_off(called);
        let busiest = calls.iter().map(|first| {
            calls
                .iter()
                .filter(|call| call.at >= first.at && (call.at - first.at).as_secs() == 0)
                .count()
        });
        record_ours(
            format!("{at}: all 30,000 served"),
            "s",
            began.elapsed().as_secs_f64(),
        )?;
        record_ours(
            format!("{at}: one session, p99"),
            "s",
            percentile(&waits, 99) / 1000.0,
        )?;
        record_ours(format!("{at}: STS calls"), "count", calls.len() as f64)?;
        record_ours(
            format!("{at}: STS calls in the busiest second"),
            "count",
            busiest.max().unwrap_or(0) as f64,
        )?;
        record_ours(
            format!("{at}: the server's CPU"),
            "s",
            cpu_seconds(server.id())? - spent,
        )?;
    }
    record_ours(
        "Fleet: the server's resident memory",
        "MiB",
        resident(server.id())?,
    )?;
    record_ours(
        "Fleet: the server's peak memory",
        "MiB",
        mebibytes(&format!("/proc/{}/status", server.id()), "VmHWM")?,
    )?;
    pause(15);
    record_ours(
        "Fleet: the server's resident memory, 15 s later",
        "MiB",
        resident(server.id())?,
    )
}

/// Asks as an agent does: each pod at a random moment of the spread, and again after a failure.
async fn restart(
    tls: &rustls::ClientConfig,
    node: usize,
    token: &str,
    asks: impl Iterator<Item = &String>,
) -> Result<Vec<u64>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_local_address(Some(
        [127, 1, (node / 250) as u8, (node % 250 + 1) as u8].into(),
    ));
    let connector = hyper_rustls::HttpsConnectorBuilder::new()
        .with_tls_config(tls.clone())
        .https_only();
    let client = Client::builder(TokioExecutor::new())
        .build(connector.enable_http1().enable_http2().wrap_connector(tcp));
    let at_once = tokio::sync::Semaphore::new(AGENT_REQUESTS);
    let fetch = async |ask: &String| {
        tokio::time::sleep(SPREAD.mul_f64(fastrand::f64())).await;
        let began = Instant::now();
        for failures in 0..10 {
            let turn = at_once.acquire().await?;
            let request = hyper::Request::post(format!("https://{NODE_IP}:9610/v1/session"));
            let request = request
                .header("authorization", format!("Bearer {token}"))
                .body(Full::<Bytes>::from(ask.clone()))?;
            if let Ok(reply) = client.request(request).await {
                let served = reply.status().is_success();
                let _ = reply.into_body().collect().await;
                if served {
                    return Ok(began.elapsed().as_micros() as u64);
                }
            }
            drop(turn);
            tokio::time::sleep(Duration::from_millis(200 << failures)).await;
        }
        bail!("the server never served {ask}")
    };
    stream::iter(asks)
        .map(fetch)
        .buffer_unordered(PODS_PER_NODE)
        .try_collect()
        .await
}
