//! The commands of the manual's four pages, as they stand there, with a registry that `publish` has filled.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::Dial;
use serde_json::json;

use super::migration::served_by_old_agent;
use crate::{
    aws::BASE,
    process::{self, Daemon, Ran, attempt, eventually, sh},
    stage,
    world::{
        self, CA, FILES, NODE, NODE_IP, agent,
        cluster::{Cluster, tool},
        old_agent,
        pod::{IMAGE, pod},
    },
};

/// Starts a registry, and publishes to it. Everything in the seal, and in the image, trusts the seal's authority.
fn publish(cluster: &Cluster) -> Result<Daemon> {
    let pair = cluster.authority.issue(&[NODE_IP])?;
    let tls = json!({"certificate": world::write("registry.pem", pair.certificate)?, "key": world::write("registry.key", pair.key)?});
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "/var/lib/registry"}},
        "http": {"addr": registry(), "tls": tls},
    });
    let mut serve = Command::new("docker-registry");
    let daemon = world::daemon(
        "registry",
        serve
            .arg("serve")
            .arg(world::write("registry.yaml", config)?),
    )?;
    sh(&format!(
        "mount --bind {CA} /etc/ssl/certs/ca-certificates.crt"
    ))?;
    world::resolve_sts()?;
    eventually(30, || {
        sh(&format!("curl --fail https://{}/v2/", registry()))
    })?;
    let mut publish = tool("env");
    publish
        .arg(stage::built("tasks"))
        .args(["publish", &registry(), "--binary"]);
    process::run(publish.arg(stage::built("interceptor")))?;
    Ok(daemon)
}

fn registry() -> String {
    format!("{NODE_IP}:5000")
}

/// Writes each file that the page shows, and runs each command. `cargo` has had its turn in [`publish`].
fn follow(page: &str) -> Result<()> {
    let text = fs::read_to_string(stage::checkout(&format!("docs/{page}")))?;
    let mut commands = 0;
    for block in text.split("```").skip(1).step_by(2) {
        let (language, body) = block.split_once('\n').context("a block is empty")?;
        if language == "yaml"
            && let Some((file, _)) = body
                .strip_prefix("# ")
                .and_then(|rest| rest.split_once('\n'))
        {
            world::write(file, body)?;
        }
        for line in body
            .lines()
            .filter(|line| language == "sh" && !line.starts_with("cargo "))
        {
            run(line).with_context(|| format!("in {page}"))?;
            commands += 1;
        }
    }
    ensure!(commands > 0, "{page} has no command");
    Ok(())
}

fn run(line: &str) -> Result<()> {
    let path = format!("{}:{}", stage::built("").display(), std::env::var("PATH")?);
    let variables = [
        ("PATH", &*path),
        ("REGISTRY", &registry()),
        ("NODE", NODE),
        ("IMAGE", IMAGE),
    ];
    let mut shell = tool("timeout 200 sh -c");
    let Ran { code, out, errors } = attempt(shell.arg(line).envs(variables).current_dir(FILES))?;
    // As the pages say, it exits 1 when it has something to show.
    let has_shown = line.starts_with("interceptor plan") && code == 1;
    ensure!(
        code == 0 || has_shown,
        "`{line}` exited with {code}: {out}{errors}"
    );
    Ok(())
}

/// From the first install to the removal.
pub fn install_rules_operate() -> Result<()> {
    let cluster = Cluster::of(1, "cgroupfs")?;
    let _registry = publish(&cluster)?;
    follow("install.md")?;
    follow("rules.md")?;
    // The reader's pod is an application, and has called.
    let credentials = "169.254.169.254/latest/meta-data/iam/security-credentials/pod-cart";
    run(&format!(
        "kubectl -n shop exec cart -- curl --fail --silent {credentials}"
    ))?;
    follow("operations.md")?;
    assert_eq!(agent::traces()?, [""; 0]);
    Ok(())
}

/// A pod keeps its role throughout.
pub fn migrate() -> Result<()> {
    let cluster = Cluster::bare()?;
    let _registry = publish(&cluster)?;
    old_agent::start_stand_in(&cluster)?;
    let labels = json!({"app": "kube2iam"});
    let container = json!({"name": "kube2iam", "image": "kube2iam", "args": [format!("--base-role-arn={BASE}"), "--namespace-restrictions"]});
    // The stand-in does its work, so it runs on no node.
    let spec = json!({"containers": [container], "nodeSelector": labels});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    cluster.api.create(
        "/apis/apps/v1/namespaces/kube-system/daemonsets",
        json!({"metadata": {"name": "kube2iam"}, "spec": {"selector": {"matchLabels": labels}, "template": template}}),
    )?;
    let cart = cluster.run(pod("shop/cart").role("cart"))?;
    eventually(10, || served_by_old_agent(&cart))?;
    cart.keep_fetching(Dial::default(), 20)?;
    follow("migrating.md")?;
    cart.tally()?.ensure_all("cart")?;
    assert!(served_by_old_agent(&cart).is_err() && !cart.leaks());
    Ok(())
}
