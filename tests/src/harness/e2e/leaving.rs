//! An installation that fails harms nothing, and one that is removed leaves nothing.

use std::fs;

use anyhow::{Result, ensure};
use interceptor_tests::client::Dial;

use serde_json::json;

use super::migration::served_by_old_agent;
use crate::{
    process::{self, eventually, has, throughout, until},
    world::{
        agent::{self, RECORD_DIR, RUN_DIR},
        api::text,
        cluster::{Cluster, NODE_PATH, helm, kubectl, laptop, tool},
        old_agent,
        pod::pod,
    },
};

/// The previous tool keeps serving, and the pod says what is wrong.
pub fn broken_install() -> Result<()> {
    let cluster = Cluster::bare()?;
    old_agent::start_stand_in(&cluster)?;
    for (index, (value, symptom)) in [
        ("image.tag=missing", "ErrImageNeverPull"),
        // As on a kernel that has no cgroup v2.
        (
            "extraArgs={--cgroup-mount=/proc}",
            "cgroup v2 is not mounted",
        ),
        (
            "rbac.create=false,takeoverLabel=interceptor",
            "403 Forbidden",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        cluster.helm(&[value])?;
        let described = || kubectl("-n kube-system describe pods");
        eventually(60, || has(described()?, &[symptom]))?;
        let new = cluster.run(
            pod(&format!("shop/app{index}"))
                .role("app")
                .with("spec.nodeName", ()),
        )?;
        eventually(10, || served_by_old_agent(&new))?;
        throughout(2, || served_by_old_agent(&new))?;
    }
    cluster.helm(&["takeoverLabel=interceptor"])?;
    kubectl(
        r#"-n kube-system patch ds/interceptor -p {"spec":{"template":{"spec":{"hostPID":false}}}}"#,
    )?;
    eventually(60, || has(cluster.logs(), &["needs hostPID"]))?;
    assert_eq!(
        kubectl("get mutatingwebhookconfigurations,validatingwebhookconfigurations,crds -o name")?,
        ""
    );
    Ok(())
}

/// The documented steps clear a node whose agent is broken.
pub fn uninstall() -> Result<()> {
    const TAINT: &str = "startupTaint=starting";
    let cluster = Cluster::start(&[TAINT])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    // The record's files come when there is something to write.
    let hooks = || {
        agent::traces().map(|all| {
            all.iter()
                .filter(|trace| !trace.starts_with(RECORD_DIR))
                .count()
        })
    };
    let installed = hooks()?;
    let delete_agents =
        || kubectl("-n kube-system delete pods -l app.kubernetes.io/component=agent");

    // Only a crash-looping agent is left, and the node stays guarded.
    cluster.helm(&[TAINT, "extraArgs={--no-such-flag}"])?;
    delete_agents()?;
    until(60, || Ok(cluster.agent_restarts()? > 0))?;
    assert!(
        !app.leaks() && installed == 8 && hooks()? == installed,
        "{:?}",
        agent::traces()?
    );
    kubectl("taint node node1 starting:NoSchedule")?;

    // A plain uninstall leaves the node guarded, and says so.
    has(
        helm("uninstall interceptor --wait")?,
        &["interceptor-hooks-stay-on-nodes"],
    )?;
    has(
        kubectl("-n kube-system describe configmaps")?,
        &["--set detach=true"],
    )?;
    until(30, || Ok(cluster.pods_of("agent")?.is_empty()))?;
    let explained = agent::json(&mut laptop("explain shop/app"))?;
    assert!(
        explained["code"] == "uninstalled" && !app.leaks(),
        "{explained}"
    );

    // The steps of docs/upgrades.md.
    cluster.helm(&[TAINT, "detach=true"])?;
    kubectl("-n kube-system rollout status ds/interceptor --timeout=90s")?;
    process::run(&mut tool(
        "helm -n kube-system uninstall interceptor --wait",
    ))?;
    until(30, || Ok(cluster.pods_of("agent")?.is_empty()))?;
    assert!(!kubectl("-n kube-system get configmaps")?.contains("interceptor"));
    assert_eq!(agent::traces()?, [""; 0]);
    assert_eq!(fs::read_dir(RUN_DIR)?.count(), 0);
    assert!(cluster.api.get(NODE_PATH)?["spec"]["taints"].is_null() && app.leaks());

    // The plain manifests bring it back, and `detach` removes it with the API server down.
    let manifests = fs::read_to_string(crate::stage::checkout("deploy/interceptor.yaml"))?;
    let image = concat!("interceptor:", env!("CARGO_PKG_VERSION"));
    let manifests = crate::world::write(
        "plain.yaml",
        manifests.replace(image, "local/interceptor:test"),
    )?;
    kubectl(&format!("apply -f {manifests}"))?;
    eventually(60, || cluster.rolled_out())?;
    assert!(!app.leaks() && text(&agent::status()?["mode"]) == "active");
    cluster.control_plane.lock().kill_api();
    has(
        process::run(&mut agent::cli("detach"))?,
        &[agent::removal_of_all()?],
    )?;
    throughout(8, || {
        ensure!(agent::traces()?.is_empty() && app.leaks(), "it came back");
        Ok(())
    })
}

/// `helm uninstall` alone clears a node whose agent is broken, and names one that is down.
pub fn on_uninstall() -> Result<()> {
    let values = "onUninstall=detach,uninstallTimeoutSeconds=20,startupTaint=starting";
    let cluster = Cluster::start(&[values])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    cluster.helm(&[values, "extraArgs={--no-such-flag}"])?;
    kubectl("-n kube-system delete pods -l app.kubernetes.io/component=agent")?;
    until(60, || Ok(cluster.agent_restarts()? > 0))?;
    kubectl("taint node node1 starting:NoSchedule")?;
    let down = json!({
        "metadata": {"name": "node2", "labels": {"kubernetes.io/os": "linux"}},
        "spec": {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]},
    });
    cluster.api.create("/api/v1/nodes", down)?;
    assert!(!app.leaks());

    let uninstalled = process::attempt(&mut tool("helm -n kube-system uninstall interceptor"))?;
    let said = uninstalled.out + &uninstalled.errors;
    assert_eq!(uninstalled.code, 0, "{said}");
    has(said, &["Detached 1 node(s)", "could not reach node2"])?;
    has(
        kubectl("-n kube-system get events")?,
        &["NodesNotDetached", "could not reach node2"],
    )?;
    assert_eq!(agent::traces()?, [""; 0]);
    assert!(cluster.api.get(NODE_PATH)?["spec"]["taints"].is_null() && app.leaks());
    eventually(30, || {
        let left = kubectl(
            "-n kube-system get ds,jobs,sa,roles,rolebindings,clusterroles,clusterrolebindings -o name",
        )?;
        ensure!(
            !left.contains("interceptor") && fs::read_dir(RUN_DIR)?.count() == 0,
            "{left}"
        );
        Ok(())
    })
}

