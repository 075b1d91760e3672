//! Packets that go round the routing rules are dropped on their way out of the node.

use std::fs;

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    programs::{SchedClassifier, TcAttachType, tc},
};
use interceptor_tests::{
    client::{Dial, NODE_ROLE, NODE_SECRET},
    order::{Frame, Order},
};

use crate::{
    aws::OTHER_PORT,
    process::{self, sh, until},
    world::{
        NODE_IP,
        agent::{self, PINS, launch},
        pod::{Pod, pod},
        rig::{Rig, RigPod},
    },
};

static ROUTING_CNI: &[u8] = aya::include_bytes_aligned!("../../../routing-cni.o");

fn index_of(interface: &str) -> Result<u32> {
    Ok(
        fs::read_to_string(format!("/sys/class/net/{interface}/ifindex"))?
            .trim()
            .parse()?,
    )
}

/// A sandbox, whose calls no `connect` hook sees, behind a CNI that sends its packets straight to `uplink`.
fn sandbox_behind_cni(rig: &Rig, number: u8, uplink: &str) -> Result<(RigPod, Ebpf)> {
    let spec = pod(&format!("shop/sandboxed{number}"));
    let sandbox = rig.run_in("system.slice/sandbox.service", &spec, spec.known_as(""))?;
    rig.wire(&sandbox, number)?;
    let veth = format!("veth{}", sandbox.id());
    let mut cni = EbpfLoader::new()
        .override_global("UPLINK", &index_of(uplink)?, true)
        .load(ROUTING_CNI)?;
    let program: &mut SchedClassifier =
        cni.program_mut("route").context("no program")?.try_into()?;
    program.load()?;
    tc::qdisc_add_clsact(&veth)?;
    program.attach(&veth, TcAttachType::Ingress)?;
    Ok((sandbox, cni))
}

/// How many of three hand-made frames, with none, one and two VLAN tags, bring the node's secret.
fn frames_answered(pod: &Pod) -> Result<usize> {
    let address = sh("ip netns exec aws cat /sys/class/net/eth0/address")?;
    let gateway: Vec<_> = address
        .split(':')
        .map(|byte| u8::from_str_radix(byte, 16))
        .collect::<Result<_, _>>()?;
    let frame = Frame {
        interface: index_of("eth0")? as i32,
        gateway: gateway[..].try_into()?,
        from: NODE_IP.parse()?,
        to: format!("169.254.169.254:{OTHER_PORT}").parse()?,
        tags: 0,
    };
    let is_answered = |&tags: &usize| {
        pod.order::<String>(Order::Frame(Frame { tags, ..frame }))
            .is_ok_and(|reply| reply == NODE_SECRET)
    };
    Ok((0..3).filter(is_answered).count())
}

/// With tcx where the kernel has it.
pub fn by_default() -> Result<()> {
    guards("")
}

/// As on kernels before 6.6.
pub fn by_filter() -> Result<()> {
    guards("--uplink-guard=filter")
}

