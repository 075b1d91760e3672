//! The runtimes that today's nodes have, behind a real kubelet.

use anyhow::Result;
use interceptor_tests::client::{Dial, NODE_ROLE, ROLES};
use serde_json::json;

use super::sandboxes::escaping;
use crate::{
    process::{has, sh},
    stage,
    world::{
        agent,
        cluster::Cluster,
        pod::{Spec, pod},
    },
};

fn on_containerd_2(values: &[&str]) -> Result<Cluster> {
    stage::use_part("containerd-2", "containerd")?;
    stage::use_part("containerd-2", "containerd-shim-runc-v2")?;
    let cluster = Cluster::start(values)?;
    let node = cluster.api.get(&cluster.nodes[0].path())?;
    has(
        &node["status"]["nodeInfo"]["containerRuntimeVersion"],
        &["containerd://2."],
    )?;
    Ok(cluster)
}

/// Roles, static pods, container roles and wires, from the first instruction, with runc and with crun.
pub fn containerd_2() -> Result<()> {
    let cluster = on_containerd_2(&["containerRoles=true", "exempt[0].static=true"])?;
    for handler in ["runc", "crun"] {
        cluster.api.runtime_class(handler, handler)?;
        let under = |spec: Spec| spec.with("spec.runtimeClassName", handler);
        let named = |kind: &str| pod(&format!("shop/{kind}-{handler}")).fetching_first();

        let plain = cluster.run(under(named("plain").role("plain")))?;
        assert_eq!(plain.first()?.role, "plain");
        assert_eq!(plain.open_routes(), [""; 0]);

        let mixed = named("mixed").role("wide").container("sidecar");
        let mixed = cluster.run(under(
            mixed.annotate("container-roles", r#"{"app": "narrow"}"#),
        ))?;
        assert_eq!(mixed.first()?.role, "narrow");
        mixed.container("sidecar").running()?.gets("wide")?;

        let wired = cluster.run(under(escaping(&format!("wired-{handler}"), "wired")))?;
        has(wired.sh("cat /proc/self/cgroup")?, &["0::/outside"])?;
        assert_eq!(wired.first()?.role, "wired");

        let from_file = cluster.nodes[0].run_static(under(named("static")))?;
        assert_eq!(from_file.first()?.role, NODE_ROLE);
    }
    has(sh("cat /run/containerd/*/k8s.io/*/runtime")?, &["crun"])?;
    assert_eq!(agent::status()?["warnings"], json!([]));
    Ok(())
}

/// Two sandboxes by a RuntimeClass, served from their first instruction and through an upgrade.
pub fn gvisor_shim() -> Result<()> {
    let cluster = on_containerd_2(&[])?;
    cluster.api.runtime_class("gvisor", "runsc")?;
    let roles = ["red", "blue"];
    let spec = |role| {
        let spec = pod(&format!("shop/{role}")).role(role).fetching_first();
        spec.with("spec.runtimeClassName", "gvisor")
    };
    let pods = cluster.run_all(roles.map(spec))?;
    for (pod, role) in pods.iter().zip(roles) {
        has(pod.sh("dmesg")?, &["Starting gVisor"])?;
        assert_eq!(pod.first()?.role, role);
        assert_eq!(pod.open_routes(), [""; 0]);
        pod.keep_fetching(Dial::default(), 20)?;
    }
    assert_eq!(pods[1].get_with(&pods[0].token()?, ROLES)?.status, 401);
    cluster.upgrade(&["clusterName=next"])?;
    for (pod, role) in pods.iter().zip(roles) {
        pod.tally()?.ensure_all(role)?;
        cluster.remove(pod)?;
    }
    agent::status_becomes(10, "wires", 0).map(drop)
}
