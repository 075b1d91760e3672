//! A first install with default values, and a node that comes up while the API server refuses its agent.

use anyhow::Result;
use interceptor_tests::client::{Dial, NODE_ROLE};
use serde_json::json;

use crate::{
    process::{self, attempt, eventually, fails, has},
    world::{
        agent,
        cluster::{Cluster, kubectl, laptop},
        fault_proxy::Fault,
        pod::pod,
    },
};

fn status_fails_with(says: &[&str]) -> Result<()> {
    let status = || {
        let status = attempt(&mut laptop("status"))?;
        has(&status.out, says).map(|()| status.code)
    };
    assert_eq!(eventually(90, status)?, 1);
    Ok(())
}

/// The CNI never loses the node's role, and no other pod keeps it.
pub fn fresh_node() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.api.account("kube-system", "aws-node", json!({}))?;
    let cni = pod("kube-system/aws-node-x1")
        .account("aws-node")
        .on_host_network();
    let cni = cluster.run(cni.with("spec.automountServiceAccountToken", true))?;
    let before = cluster.run(pod("shop/before").role("before"))?;

    cluster.helm(&[])?;
    status_fails_with(&["kube-system/aws-node-x1", "--set platform=eks"])?;
    eventually(10, || before.gets("before"))?;
    cni.keep_fetching(Dial::default(), 50)?;
    cluster.upgrade(&["platform=eks"])?;
    cni.tally()?.ensure_all(NODE_ROLE)?;
    process::run(&mut laptop("status"))?;

    let slip = "rules[0].name=slip,rules[0].match.namespace=p*,rules[0].allow[0]={namespace}-*";
    fails(
        cluster.helm(&[
            "platform=eks",
            &slip.replace('{', "\\{").replace('}', "\\}"),
        ]),
        &["slip", "would refuse"],
    )?;
    assert!(!kubectl("-n kube-system get configmap interceptor-rules -o yaml")?.contains("slip"));

    // As after a reboot.
    process::run(&mut agent::cli("detach"))?;
    let early = cluster.run(pod("shop/early").role("early"))?;
    assert!(early.leaks());
    cluster.proxy.set(Some(Fault::Answer(403)));
    kubectl("-n kube-system delete pod -l app.kubernetes.io/component=agent")?;
    agent::status_becomes(60, "mode", "active")?;
    assert!(!early.leaks());
    cni.gets(NODE_ROLE)?;

    cluster.proxy.set(None);
    eventually(60, || cluster.rolled_out())?;
    early.gets("early")?;
    status_fails_with(&["the node's credentials: shop/early."])?;
    has(
        process::run(&mut laptop("acknowledge"))?,
        &["node1", "shop/early"],
    )?;
    process::run(&mut laptop("status")).map(drop)
}