fn guards(flags: &str) -> Result<()> {
    let rig = Rig::start()?;
    let (sandbox, _cni) = sandbox_behind_cni(&rig, 2, "eth0")?;
    let on_host = rig.run(pod("shop/on-host").on_host_network())?;
    let all_open = || Ok(sandbox.open_routes().len() == 7 && frames_answered(&on_host)? == 3);
    let all_closed =
        || anyhow::Ok(sandbox.open_routes().is_empty() && frames_answered(&on_host)? == 0);
    until(10, all_open)?;

    let running = launch(flags).start()?;
    let blocked = || anyhow::Ok(agent::status()?["kernel"]["blocked"].take());
    for _ in 0..20 {
        assert_eq!(Dial::default().fetch()?.role, NODE_ROLE);
    }
    assert_eq!(blocked()?, 0, "no packet of the host's is dropped");
    assert_eq!(sandbox.open_routes(), [""; 0]);
    assert_eq!(frames_answered(&on_host)?, 0);

    // CNIs remove other people's filters, or the whole qdisc.
    let repairs = || agent::metric(r#"interceptor_repairs_total{what="uplink"}"#);
    sh(&format!(
        "tc qdisc delete dev eth0 clsact || bpftool link detach pinned {PINS}/v1/links/uplink_[0-9]*"
    ))?;
    until(10, || Ok(repairs()? == 1.0))?;
    assert!(all_closed()?);

    a_new_interface_is_guarded(&rig)?;
    assert_eq!(repairs()?, 1.0, "a new interface is no repair");

    drop(running);
    assert!(all_closed()?, "the guard outlives the agent");
    process::run(&mut agent::cli("detach"))?;
    assert_eq!(agent::traces()?, [""; 0]);
    assert_eq!(sh("tc filter show dev eth0 egress")?, "");
    until(10, all_open)
}

/// Routing rules slow every forwarded packet, so they come only where they are free or needed.
pub fn without_rules() -> Result<()> {
    let rig = Rig::start()?;
    let spec = pod("shop/sandboxed");
    let sandbox = rig.run_in("system.slice/sandbox.service", &spec, spec.known_as(""))?;
    rig.wire(&sandbox, 2)?;
    let all_open = || Ok(sandbox.open_routes().len() == 7);
    until(10, all_open)?;
    let has_forward_hook = agent::can_hook_forwarding()?;

    // No interface has a guard, as one that appears while no agent runs has none.
    let unguarded = || launch("--uplink-guard=off").start();
    let running = unguarded()?;
    assert_eq!(agent::rules()?, if has_forward_hook { 0 } else { 6 });
    assert_eq!(sandbox.open_routes(), [""; 0]);
    assert_eq!(Dial::default().fetch()?.role, NODE_ROLE);
    if has_forward_hook {
        let repairs = || agent::metric(r#"interceptor_repairs_total{what="hook"}"#);
        sh(&format!(
            "bpftool link detach pinned {PINS}/v1/links/uplink_any4"
        ))?;
        until(10, || Ok(repairs()? == 1.0))?;
        sh(&format!("rm {PINS}/v1/links/uplink_any6"))?;
        assert_eq!(sandbox.open_routes(), [""; 0]);
        until(10, || Ok(repairs()? == 2.0))?;
    }
    drop(running);
    assert_eq!(sandbox.open_routes(), [""; 0], "it outlives the agent");

    if has_forward_hook {
        // As a takeover leaves the node if it fails before the mode has changed.
        sh(&format!(
            "bpftool map update pinned {PINS}/v1/maps/CONTROL key 0 0 0 0 value 0 0 0 0 0 0 0 0"
        ))?;
        let auditing = launch("--audit").start()?;
        until(10, all_open)?;
        auditing.terminate()?;
    }

    let running = unguarded()?;
    assert_eq!(agent::rules()?, if has_forward_hook { 0 } else { 6 });
    sh("ip rule add priority 512 to 10.0.0.1 lookup main")?;
    until(10, || Ok(agent::rules()? == 6))?;
    assert_eq!(sandbox.open_routes(), [""; 0]);
    let repairs = agent::metric(r#"interceptor_repairs_total{what="rule"}"#)?;
    assert_eq!(repairs, 0.0);
    drop(running);
    process::run(&mut agent::cli("detach"))?;
    until(10, all_open)
}

/// It has a routing table of its own, as the VPC CNI gives each interface.
fn a_new_interface_is_guarded(rig: &Rig) -> Result<()> {
    let is_guarded = || anyhow::Ok(agent::status()?["uplinks"].to_string().contains("eth1"));
    sh("ip link add eth1 type veth peer name eth1 netns aws
        ip address add 203.0.113.10/24 dev eth1
        ip -n aws address add 203.0.113.1/24 dev eth1
        ip link set eth1 up
        ip -n aws link set eth1 up
        ip -n aws route add 198.51.100.3 via 203.0.113.10
        ip route add default via 203.0.113.1 table 2
        ip rule add oif eth1 table 2")?;
    until(5, is_guarded)?;
    let (sandbox, _cni) = sandbox_behind_cni(rig, 3, "eth1")?;
    let before = agent::status()?["kernel"]["blocked"].as_u64();
    assert!(!sandbox.leaks());
    assert!(
        agent::status()?["kernel"]["blocked"].as_u64() > before,
        "it was the guard that stopped it"
    );

    sh("ip link delete eth1")?;
    until(5, || Ok(!is_guarded()?))?;
    agent::status_becomes(5, "ready", true).map(drop)
}
