//! Causes that lie in the node, its agent, or what that relies on.

use std::{fs, sync::atomic::Ordering::Relaxed};

use anyhow::Result;
use rustix::process::Signal;
use serde_json::json;

use super::Clinic;
use crate::{
    aws,
    process::{self, eventually, fails, until},
    world::{
        agent::{self, RUN_DIR},
        cluster::kubectl,
        fault_proxy::Fault,
        pod::pod,
    },
};

const VALUES: &str = "audit=true,takeoverLabel=take,requireImdsv2=true,containerRoles=true,session.policies=true,\
    exempt[0].namespace=kube-public,extraArgs.pod-rate=100,wire=false";

/// No agent, audit, standby and no wire, each ended by its own fix.
pub fn during_install(clinic: &Clinic) -> Result<()> {
    let cluster = &clinic.cluster;
    cluster.api.account("kube-public", "default", json!({}))?;
    let early = cluster.run(pod("shop/early").role("app"))?;
    clinic.diagnoses(&early.title, "no_agent", &["node1"])?;
    cluster.upgrade(&[VALUES])?;
    clinic.apply(&clinic.diagnoses(&early.title, "audit", &[])?)?;
    clinic.upgrade("")?;
    clinic.apply(&clinic.diagnoses(&early.title, "standby", &[])?)?;
    // It may have fetched from the real service, or not at all.
    clinic.diagnoses(&early.title, "not_known", &["before any agent"])?;
    early.gets("app")?;

    cluster.api.create(
        "/apis/node.k8s.io/v1/runtimeclasses",
        json!({"metadata": {"name": "gvisor"}, "handler": "runc"}),
    )?;
    let sandbox =
        crate::e2e::sandboxes::escaping("sandbox", "app").with("spec.runtimeClassName", "gvisor");
    let sandbox = cluster.run(sandbox)?;
    clinic.apply(&clinic.diagnoses(&sandbox.title, "wire_off", &[])?)?;
    clinic.upgrade("")?;
    eventually(10, || sandbox.gets("app"))?;
    clinic.diagnoses(&sandbox.title, "served", &[]).map(drop)
}

/// Of the real service, STS and the API server.
pub fn in_outages(clinic: &Clinic) -> Result<()> {
    let cluster = &clinic.cluster;
    cluster.sts.controls.lock().lifetime = Some(40);
    let brief = cluster.run(pod("shop/brief").role("brief"))?;
    brief.gets("brief")?;

    cluster.metadata.down.store(true, Relaxed);
    assert_eq!(brief.get("/latest/meta-data/hostname")?.status, 503);
    clinic.diagnoses(&brief.title, "metadata_down", &[])?;
    cluster.metadata.down.store(false, Relaxed);
    eventually(10, || brief.get("/latest/meta-data/hostname")?.text())?;

    cluster.sts.controls.lock().fault = Some(aws::Fault::Down);
    cluster.sts.controls.lock().lifetime = None;

    let late = cluster.run(pod("shop/late").role("late"))?;
    fails(late.fetch(), &["503"])?;
    clinic.diagnoses(&late.title, "no_session", &["sts:AssumeRole"])?;
    clinic.diagnoses(&brief.title, "renewal_failing", &["cannot be renewed"])?;
    cluster.sts.controls.lock().fault = None;

    cluster.proxy.set(Some(Fault::Down));
    let unheard = cluster.run(pod("shop/unheard").role("app"))?;
    fails(unheard.fetch(), &["404"])?;
    clinic.diagnoses(&unheard.title, "pod_unknown", &["its watch fails"])?;
    cluster.proxy.set(None);
    eventually(60, || unheard.gets("app"))?;
    clinic.diagnoses(&unheard.title, "served", &[]).map(drop)
}

/// An agent that cannot ask the runtime, has lost its checkpoint and its rules, or does not start.
pub fn across_restarts(clinic: &Clinic) -> Result<()> {
    let cluster = &clinic.cluster;
    clinic.upgrade("--set extraArgs.runtime-socket=/nowhere")?;
    let hook = json!({"postStart": {"exec": {"command": ["sleep", "600"]}}});
    let hooked = pod("shop/hooked")
        .annotate("container-roles", "app: app")
        .with("spec.containers.0.lifecycle", hook);
    let hooked = cluster.run(hooked)?;
    fails(hooked.fetch(), &["404"])?;
    clinic.diagnoses(&hooked.title, "container_unknown", &["--runtime-socket"])?;

    kubectl("-n kube-system delete configmap interceptor-rules")?;
    let crashed = agent::id()?;
    process::signal(crashed, Signal::STOP)?;
    fs::write(format!("{RUN_DIR}/checkpoint.json"), "{")?;
    process::signal(crashed, Signal::KILL)?;
    until(20, || Ok(agent::id()? != crashed))?;
    clinic.diagnoses("shop/early", "rules_unread", &[])?;
    clinic.upgrade("")?;
    clinic.diagnoses("shop/early", "not_known", &[])?;

    let absent = r#"{"spec":{"template":{"spec":{"containers":[{"name":"agent","image":"local/absent:1"}]}}}}"#;
    kubectl(&format!(
        "-n kube-system patch ds/interceptor --patch {absent}"
    ))?;
    kubectl("-n kube-system delete pod --selector app.kubernetes.io/component=agent")?;
    clinic
        .diagnoses("shop/early", "agent_silent", &["not ready"])
        .map(drop)
}
