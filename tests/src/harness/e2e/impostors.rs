//! What a tenant or a taken node can write is no proof.

use anyhow::Result;
use interceptor_tests::{
    client::{Dial, NODE_ROLE},
    order::Order,
};
use serde_json::{Value, json};

use super::server;
use crate::{
    aws::BASE,
    process::{self, attempt, command, eventually, fails, has, pause, throughout},
    world::{
        CA, NODE_IP, agent,
        api::{items, text},
        node::{Node, kubectl, laptop},
        pod::{annotation, pod},
    },
};

/// Only the node's runtime can make a pod static.
pub fn static_pods() -> Result<()> {
    let node = Node::start(&["exempt[0].static=true"])?;
    let lingering = pod("shop/lingering")
        .annotate("kubernetes.io/config.source", "file")
        .with("spec.containers.0.command.+", "--linger")
        .with("spec.terminationGracePeriodSeconds", 60);
    let lingering = node.run(lingering)?;
    node.api.delete(&lingering.path)?;
    pause(1);
    kubectl("-n shop delete pod lingering --force --grace-period=0")?;
    pod("shop/lingering")
        .annotate("kubernetes.io/config.mirror", &lingering.uid)
        .create(&node.api)?;
    throughout(4, || {
        assert!(!lingering.leaks());
        Ok(())
    })?;

    // A manifest may choose its own UID, which then looks like any pod's.
    let own_uid = pod("shop/own-uid").with("metadata.uid", "0b5e2f6a-1c3d-4e5f-8a9b-0c1d2e3f4a5b");
    assert_eq!(
        node.run_static(own_uid.fetching_first())?.first()?.role,
        NODE_ROLE
    );

    // Under a profile, and with no mirror, a static pod's annotations and network still count.
    node.upgrade(&["profile=kube2iam", &format!("baseRoleArn={BASE}")])?;
    node.control_plane.lock().kill_api();
    let on_host = |name: &str| {
        pod(&format!("shop/{name}"))
            .on_host_network()
            .fetching_first()
    };
    let annotated = node.run_static(on_host("annotated").role("own"))?;
    assert_eq!(annotated.first()?.role, "own");
    assert!(!annotated.leaks());
    assert!(node.run_static(on_host("etcd"))?.leaks());
    assert!(!node.run_static(pod("shop/own-network"))?.leaks());
    Ok(())
}

/// A node's own rights get it no other role from the server.
pub fn taken_node() -> Result<()> {
    let node = Node::bare()?;
    server::install(&node, &["extraArgs.external-id-key=example.com/id"])?;
    let app = node.run(pod("shop/app").role("app"))?;
    let patch_status = |token: &str, name: &str, patch: Value| {
        // kubectl would read the status first, which a node may not.
        let mut curl = command(&format!(
            "curl --silent --fail-with-body --cacert {CA} --oauth2-bearer {token} --request PATCH
            --header Content-Type:application/merge-patch+json https://{NODE_IP}:6443/api/v1/namespaces/shop/pods/{name}/status"
        ));
        process::run(curl.args(["--data", &patch.to_string()]))
    };
    let annotate = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
    // The second stands for a CNI's token, which lies on every node and may write every pod's status.
    for token in ["node1-token", "admin-token"] {
        for patch in [
            annotate(&annotation("role"), "rich".into()),
            annotate(&annotation("role"), Value::Null),
            annotate(&annotation("target-role"), "rich".into()),
            annotate("example.com/id", "guessed".into()),
        ] {
            fails(patch_status(token, "app", patch), &["through pods/status"])?;
        }
    }
    app.gets("app")?;
    patch_status(
        "admin-token",
        "app",
        annotate("cni.example/address", "198.51.100.7".into()),
    )?;
    app.annotate(&node.api, "role", "edited")?;
    eventually(5, || app.gets("edited"))?;

    let job = pod("shop/job")
        .role("rich")
        .with("spec.restartPolicy", "Never");
    let job = job
        .with("spec.containers.0.command", ["true"])
        .create(&node.api)?;
    eventually(60, || {
        has(&node.api.get(&job.path)?["status"]["phase"], &["Succeeded"])
    })?;
    fails(
        patch_status(
            "node1-token",
            "job",
            json!({"status": {"phase": "Running"}}),
        ),
        &["has finished"],
    )?;

    commands_ignore_impostors(&node)?;
    a_crowd_at_the_nodes_address_keeps_no_agent_out(&node)?;
    app.gets("edited").map(drop)
}

fn commands_ignore_impostors(node: &Node) -> Result<()> {
    let labels = json!({
        "app.kubernetes.io/name": "interceptor",
        "app.kubernetes.io/instance": "interceptor",
        "app.kubernetes.io/component": "server",
    });
    node.run(pod("shop/impostor").with("metadata.labels", labels))?;
    let flushed = attempt(&mut laptop("flush edited -o json"))?;
    assert_eq!((flushed.code, flushed.errors.as_str()), (0, ""));
    assert_eq!(
        items(&serde_json::from_str(&flushed.out)?).len(),
        3,
        "two servers and an agent"
    );
    Ok(())
}

fn a_crowd_at_the_nodes_address_keeps_no_agent_out(node: &Node) -> Result<()> {
    // The new agent's token has not been reviewed yet.
    let crowd = node.run(pod("shop/crowd").on_host_network())?;
    let addresses: Vec<_> = server::replicas(node)?
        .iter()
        .map(|replica| text(&replica["address"]))
        .collect();
    let forge =
        |address| format!("curl -sk --oauth2-bearer made-up-$try https://{address}/v1/session;");
    let forgeries: String = addresses.iter().map(forge).collect();
    crowd.sh(&format!(
        "(for try in $(seq 600); do {forgeries} done) > /dev/null 2>&1 &"
    ))?;
    kubectl("-n kube-system delete pods -l app.kubernetes.io/component=agent")?;
    eventually(60, || node.rolled_out())?;
    for address in &addresses {
        crowd.order::<()>(Order::Open(Dial::to(address.parse()?), 2500))?;
    }
    process::run(&mut agent::cli("flush edited")).map(drop)
}
