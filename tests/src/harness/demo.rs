//! `cargo xtask demo`: shows the product, and checks all that it shows.

use std::time::Instant;

use anstream::println;
use anstyle::{AnsiColor, Style};
use anyhow::{Result, ensure};
use interceptor_tests::client::{NODE_ROLE, NODE_SECRET};
use rustix::process::Signal;

use crate::{
    aws,
    e2e::clients::aws_cli,
    process::{self, eventually, fails, has},
    world::{
        agent,
        cluster::{Cluster, laptop},
        pod::{Pod, pod},
    },
};

const HEADING: Style = Style::new().bold();
const GOOD: Style = AnsiColor::Green.on_default();
const RULE: &str = "rules[0].name=cart,rules[0].match.namespace=shop,rules[0].match.serviceAccount=cart,rules[0].role=cart";

/// An audit, a rule, a denial and a crash.
pub fn run() -> Result<()> {
    let cluster = Cluster::of(1, "cgroupfs")?;
    println!("A real kubelet, API server and containerd are running. Only AWS is faked.");
    cluster.api.namespace("shop", &["billing"])?;
    cluster.api.account("shop", "cart", serde_json::json!({}))?;
    let cart = audit(&cluster)?;
    give_role(&cluster, &cart)?;
    explain_denial(&cluster)?;
    survive_crash(&cart)?;
    println!("\nAll of that was checked. To look around: cargo xtask node -- bash");
    Ok(())
}

fn heading(text: &str) {
    println!("\n{HEADING}{text}{HEADING:#}");
}

/// Runs a command until its output has these words, and shows it.
fn show(command: &str, expected: &str) -> Result<()> {
    let printed = eventually(10, || {
        let printed = process::run(&mut laptop(command))?;
        has(&printed, &[expected]).map(|()| printed)
    })?;
    println!("   $ interceptor {command}");
    printed.lines().for_each(|line| println!("   {line}"));
    Ok(())
}

fn audit(cluster: &Cluster) -> Result<Pod> {
    heading("1. Audit: who uses the node's role today?");
    println!("   $ helm install interceptor ... --set audit=true");
    cluster.upgrade(&["audit=true"])?;
    let cart = cluster.run(pod("shop/cart").account("cart").with_host_files())?;
    cart.gets(NODE_ROLE)?;
    println!("   Nothing has changed yet, so the pod shop/cart gets the node's credentials.");
    show("inventory -n shop", "the node's")?;
    Ok(cart)
}

fn give_role(cluster: &Cluster, cart: &Pod) -> Result<()> {
    heading("2. A rule gives that pod a role of its own, and the node's is closed");
    println!(
        "   rules: [{{name: cart, match: {{namespace: shop, serviceAccount: cart}}, role: cart}}]"
    );
    cluster.upgrade(&[RULE])?;
    let arn = aws_cli(
        cart,
        aws::STS,
        "sts get-caller-identity --query Arn --output text",
    )?;
    println!(
        "   In the same pod, unchanged:\n   $ aws sts get-caller-identity\n   {GOOD}{arn}{GOOD:#}"
    );
    has(arn, &[":assumed-role/cart/"])?;
    let secret = cart.get("/latest/user-data")?;
    println!(
        "   $ curl 169.254.169.254/latest/user-data\n   {GOOD}{} {}{GOOD:#}",
        secret.status,
        secret.reason()
    );
    ensure!(
        secret.status == 404 && !secret.body.contains(NODE_SECRET),
        "the secret is not guarded"
    );
    Ok(())
}

fn explain_denial(cluster: &Cluster) -> Result<()> {
    heading("3. Another pod asks for the role admin, but its namespace allows only billing");
    fails(
        cluster.run(pod("shop/greedy").role("admin"))?.fetch(),
        &["403"],
    )?;
    show("explain shop/greedy", "does not allow the role")
}

fn survive_crash(cart: &Pod) -> Result<()> {
    heading("4. The agent is killed");
    let before = cart.gets("cart")?.key;
    let killed = agent::id()?;
    println!("   $ kill -9 {killed}");
    process::signal(killed, Signal::KILL)?;
    let began = Instant::now();
    process::until(5, || {
        Ok(!std::path::Path::new(&format!("/proc/{killed}")).exists())
    })?;
    let after = cart.gets("cart")?.key;
    ensure!(
        after == before && agent::id()? != killed,
        "the session did not survive"
    );
    println!(
        "   The pod's next call waited for a new agent, and had {GOOD}the same credentials after {} ms{GOOD:#}.",
        began.elapsed().as_millis()
    );
    Ok(())
}
