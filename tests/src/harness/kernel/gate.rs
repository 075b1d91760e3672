//! A change goes ahead only if every pod that is served now would still be served.

use std::fs;

use anyhow::Result;
use interceptor_tests::client::{Dial, NODE_ROLE, ROLES};
use rustix::process::Signal;
use serde_json::json;

use super::hand_over::waiting_for;
use crate::{
    aws::BASE,
    process::{self, Daemon, attempt, eventually, fails, has, throughout, until},
    seal,
    world::{
        NODE, NODE_IP,
        agent::{self, Launch, launch, status_becomes},
        old_agent,
        pod::pod,
        rig::Rig,
    },
};

fn agent_named(instance: &'static str, flags: &str) -> Launch {
    Launch {
        instance,
        ..launch(&format!("--base-role-arn={BASE} {flags}"))
    }
}

/// Starts an agent that must stop at the gate, and say these things.
fn blocked(flags: &str, says: &[&str]) -> Result<Daemon> {
    let agent = agent_named("blocked", flags).spawn()?;
    eventually(20, || has(waiting_for("blocked")?, says))?;
    Ok(agent)
}

/// Settings that take a role or an exemption away stop, until the loss is accepted for that change.
pub fn tightening() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.namespace("loose", &[])?;
    rig.add_node()?;
    let old = agent_named("old", "--profile=kube2iam --supervise").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let loose = rig.run(pod("loose/app").role("loose"))?;
    let on_host = rig.run(pod("shop/cni").on_host_network())?;
    let _failing = rig.run(pod("loose/denied").role("denied"))?;
    loose.gets("loose")?;
    eventually(5, || on_host.gets(NODE_ROLE))?;

    let worse = blocked(
        "",
        &[
            "2 pod(s)",
            "for loose/app: ",
            "for shop/cni: it has the node's role",
            "acceptLoss={loose,shop}",
        ],
    )?;
    let status = attempt(&mut agent::cli("status"))?;
    assert_eq!(status.code, 1);
    has(status.out, &["agent blocked", "loose/app"])?;
    // The crash of the one on duty is no way in.
    let crashed = agent::id()?;
    process::signal(crashed, Signal::KILL)?;
    until(10, || Ok(agent::id()? != crashed))?;
    throughout(4, || loose.gets("loose").map(drop))?;
    assert_ne!(agent::id()?, worse.id());
    drop(worse);

    app.keep_fetching(Dial::default(), 20)?;
    blocked(
        "--accept-loss=loose",
        &["1 pod(s)", "shop/cni", "acceptLoss={loose,shop}"],
    )?;
    blocked(
        "--profile=kube2iam --takeover-label=take",
        &["this node is active", "acceptLoss={*}"],
    )?;
    let tighter = agent_named("tighter", "--accept-loss=loose,shop").start()?;
    old.terminate()?;
    fails(loose.fetch(), &["403"])?;
    blocked(
        "--accept-loss=loose,shop --role-key=example.com/role",
        &["shop/app: it would have no role", "acceptLoss={shop@2}"],
    )?;
    assert_eq!(agent::id()?, tighter.id());
    app.tally()?.ensure_all("app")
}

