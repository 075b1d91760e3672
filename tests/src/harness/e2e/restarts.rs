//! Crashes, upgrades, reboots and tampering.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use interceptor_tests::client::{Dial, NODE_ROLE, ROLES};
use rustix::process::Signal;
use serde_json::json;

use crate::{
    aws,
    process::{self, attempt, eventually, fails, has, pause, sh, throughout, until},
    stage,
    world::{
        agent::{self, PINS, RUN_DIR},
        cluster::{Cluster, NODE_PATH, helm, kubectl, tool},
        fault_proxy::Fault,
        pod::pod,
    },
};

/// `kill -9`, with `meanwhile` done while the agent can change nothing.
fn crash_agent(meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let id = agent::id()?;
    process::signal(id, Signal::STOP)?;
    meanwhile()?;
    process::signal(id, Signal::KILL)?;
    until(60, || Ok(agent::id()? != id))
}

/// The checkpoint carries sessions and tokens over a crash in an outage.
pub fn crash() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    let key = app.gets("app")?.key;
    let token = app.token()?;
    let checkpoint = format!("{RUN_DIR}/checkpoint.json");
    let whole = eventually(5, || {
        fs::read_to_string(&checkpoint)
            .ok()
            .filter(|text| text.contains(&key))
            .context("unsaved")
    })?;
    assert_eq!(
        sh(&format!("stat -c %a {RUN_DIR} {checkpoint}"))?,
        "700\n600"
    );

    cluster.proxy.set(Some(Fault::Down));
    cluster.sts.controls.lock().fault = Some(aws::Fault::Down);
    crash_agent(|| Ok(()))?;
    has(
        app.get_with(&token, &format!("{ROLES}app"))?.text()?,
        &[&key],
    )?;

    for (bad, why) in [
        (&whole[..whole.len() - 20], "torn"),
        (
            &whole.replacen(r#""version":1"#, r#""version":99"#, 1),
            "version 99",
        ),
    ] {
        crash_agent(|| Ok(fs::write(&checkpoint, bad)?))?;
        fails(app.fetch(), &["404", "not known"])?;
        assert_eq!(
            fs::read_to_string(format!("{RUN_DIR}/checkpoint.unusable"))?,
            bad
        );
        has(cluster.logs(), &["the checkpoint is unusable", why])?;
        assert!(!app.leaks());
    }
    cluster.proxy.set(None);
    cluster.sts.controls.lock().fault = None;
    eventually(30, || app.gets("app"))?;
    assert_eq!(app.get_with(&token, ROLES)?.text()?, "app");
    assert_eq!(cluster.agent_restarts()?, 0, "the supervisor did it all");
    Ok(())
}

/// The kernel's hash of the attached egress program.
fn program_tag() -> Result<String> {
    let link: serde_json::Value = serde_json::from_str(&sh(&format!(
        "bpftool --json link show pinned {PINS}/v1/links/egress"
    ))?)?;
    let program: serde_json::Value = serde_json::from_str(&sh(&format!(
        "bpftool --json prog show id {}",
        link["prog_id"]
    ))?)?;
    Ok(program["tag"].to_string())
}

/// Two good upgrades and a broken one, under load.
pub fn upgrade() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    ["next", "broken"]
        .into_iter()
        .try_for_each(|image| cluster.import(image))?;
    let pods = cluster.run_all(
        (0..20).map(|index| pod(&format!("shop/app{index}")).role(&format!("app{index}"))),
    )?;
    pods.iter()
        .try_for_each(|pod| pod.keep_fetching(Dial::default().impatient(), 10))?;

    let first = program_tag()?;
    cluster.upgrade(&["image.tag=next"])?;
    assert_ne!(program_tag()?, first);
    cluster.upgrade(&[])?;
    assert_eq!(program_tag()?, first);

    let serving = agent::id()?;
    cluster.helm(&["image.tag=broken"])?;
    eventually(60, || {
        has(
            cluster.logs(),
            &["the kernel refused the eBPF program egress"],
        )
    })?;
    throughout(3, || fails(cluster.rolled_out(), &["not complete"]))?;
    assert_eq!(agent::id()?, serving);
    helm("rollback interceptor")?;
    eventually(60, || cluster.rolled_out())?;
    assert_eq!(
        agent::id()?,
        serving,
        "the agent that was never replaced stays"
    );
    // A call that leaked would have brought the node's role.
    pods.iter()
        .enumerate()
        .try_for_each(|(index, pod)| pod.tally()?.ensure_all(&format!("app{index}")))
}

