//! `cargo xtask demo`.

use anstream::println;
use anstyle::{AnsiColor, Style};
use anyhow::{Result, ensure};
use interceptor_tests::client::{Dial, NODE_SECRET, ROLES, request};

use crate::{
    aws,
    e2e::clients::aws_cli,
    process::{self, has},
    world::{
        cluster::{Cluster, laptop},
        pod::pod,
    },
};

const HEADING: Style = Style::new().bold();
const GOOD: Style = AnsiColor::Green.on_default();

/// Shows the product, and checks all that it shows.
pub fn run() -> Result<()> {
    let cluster = Cluster::of(1, "cgroupfs")?;
    println!("A real kubelet, API server and containerd are running. Only AWS is faked.");
    println!("==> Installing the chart");
    cluster.upgrade(&[])?;
    cluster.api.namespace("shop", &["cart", "billing"])?;

    println!("\n{HEADING}1. Two pods on one node, each with its own role{HEADING:#}");
    println!("   The namespace shop has iam.amazonaws.com/allowed-roles: [\"cart\", \"billing\"]");
    let mut pods = Vec::new();
    for role in ["cart", "billing"] {
        let pod = cluster.run(pod(&format!("shop/{role}")).role(role).with_host_files())?;
        println!(
            "\n   The pod {} has iam.amazonaws.com/role: {role}\n   $ aws sts get-caller-identity",
            pod.title
        );
        let arn = aws_cli(
            &pod,
            aws::STS,
            "sts get-caller-identity --query Arn --output text",
        )?;
        println!("   {GOOD}{arn}{GOOD:#}");
        has(arn, &[&format!(":assumed-role/{role}/")])?;
        pods.push(pod);
    }

    println!(
        "\n{HEADING}2. A pod that asks for a role that its namespace does not allow{HEADING:#}"
    );
    let greedy = cluster.run(pod("shop/greedy").role("admin"))?;
    let refusal = greedy.get(ROLES)?;
    println!(
        "   The pod shop/greedy has iam.amazonaws.com/role: admin, and gets HTTP {}.",
        refusal.status
    );
    ensure!(refusal.status == 403, "it was not refused");
    println!("   $ interceptor explain shop/greedy");
    let explained = process::run(&mut laptop("explain shop/greedy"))?;
    explained.lines().for_each(|line| println!("   {line}"));
    has(explained, &["does not allow the role"])?;

    println!("\n{HEADING}3. The node's secrets stay on the node{HEADING:#}");
    let own = Dial::default()
        .send(&request("GET", "/latest/user-data", &[]))?
        .text()?;
    println!("   On the node:  GET 169.254.169.254/latest/user-data -> 200 {own}");
    let theirs = pods[0].get("/latest/user-data")?;
    println!(
        "   In shop/cart: GET 169.254.169.254/latest/user-data -> {GOOD}{} {}{GOOD:#}",
        theirs.status,
        theirs.reason()
    );
    ensure!(
        own == NODE_SECRET && theirs.status == 404 && !theirs.body.contains(NODE_SECRET),
        "the secret is not guarded"
    );
    println!("\nAll of that was checked. To look around: cargo xtask node -- bash");
    Ok(())
}
