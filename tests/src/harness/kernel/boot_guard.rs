//! The gap between a node's boot and its agent's start.

use std::{fs, fs::File, os::fd::AsFd, path::Path, process::Command};

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::json;

use crate::{
    aws,
    process::{self, fails, has, until},
    stage,
    world::{
        NODE, PROXIED_KUBECONFIG,
        agent::{self, BOOT_GUARD, Launch, launch, status_becomes},
        pod::pod,
        rig::Rig,
    },
};

fn is_on_host(wanted: bool) -> Result<()> {
    until(10, || Ok(Path::new(BOOT_GUARD).exists() == wanted))
}

/// The commands that a unit runs with this key.
fn script_of(unit: &str, key: &str) -> String {
    let steps = unit
        .lines()
        .filter_map(|line| line.trim().strip_prefix(key));
    let steps: Vec<_> = steps.map(|step| step.trim_start_matches('-')).collect();
    steps.join("\n")
}

fn preflight() -> Result<String> {
    process::run(&mut agent::cli(&format!(
        "preflight --node {NODE} --kubeconfig {PROXIED_KUBECONFIG} --sts-endpoint {}",
        aws::STS
    )))
}

/// The agent measures the gap, and leaves a guard for just as long as it is needed.
pub fn left_by_the_agent() -> Result<()> {
    let rig = Rig::start()?;
    rig.add_node()?;
    let label = |value: Option<&str>| rig.label_node(value);
    let start = |instance| {
        Launch {
            instance,
            ..launch("--takeover-label=take")
        }
        .start()
    };
    label(Some("true"))?;

    has(
        preflight()?,
        &["there is a gap: the instance allows IMDSv1, with a hop limit of 64"],
    )?;
    let agent = start("first")?;
    status_becomes(5, "bootGuardFault", "the host does not run systemd")?;
    has(
        process::run(&mut agent::cli("status"))?,
        &["open", "there is no boot guard"],
    )?;
    fs::create_dir_all("/run/systemd/system")?;
    status_becomes(10, "bootGap", "guarded")?;
    let unit = fs::read_to_string(BOOT_GUARD)?;
    label(None)?;
    is_on_host(false)?;
    label(Some("true"))?;
    is_on_host(true)?;

    // As a reboot leaves it, on a node whose label was taken off meanwhile.
    drop(agent);
    process::sh(&format!("rm -r {} {}", agent::PINS, agent::RUN_DIR))?;
    process::sh("ip -4 rule flush to 169.254.169.254; ip -6 rule flush to fd00:ec2::254")?;
    label(None)?;
    let early = rig.run(pod("shop/early"))?;
    rig.wire(&early, 2)?;
    until(10, || Ok(early.leaks()))?;
    process::sh(&script_of(&unit, "ExecStart="))?;
    assert_eq!(early.open_routes(), [""; 0]);
    let agent = start("second")?;
    is_on_host(false)?;
    assert!(early.leaks());
    rig.remove(early)?;

    label(Some("true"))?;
    is_on_host(true)?;
    has(
        process::run(&mut agent::cli("detach"))?,
        &["the boot guard"],
    )?;
    assert_eq!(agent::traces()?, [""; 0]);
    drop(agent);

    for (instance, hop_limit, gap) in [("two-hops", 2, "guarded"), ("one-hop", 1, "none")] {
        rig.metadata.require_tokens(hop_limit);
        let _agent = start(instance)?;
        let options = &status_becomes(10, "bootGap", gap)?["metadataOptions"];
        assert_eq!(
            options,
            &json!({"requiresTokens": true, "hopLimit": hop_limit})
        );
        is_on_host(hop_limit > 1)?;
    }
    has(preflight()?, &["there is none"])
}

/// The steps that kOps runs before the kubelet block pods, also a second time, and fail if they cannot.
pub fn of_kops() -> Result<()> {
    let rig = Rig::start()?;
    let early = rig.run(pod("shop/early"))?;
    rig.wire(&early, 2)?;
    let recipe = fs::read_to_string(stage::checkout("deploy/boot-guard/kops.yaml"))?;
    let script = script_of(&recipe, "ExecStartPre=");
    fails(
        process::run(Command::new("setpriv").args(["--reuid=65534", "sh", "-ec", &script])),
        &["not permitted"],
    )?;
    assert!(early.leaks());
    process::sh(&format!("{script}\n{script}"))?;
    assert!(!early.leaks());
    process::run(&mut agent::cli("guard"))?;
    assert_eq!(agent::boot_blocks()?, 2, "the command adds the very same");

    let auditing = launch("--audit").start()?;
    has(
        agent::status()?["warnings"].to_string(),
        &["a boot guard keeps pods"],
    )?;
    auditing.terminate()?;

    // The agent's guard takes its place, and adds rules only on a kernel that has no forward hook.
    let _agent = launch("").start()?;
    let rules = if agent::can_hook_forwarding()? { 0 } else { 6 };
    assert_eq!((agent::boot_blocks()?, agent::rules()?), (0, rules));
    assert_eq!(agent::status()?["unguardedPods"], json!([]));
    assert_eq!(early.open_routes(), [""; 0]);
    Ok(())
}

/// On the virtual machine's own network, where systemd's units run. It has no card.
fn rig_on_host_network() -> Result<Rig> {
    let host = File::open("/proc/1/ns/net")?;
    move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Network))?;
    Rig::start()
}

/// An agent with default settings runs, and the machine is then reset under it.
pub fn before_reboot() -> Result<()> {
    let rig = rig_on_host_network()?;
    let early = rig.run(pod("shop/early"))?;
    rig.wire(&early, 2)?;
    assert!(early.leaks());
    let _agent = launch("").start()?;
    status_becomes(10, "bootGap", "guarded").map(drop)
}

/// On the same disk, a pod that starts before the agent gets nothing.
pub fn after_reboot() -> Result<()> {
    let rig = rig_on_host_network()?;
    assert!(!Path::new(agent::PINS).exists());
    let early = rig.run(pod("shop/early").role("early"))?;
    rig.wire(&early, 2)?;
    assert_eq!(early.open_routes(), [""; 0]);

    let _agent = launch("").start()?;
    early.gets("early")?;
    assert_eq!(agent::status()?["unguardedPods"], json!([]));
    process::run(&mut agent::cli("detach"))?;
    is_on_host(false)?;
    assert!(early.leaks());
    Ok(())
}