/// The boot guard and the start-up taint close the gap before the agent is active.
pub fn reboot() -> Result<()> {
    const TAINT: &str = "interceptor.example/starting";
    let cluster = Cluster::bare()?;
    let early = cluster.run(pod("shop/early").role("early"))?;
    assert!(early.leaks());
    let recipe = fs::read_to_string(stage::checkout("deploy/boot-guard/launch-template.yaml"))?;
    sh(&recipe
        .lines()
        .filter_map(|line| line.strip_prefix("  - "))
        .collect::<Vec<_>>()
        .join("\n"))?;
    assert!(!early.leaks());
    process::run(&mut agent::cli("guard"))?;
    assert_eq!(agent::boot_blocks()?, 2, "the command adds the very same");

    let taints = json!([{"key": TAINT, "effect": "NoSchedule"}, {"key": "other", "effect": "PreferNoSchedule"}]);
    cluster
        .api
        .patch(NODE_PATH, json!({"spec": {"taints": taints}}))?;
    cluster.api.create(
        "/api/v1/nodes",
        json!({"metadata": {"name": "node2"}, "spec": {"taints": taints}}),
    )?;
    let waiting = pod("shop/waiting")
        .role("waiting")
        .with("spec.nodeName", ())
        .fetching_first()
        .create(&cluster.api)?;
    cluster.upgrade(&[&format!("startupTaint={TAINT}"), "exempt[0].static=true"])?;
    assert_eq!(waiting.running()?.first()?.role, "waiting");
    assert_eq!(
        cluster.api.get(NODE_PATH)?["spec"]["taints"],
        json!([taints[1]])
    );
    early.gets("early")?;

    let token = cluster
        .api
        .token(&cluster.pods_of("agent")?[0], "https://cluster.example")?;
    let as_agent = |words: &str| {
        attempt(&mut tool(&format!("kubectl --token={token} {words}"))).map(|ran| ran.errors)
    };
    has(
        as_agent(&format!("taint node node2 {TAINT}-"))?,
        &["only its own node"],
    )?;
    has(
        as_agent("label node node1 trusted=yes")?,
        &["only remove its start-up taint"],
    )?;
    has(
        as_agent("taint node node1 other-")?,
        &["only remove its start-up taint"],
    )?;

    cluster.control_plane.lock().kill_api();
    let control_plane = |name: &str| pod(&format!("kube-system/{name}")).fetching_first();
    assert_eq!(
        cluster.nodes[0]
            .run_static(control_plane("etcd").on_host_network())?
            .first()?
            .role,
        NODE_ROLE
    );
    assert_eq!(
        cluster.nodes[0]
            .run_static(control_plane("signer"))?
            .first()?
            .role,
        NODE_ROLE
    );

    // The agent's state goes, as in a boot. Pods and their cgroups stay, which no boot allows.
    crash_agent(|| {
        sh(&format!(
            "for link in {PINS}/v1/links/*; do bpftool link detach pinned $link; done; rm -r {PINS} {RUN_DIR}/*.* {RUN_DIR}/instances"
        ))?;
        process::run(&mut agent::cli("guard")).map(drop)
    })?;
    assert_eq!(
        cluster.nodes[0]
            .run_static(control_plane("api").on_host_network())?
            .first()?
            .role,
        NODE_ROLE
    );
    throughout(3, || {
        assert!(!early.leaks());
        Ok(())
    })?;
    cluster.control_plane.lock().start_api()?;
    eventually(60, || early.gets("early")).map(drop)
}

/// Whatever is removed comes back, and nothing leaks meanwhile.
pub fn tampered() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    // With a rule such as the VPC CNI's, the node has every layer.
    sh("ip rule add priority 1024 fwmark 0x80 lookup main")?;
    until(10, || Ok(agent::rules()? == 6))?;
    for (what, tampering) in [
        (
            "hook",
            format!("bpftool link detach pinned {PINS}/v1/links/connect4"),
        ),
        (
            "hook",
            format!("bpftool link detach pinned {PINS}/v1/links/egress"),
        ),
        ("rule", "ip rule delete priority 6".into()),
        (
            "mode",
            format!(
                "bpftool map update pinned {PINS}/v1/maps/CONTROL key 0 0 0 0 value 0 0 0 0 0 0 0 0"
            ),
        ),
        ("pin", format!("rm -r {PINS}")),
    ] {
        let repairs = || agent::metric(&format!("interceptor_repairs_total{{what=\"{what}\"}}"));
        let before = repairs()?;
        sh(&tampering)?;
        assert!(!app.leaks(), "one layer still stands after {tampering}");
        until(10, || Ok(repairs()? > before))?;
        pause(1);
        app.gets("app")?;
        assert!(agent::rules()? == 6 && Path::new(PINS).join("v1/links/egress").exists());
    }

    // The container still has its mount of the folder that is gone.
    let serving = agent::id()?;
    fs::remove_dir_all(RUN_DIR)?;
    until(10, || {
        Ok(agent::id()? == serving && Path::new(RUN_DIR).join("checkpoint.json").exists())
    })?;
    kubectl("-n kube-system exec ds/interceptor -- interceptor ready")?;
    assert_eq!(cluster.agent_restarts()?, 0);
    app.gets("app").map(drop)
}
