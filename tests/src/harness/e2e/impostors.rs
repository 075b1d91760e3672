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
    process::{self, attempt, command, eventually, fails, has, throughout},
    world::{
        CA, NODE_IP, agent,
        api::{items, text},
        cluster::{Cluster, kubectl, laptop},
        pod::{annotation, pod},
    },
};

/// Only the node's runtime can make a pod static.
pub fn static_pods() -> Result<()> {
    let cluster = Cluster::start(&["exempt[0].static=true"])?;
    let lingering = pod("shop/lingering")
        .annotate("kubernetes.io/config.source", "file")
        .with("spec.containers.0.command.+", "--linger")
        .with("spec.terminationGracePeriodSeconds", 60);
    let lingering = cluster.run(lingering)?;
    cluster.api.delete(&lingering.path)?;
    eventually(30, || {
        has(
            cluster.api.get("/api/v1/namespaces/shop/events")?,
            &["Stopping container"],
        )
    })?;
    kubectl("-n shop delete pod lingering --force --grace-period=0")?;
    pod("shop/lingering")
        .annotate("kubernetes.io/config.mirror", &lingering.uid)
        .create(&cluster.api)?;
    throughout(4, || {
        assert!(!lingering.leaks());
        Ok(())
    })?;

    // A manifest may choose its own UID, which then looks like any pod's.
    let own_uid = pod("shop/own-uid").with("metadata.uid", "0b5e2f6a-1c3d-4e5f-8a9b-0c1d2e3f4a5b");
    assert_eq!(
        cluster.nodes[0]
            .run_static(own_uid.fetching_first())?
            .first()?
            .role,
        NODE_ROLE
    );

    // Under a profile, and with no mirror, a static pod's annotations and network still count.
    cluster.upgrade(&[
        "profile=kube2iam",
        "acceptLoss={shop}",
        &format!("baseRoleArn={BASE}"),
    ])?;
    cluster.control_plane.lock().kill_api();
    let on_host = |name: &str| {
        pod(&format!("shop/{name}"))
            .on_host_network()
            .fetching_first()
    };
    let annotated = cluster.nodes[0].run_static(on_host("annotated").role("own"))?;
    assert_eq!(annotated.first()?.role, "own");
    assert!(!annotated.leaks());
    assert!(cluster.nodes[0].run_static(on_host("etcd"))?.leaks());
    assert!(
        !cluster.nodes[0]
            .run_static(pod("shop/own-network"))?
            .leaks()
    );
    Ok(())
}

/// A node's own rights get it no other role from the server.
pub fn taken_node() -> Result<()> {
    let cluster = Cluster::bare()?;
    server::install(
        &cluster,
        &[
            "extraArgs.external-id-key=example.com/id",
            "exempt[0].namespace=shop",
            "exempt[0].labels.app=cni",
        ],
    )?;
    let app = cluster.run(pod("shop/app").role("app"))?;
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
            json!({"metadata": {"labels": {"app": "cni"}}}),
        ] {
            // NodeRestriction comes first for a node's labels, in words of its own.
            fails(
                patch_status(token, "app", patch),
                &["Status", "through pod"],
            )?;
        }
    }
    app.gets("app")?;
    patch_status(
        "admin-token",
        "app",
        annotate("cni.example/address", "198.51.100.7".into()),
    )?;
    app.annotate(&cluster.api, "role", "edited")?;
    eventually(5, || app.gets("edited"))?;

    let job = pod("shop/job")
        .role("rich")
        .with("spec.restartPolicy", "Never");
    let job = job
        .with("spec.containers.0.command", ["true"])
        .create(&cluster.api)?;
    eventually(60, || {
        has(
            &cluster.api.get(&job.path)?["status"]["phase"],
            &["Succeeded"],
        )
    })?;
    fails(
        patch_status(
            "node1-token",
            "job",
            json!({"status": {"phase": "Running"}}),
        ),
        &["has finished"],
    )?;

    commands_ignore_impostors(&cluster)?;
    a_crowd_at_the_nodes_address_keeps_no_agent_out(&cluster)?;
    app.gets("edited").map(drop)
}

fn commands_ignore_impostors(cluster: &Cluster) -> Result<()> {
    let labels = json!({
        "app.kubernetes.io/name": "interceptor",
        "app.kubernetes.io/instance": "interceptor",
        "app.kubernetes.io/component": "server",
    });
    cluster.run(pod("shop/impostor").with("metadata.labels", labels))?;
    let flushed = attempt(&mut laptop("flush edited -o json"))?;
    let is_progress = |line: &str| line.starts_with("asked ");
    assert!(
        flushed.code == 0 && flushed.errors.lines().all(is_progress),
        "{}",
        flushed.errors
    );
    assert_eq!(
        items(&serde_json::from_str(&flushed.out)?).len(),
        3,
        "two servers and an agent"
    );
    let table = process::run(&mut laptop("flush edited"))?;
    for server in cluster.pods_of("server")? {
        has(&table, &[&text(&server["metadata"]["name"])])?;
    }
    Ok(())
}

fn a_crowd_at_the_nodes_address_keeps_no_agent_out(cluster: &Cluster) -> Result<()> {
    // The new agent's token has not been reviewed yet.
    let crowd = cluster.run(pod("shop/crowd").on_host_network())?;
    let addresses: Vec<_> = server::replicas(cluster)?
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
    eventually(60, || cluster.rolled_out())?;
    for address in &addresses {
        crowd.order::<()>(Order::Open(Dial::to(address.parse()?), 2500))?;
    }
    process::run(&mut agent::cli("flush edited")).map(drop)
}