/// Every other setting that would refuse a call which is answered now stops too.
pub fn other_settings() -> Result<()> {
    const TAG: &str = "/latest/meta-data/tags/instance/team";
    const LOOSE: &str =
        "--allow-metadata=meta-data/tags/* --allow-node-secret=user-data --host-cgroup=/vendor";
    let rig = Rig::start()?;
    fs::create_dir(seal::cgroup_root().join("vendor"))?;
    let old = agent_named("old", &format!("{LOOSE} --takeover-label=take"));
    rig.api.create(
        "/api/v1/nodes",
        json!({"metadata": {"name": NODE, "labels": {"take": "true"}}}),
    )?;
    let old = old.start()?;
    let legacy = rig.run(pod("shop/legacy").role("legacy"))?;
    let reader = rig.run(pod("shop/reader").role("team/reader"))?;
    let refused = rig.run(pod("shop/refused"))?;
    legacy.get(ROLES)?.text()?;
    let real_token = reader.token()?;
    for path in [TAG, "/latest/user-data", "/latest/meta-data/hostname"] {
        reader.get_with(&real_token, path)?.text()?;
    }
    reader
        .fetch_times(Dial::default(), 20)?
        .ensure_all("reader")?;
    assert_eq!(refused.get(ROLES)?.status, 404);

    for (flags, says) in [
        (
            format!("{LOOSE} --require-imdsv2"),
            &["1 pod(s)", "shop/legacy: it uses IMDSv1"][..],
        ),
        (
            format!("{LOOSE} --harmless-metadata=false"),
            &["shop/reader: it reads meta-data/hostname"],
        ),
        (
            format!("{LOOSE} --pod-rate=2"),
            &["shop/reader: it makes more than 2 requests"],
        ),
        (
            LOOSE.replace("tags", "other"),
            &["shop/reader: it reads meta-data/tags"],
        ),
        (
            LOOSE.replace("user-data", "managed-ssh-keys"),
            &["shop/reader: it reads user-data"],
        ),
        (
            LOOSE.replace("vendor", "other"),
            &["processes in /vendor", "acceptLoss={*}"],
        ),
    ] {
        blocked(&flags, says)?;
    }

    // These take nothing away, and nor does a setting that is kept.
    let harmless = agent_named("harmless", &format!("{LOOSE} --role-listing=relative")).start()?;
    old.terminate()?;
    reader
        .get_with(&real_token, &format!("{ROLES}reader"))?
        .text()?;
    let strict = format!("{LOOSE} --require-imdsv2");
    let accepted = agent_named("accepted", &format!("{strict} --accept-loss=shop")).start()?;
    harmless.terminate()?;
    assert_eq!(legacy.get(ROLES)?.status, 401);
    let _kept = agent_named("kept", &strict).start()?;
    accepted.terminate()
}

/// Pods need a token where the instance requires one, and the gate protects those that have done without.
pub fn following_the_instance() -> Result<()> {
    let rig = Rig::start()?;
    rig.metadata.require_tokens(2);
    let lenient = agent_named("lenient", "--require-imdsv2=false").start()?;
    let legacy = rig.run(pod("shop/legacy").role("legacy"))?;
    legacy.get(ROLES)?.text()?;
    has(
        &agent::status()?["warnings"],
        &["the instance requires IMDSv2"],
    )?;
    let waiting = blocked("", &["shop/legacy: it uses IMDSv1"])?;

    rig.remove(legacy)?;
    until(15, || Ok(agent::id()? == waiting.id()))?;
    lenient.terminate()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    assert_eq!(app.get(ROLES)?.status, 401);
    app.gets("app")?;
    waiting.terminate()?;
    process::run(&mut agent::cli("detach"))?;

    // The previous tool has served IMDSv1 too.
    rig.add_node()?;
    old_agent::start_stand_in(&rig)?;
    rig.wire(&app, 2)?;
    let flags = format!("--takeover-label=take --host-ip={NODE_IP}");
    let _standing_by = agent_named("new", &flags).start()?;
    app.get(ROLES)?.text()?;
    status_becomes(10, "imdsv1Pods", ["shop/app"])?;
    rig.label_node(Some("true"))?;
    eventually(20, || {
        has(waiting_for("new")?, &["shop/app: it uses IMDSv1"])
    })
}

/// A takeover stops for the pods that the previous tool serves, and for no others.
pub fn takeover_proof() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.namespace("loose", &[])?;
    rig.add_node()?;
    old_agent::start_stand_in(&rig)?;
    let loose = rig.run(pod("loose/app").role("loose"))?;
    let plain = rig.run(pod("shop/plain"))?;
    let _cut_off = rig.run(pod("shop/denied").role("denied"))?;
    let _on_host = rig.run(pod("kube-system/cni").on_host_network())?;
    rig.wire(&loose, 2)?;
    rig.wire(&plain, 3)?;
    let named = [
        "2 pod(s)",
        "for loose/app: ",
        "for kube-system/cni: ",
        "acceptLoss={kube-system,loose}",
    ];
    let _standing_by = agent_named("old", "--takeover-label=take").start()?;

    // An upgrade that drops the label is a takeover too.
    blocked("", &named)?;
    rig.label_node(Some("true"))?;
    eventually(20, || has(waiting_for("old")?, &named))?;
    assert_eq!(loose.gets("loose")?.session, old_agent::SESSION);

    rig.api.allow("loose", &["loose"])?;
    let _accepting =
        agent_named("new", "--takeover-label=take --accept-loss=kube-system").start()?;
    status_becomes(5, "mode", "active")?;
    assert_ne!(loose.gets("loose")?.session, old_agent::SESSION);
    Ok(())
}
