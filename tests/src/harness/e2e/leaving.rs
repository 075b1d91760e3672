//! An installation that fails harms nothing, and one that is removed leaves nothing.

use std::fs;

use anyhow::{Result, ensure};

use super::migration::served_by_old_agent;
use crate::{
    process::{self, eventually, has, throughout, until},
    world::{
        agent::{self, RUN_DIR},
        api::text,
        node::{NODE_PATH, Node, kubectl, tool},
        old_agent,
        pod::pod,
    },
};

pub fn broken_install() -> Result<()> {
    let node = Node::bare()?;
    old_agent::start_stand_in(&node)?;
    for (index, (value, symptom)) in [
        ("image.tag=missing", "ErrImageNeverPull"),
        // As on a kernel that has no cgroup v2.
        ("extraArgs={--cgroup-mount=/proc}", "cgroup v2 is not mounted"),
        ("rbac.create=false", "403 Forbidden"),
    ]
    .into_iter()
    .enumerate()
    {
        node.helm(&[value])?;
        let described = || kubectl("-n kube-system describe pods");
        eventually(60, || has(described()?, &[symptom]))?;
        let new = node.run(pod(&format!("shop/app{index}")).role("app").with("spec.nodeName", ()))?;
        eventually(10, || served_by_old_agent(&new))?;
        throughout(2, || served_by_old_agent(&new))?;
    }
    node.helm(&["takeoverLabel=interceptor"])?;
    kubectl(r#"-n kube-system patch ds/interceptor -p {"spec":{"template":{"spec":{"hostPID":false}}}}"#)?;
    eventually(60, || has(node.logs(), &["needs hostPID"]))?;
    assert_eq!(
        kubectl("get mutatingwebhookconfigurations,validatingwebhookconfigurations,crds -o name")?,
        ""
    );
    Ok(())
}

pub fn uninstall() -> Result<()> {
    const TAINT: &str = "startupTaint=starting";
    let node = Node::start(&[TAINT])?;
    let app = node.run(pod("shop/app").role("app"))?;
    let installed = agent::traces()?.len();
    let delete_agents = || kubectl("-n kube-system delete pods -l app.kubernetes.io/component=agent");

    // Only a crash-looping agent is left, and the node stays guarded.
    node.helm(&[TAINT, "extraArgs={--no-such-flag}"])?;
    delete_agents()?;
    until(60, || Ok(node.agent_restarts()? > 0))?;
    assert!(!app.leaks() && installed == 8 && agent::traces()?.len() == installed, "{:?}", agent::traces()?);
    kubectl("taint node node1 starting:NoSchedule")?;

    // The steps of docs/migrating.md.
    let mut detach = tool("helm -n kube-system upgrade interceptor --reuse-values --set detach=true");
    process::run(detach.arg(crate::stage::checkout("deploy/chart")))?;
    kubectl("-n kube-system rollout status ds/interceptor --timeout=90s")?;
    process::run(&mut tool("helm -n kube-system uninstall interceptor --wait"))?;
    until(30, || Ok(node.pods_of("agent")?.is_empty()))?;
    assert_eq!(agent::traces()?, [""; 0]);
    assert_eq!(fs::read_dir(RUN_DIR)?.count(), 0);
    assert!(node.api.get(NODE_PATH)?["spec"]["taints"].is_null() && app.leaks());

    // The plain manifests bring it back, and `detach` removes it with the API server down.
    let manifests = fs::read_to_string(crate::stage::checkout("deploy/interceptor.yaml"))?;
    let image = concat!("interceptor:", env!("CARGO_PKG_VERSION"));
    let manifests = crate::world::write("plain.yaml", manifests.replace(image, "local/interceptor:test"))?;
    kubectl(&format!("apply -f {manifests}"))?;
    eventually(60, || node.rolled_out())?;
    assert!(!app.leaks() && text(&agent::status()?["mode"]) == "active");
    node.control_plane.lock().kill_api();
    has(process::run(&mut agent::cli("detach"))?, &["Removed 4 links and 6 rules"])?;
    throughout(8, || {
        ensure!(agent::traces()?.is_empty() && app.leaks(), "it came back");
        Ok(())
    })
}