/// A second release neither takes the node nor clears it, unless it is told to.
pub fn second_release() -> Result<()> {
    const OWNED: [&str; 2] = ["belongs to the release kube-system/interceptor", "takeFrom"];
    let cluster = Cluster::start(&[])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    app.keep_fetching(Dial::default(), 20)?;
    let first = agent::id()?;
    let second_rolls_out =
        || kubectl("-n kube-system rollout status ds/interceptor-two --timeout=90s");

    cluster.helm_release("interceptor-two", &["defaultRole=other"])?;
    eventually(60, || has(kubectl("-n kube-system describe pods")?, &OWNED))?;
    assert_eq!(agent::id()?, first);

    cluster.helm_release("interceptor-two", &["detach=true"])?;
    second_rolls_out()?;
    has(kubectl("-n kube-system logs ds/interceptor-two")?, &OWNED)?;
    process::run(&mut tool(
        "helm -n kube-system uninstall interceptor-two --wait",
    ))?;
    until(30, || Ok(cluster.pods_of("agent")?.len() == 1))?;
    assert!(!app.leaks() && agent::id()? == first);

    cluster.helm_release("interceptor-two", &["takeFrom=kube-system/interceptor"])?;
    second_rolls_out()?;
    let second = agent::id()?;
    assert_ne!(second, first);
    // Now it is the first that must leave the node alone.
    cluster.helm(&["detach=true"])?;
    kubectl("-n kube-system rollout status ds/interceptor --timeout=90s")?;
    assert!(!app.leaks() && agent::id()? == second);
    app.tally()?.ensure_all("app")
}
