//! What only a second node can show.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::Dial;
use serde_json::Value;

use super::server;
use crate::{
    aws::INSTANCES,
    process::{eventually, fails, has, throughout},
    world::{
        agent,
        api::{items, text},
        cluster::{Cluster, helm, laptop},
        daemon, log_of,
        pod::{Pod, pod},
    },
};

/// Rollouts, commands and the server across nodes, while a pod on each keeps fetching.
pub fn two_nodes() -> Result<()> {
    let cluster = Cluster::of(2, "cgroupfs")?;
    cluster.api.namespace("shop", &["*"])?;
    cluster.upgrade(&[])?;
    // Each pod has its node's name, and a role of that name.
    let named = |name| pod(&format!("shop/{name}")).role(name).on(name);
    let pods = cluster.run_all(cluster.nodes.iter().map(|node| named(node.name)))?;
    each_node_is_its_own(&cluster, &pods)?;
    pods.iter()
        .try_for_each(|pod| pod.keep_fetching(Dial::default(), 50))?;

    commands_reach_both(&pods)?;
    an_upgrade_goes_node_by_node(&cluster)?;
    a_bad_upgrade_stops_at_the_first(&cluster)?;
    the_server_keeps_nodes_apart(&cluster, &pods)?;
    pods.iter()
        .zip(&cluster.nodes)
        .try_for_each(|(pod, node)| pod.tally()?.ensure_all(node.name))
}

fn each_node_is_its_own(cluster: &Cluster, pods: &[Pod]) -> Result<()> {
    for (pod, instance) in pods.iter().zip(INSTANCES) {
        pod.gets(instance.name)?;
        assert_eq!(
            pod.get("/latest/meta-data/instance-id")?.text()?,
            instance.id
        );
        assert!(!pod.leaks());
    }
    let across = format!("ping -c 1 -W 2 {}", cluster.address_of(&pods[1])?);
    has(pods[0].sh(&across)?, &["1 packets received"])?;
    for (node, pod) in cluster.nodes.iter().zip(pods) {
        let checkpoint = || node.sh("cat /run/interceptor/checkpoint.json");
        eventually(5, || has(checkpoint()?, &[&pod.uid]))?;
        let checkpoint = checkpoint()?;
        assert_eq!(
            pods.iter()
                .filter(|pod| checkpoint.contains(&pod.uid))
                .count(),
            1
        );
        has(node.sh("ip address")?, &[node.address])?;
    }
    Ok(())
}

fn commands_reach_both(pods: &[Pod]) -> Result<()> {
    let status = agent::json(&mut laptop("status"))?;
    let served = items(&status)
        .iter()
        .map(|node| (text(&node["node"]), node["podsServed"].as_u64()));
    assert_eq!(
        Vec::from_iter(served),
        [("node1".into(), Some(1)), ("node2".into(), Some(1))]
    );
    let _tail = daemon("tail", &mut laptop("tail"))?;
    for (pod, instance) in pods.iter().zip(INSTANCES) {
        let explained = agent::json(&mut laptop(&format!("explain {}", pod.title)))?;
        assert_eq!(
            [&explained["node"], &explained["verdict"]],
            [instance.name, "fine"]
        );
        let line = format!("{}  {}", instance.name, pod.title);
        eventually(15, || has(fs::read_to_string(log_of("tail"))?, &[&line]))?;
    }
    Ok(())
}

/// The agents' pods that have this image tag.
fn agents_of(cluster: &Cluster, tag: &str) -> Result<Vec<Value>> {
    let mut agents = cluster.pods_of("agent")?;
    agents.retain(|pod| text(&pod["spec"]["containers"][0]["image"]).ends_with(tag));
    Ok(agents)
}

fn an_upgrade_goes_node_by_node(cluster: &Cluster) -> Result<()> {
    cluster.import("next")?;
    cluster.upgrade(&["image.tag=next"])?;
    let mut agents = agents_of(cluster, "next")?;
    agents.sort_by_key(|pod| text(&pod["metadata"]["creationTimestamp"]));
    let conditions = items(&agents[0]["status"]["conditions"]);
    let ready = conditions
        .iter()
        .find(|condition| condition["type"] == "Ready")
        .context("it is not ready")?;
    let first_ready = text(&ready["lastTransitionTime"]);
    let second_made = text(&agents[1]["metadata"]["creationTimestamp"]);
    ensure!(
        first_ready <= second_made,
        "the second was made at {second_made}, before {first_ready}"
    );
    Ok(())
}

fn a_bad_upgrade_stops_at_the_first(cluster: &Cluster) -> Result<()> {
    let uids = |pods: Vec<Value>| {
        BTreeSet::from_iter(pods.iter().map(|pod| text(&pod["metadata"]["uid"])))
    };
    let serving = uids(agents_of(cluster, "next")?);
    cluster.import("broken")?;
    cluster.helm(&["image.tag=broken"])?;
    eventually(60, || {
        has(cluster.logs(), &["the kernel refused the eBPF program"])
    })?;
    throughout(4, || {
        assert_eq!(agents_of(cluster, "broken")?.len(), 1);
        fails(cluster.rolled_out(), &["not complete"])
    })?;
    helm("rollback interceptor")?;
    eventually(60, || cluster.rolled_out())?;
    assert_eq!(uids(cluster.pods_of("agent")?), serving);
    Ok(())
}

fn the_server_keeps_nodes_apart(cluster: &Cluster, pods: &[Pod]) -> Result<()> {
    server::install(
        cluster,
        &[r"server.nodeSelector.kubernetes\.io/hostname=node1"],
    )?;
    assert!(
        cluster
            .pods_of("server")?
            .iter()
            .all(|server| server["spec"]["nodeName"] == "node1")
    );
    let far = cluster.run(pod("shop/far").role("far").on("node2").fetching_first())?;
    assert_eq!(far.first()?.role, "far");
    assert_eq!(cluster.sts.calls("far")[0].caller, "control-plane");

    for agent in cluster.pods_of("agent")? {
        let node = text(&agent["spec"]["nodeName"]);
        for (pod, instance) in pods.iter().zip(INSTANCES) {
            let answer = server::ask_as(
                cluster,
                &agent,
                "interceptor-server",
                instance.name,
                &pod.uid,
            )?;
            let expected = if instance.name == node {
                ["SESSION-SECRET", "200"]
            } else {
                ["not on the node", "403"]
            };
            has(answer, &expected)?;
        }
    }
    Ok(())
}
