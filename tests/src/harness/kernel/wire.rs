//! The wire, with nested containers that are made by hand.

use std::fs;

use anyhow::{Result, ensure};
use interceptor_tests::client::{self, Dial, METADATA_MAPPED, METADATA_V6, ROLES};
use rustix::process::Signal;

use super::hand_over::waiting_for;
use crate::{
    process::{self, eventually, fails, has, pause, sh, throughout, until},
    world::{
        agent::{self, Launch, PINS, launch},
        log_of,
        pod::{Spec, pod},
        rig::{Rig, RigPod},
    },
};

/// A pod with a link to the node, and a container inside it.
struct Nest {
    outer: RigPod,
    inner: RigPod,
}

fn builder(name: &str) -> Spec {
    pod(&format!("shop/{name}")).role(name).privileged()
}

fn nest(rig: &Rig, spec: Spec, number: u8) -> Result<Nest> {
    let outer = rig.run(spec)?;
    rig.wire(&outer, number)?;
    let inner = rig.nest(&outer)?;
    Ok(Nest { outer, inner })
}

fn has_wire(pod: &RigPod) -> Result<bool> {
    Ok(pod.configure("ip link")?.contains("interceptor"))
}

fn is_blocked(inner: &RigPod) -> Result<()> {
    fails(inner.fetch_by(Dial::default().impatient()), &["dialling"])?;
    ensure!(
        inner.open_routes().is_empty(),
        "it reaches the real service"
    );
    Ok(())
}

/// With tcx, where the kernel has it.
pub fn by_default() -> Result<()> {
    serves("")
}

/// As on a kernel before 6.6.
pub fn by_filter() -> Result<()> {
    serves("--wire=filter")
}

fn serves(flags: &str) -> Result<()> {
    let rig = Rig::start()?;
    rig.api.runtime_class("kata", "kata")?;
    let _agent = launch(&format!("--require-imdsv2 {flags}")).start()?;
    let red = nest(&rig, builder("red"), 1)?;
    let sandbox = pod("shop/blue")
        .role("blue")
        .with("spec.runtimeClassName", "kata");
    let blue = nest(&rig, sandbox, 2)?;
    let plain = nest(&rig, pod("shop/plain").role("plain"), 3)?;
    let _on_host = rig.run(builder("on-host").on_host_network())?;
    agent::status_becomes(10, "wires", 2)?;
    assert!(!has_wire(&plain.outer)?);
    is_blocked(&plain.inner)?;

    // Kata does this, and it fails beside a clsact qdisc.
    blue.outer.configure("tc qdisc add dev eth0 ingress")?;
    for (nest, role) in [(&red, "red"), (&blue, "blue")] {
        assert_eq!(nest.inner.gets(role)?.key, nest.outer.gets(role)?.key);
        for to in [METADATA_MAPPED, METADATA_V6] {
            assert_eq!(
                eventually(5, || nest.inner.fetch_by(Dial::to(to)))?.role,
                role
            );
        }
        assert_eq!(nest.inner.open_routes(), [""; 0]);
        // A runtime takes over each interface that has an address.
        assert_eq!(
            nest.outer
                .configure("ip -oneline address show interceptor")?,
            ""
        );
        nest.inner
            .sh("curl --silent --insecure --max-time 5 https://192.0.2.10:6443/version")?;
    }
    assert_eq!(
        red.inner.get_with(&red.outer.token()?, ROLES)?.text()?,
        "red"
    );
    assert_eq!(blue.inner.get_with(&red.inner.token()?, ROLES)?.status, 401);
    let key = red.inner.fetch()?.key;
    assert_eq!(
        fs::read_to_string(log_of("agent"))?.matches(&key).count(),
        1
    );

    let on_host = pod("shop/stranger").on_host_network();
    is_blocked(&rig.run_in("docker/on-host/app", &on_host, on_host.known_as("none"))?)?;

    red.outer.configure("ip link delete interceptor")?;
    eventually(10, || red.inner.gets("red"))?;

    let uid = red.outer.uid.clone();
    red.inner.end()?;
    rig.remove(red.outer)?;
    agent::status_becomes(10, "wires", 1)?;
    until(10, || Ok(sh("ip link")?.matches(": veth").count() == 2))?;
    until(
        5,
        || Ok(!sh(&format!("ls {PINS}/v1/links"))?.contains(&uid)),
    )?;

    process::run(&mut agent::cli("detach"))?;
    assert_eq!(agent::traces()?, [""; 0]);
    assert!(!has_wire(&blue.outer)?);
    assert!(!blue.outer.configure("tc qdisc")?.contains("htb"));
    assert!(blue.inner.leaks());
    Ok(())
}

/// A pod lends its role to nobody, and the wire gives neither the node's role nor one container's.
pub fn refusals() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.namespace("platform", &[])?;
    let _agent = launch("--container-roles --exempt=namespace=platform").start()?;
    let vpn = nest(&rig, builder("vpn"), 1)?;
    let exempt = nest(&rig, pod("platform/exempt").privileged(), 2)?;
    let mixed = builder("mixed").annotate("container-roles", r#"{"app": "narrow"}"#);
    let mixed = nest(&rig, mixed, 3)?;
    agent::status_becomes(10, "wires", 3)?;

    assert_eq!(exempt.outer.fetch()?.role, client::NODE_ROLE);
    assert!(!exempt.inner.leaks());
    has(
        &exempt.inner.get(ROLES)?.headers["x-interceptor-reason"],
        &["never given to a sandbox"],
    )?;
    has(
        &mixed.inner.get(ROLES)?.headers["x-interceptor-reason"],
        &["cannot be told apart"],
    )?;
    fails(mixed.inner.fetch(), &["403"])?;

    // The peer's tunnel ends in the pod, and runs over the node's network.
    let peer = rig.stranger()?;
    rig.wire(&peer, 9)?;
    vpn.outer.configure(
        "ip link add tunnel type vxlan id 1 remote 198.51.100.9 dstport 4789
        ip address add 10.8.0.1/24 dev tunnel
        ip link set tunnel up",
    )?;
    peer.configure(
        "ip link add tunnel type vxlan id 1 remote 198.51.100.1 dstport 4789
        ip address add 10.8.0.2/24 dev tunnel
        ip link set tunnel up
        ip route add 169.254.169.254 via 10.8.0.1",
    )?;
    fails(peer.token(), &["403", r#"its interface "tunnel""#])?;
    vpn.inner.gets("vpn")?;

    vpn.outer.configure("ip address flush dev tunnel; ip link set tunnel master docker0; ip address add 10.8.0.1/24 dev docker0")?;
    peer.configure("ip neighbour flush dev tunnel")?;
    eventually(5, || {
        fails(vpn.inner.token(), &[r#"its interface "tunnel""#])
    })?;
    fails(peer.token(), &[r#"its interface "tunnel""#])?;

    // The node sends a call to the pod, which sends it out again.
    let id = vpn.outer.id();
    let mac = vpn
        .outer
        .configure("ip -brief link show eth0 | awk '{print $3}'")?;
    let reply = sh(&format!(
        "ip neighbour add 169.254.169.254 lladdr {mac} dev veth{id}
        curl --silent --max-time 5 --interface veth{id} http://169.254.169.254{ROLES}vpn"
    ))?;
    has(reply, &[r#"its interface "eth0""#])?;
    vpn.outer.gets("vpn").map(drop)
}

/// A pod that breaks its own wire is told so, and has it back once it lets it be.
pub fn broken_by_pod() -> Result<()> {
    let rig = Rig::start()?;
    let agent = launch("").start()?;
    let app = nest(&rig, builder("app"), 1)?;
    let breakages = [
        (
            "ip link delete interceptor; ip link add interceptor type bridge",
            "named interceptor",
            "ip link delete interceptor",
        ),
        (
            "ip link set eth0 down; ip link set eth0 name wan0",
            "no Ethernet interface named eth0",
            "ip link set wan0 name eth0; ip link set eth0 up; ip route add default via 169.254.1.1 dev eth0 onlink",
        ),
    ];
    for (breakage, cause, repair) in breakages {
        eventually(10, || app.inner.gets("app"))?;
        // Or the agent may lay the wire again between the two commands.
        process::signal(agent.id(), Signal::STOP)?;
        app.outer.configure(breakage)?;
        process::signal(agent.id(), Signal::CONT)?;
        has(
            &agent::status_becomes(15, "wiresMissing", 1)?["warnings"],
            &["shop/app", cause],
        )?;
        assert_eq!(
            agent::json(&mut agent::cli("explain shop/app"))?["code"],
            "no_wire"
        );
        app.outer.configure(repair)?;
        agent::status_becomes(10, "wiresMissing", 0)?;
    }
    eventually(10, || app.inner.gets("app")).map(drop)
}

/// A socket that is bound to the pod's interface needs no wire.
pub fn bound_socket() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    rig.wire(&app, 1)?;
    for host in ["169.254.169.254", "[fd00:ec2::254]"] {
        let curl = format!(
            "curl --silent --show-error --globoff --max-time 5 --interface eth0 http://{host}{ROLES}"
        );
        assert_eq!(app.sh(&curl)?, "app");
    }
    Ok(())
}

fn instance(instance: &'static str, flags: &str) -> Launch {
    Launch {
        instance,
        ..launch(flags)
    }
}

/// The supervisor keeps the wire, so each next agent answers the call that the last one left waiting.
pub fn through_hangs() -> Result<()> {
    let rig = Rig::start()?;
    let _supervisor = launch("--supervise").start()?;
    let app = nest(&rig, builder("app"), 1)?;
    for _ in 0..2 {
        eventually(10, || app.inner.gets("app"))?;
        // By then the supervisor has its copy.
        pause(1);
        process::signal(agent::id()?, Signal::STOP)?;
        assert_eq!(app.inner.fetch_by(Dial::default().patient())?.role, "app");
    }
    assert_eq!(agent::status()?["crashes"], 2);
    Ok(())
}

/// No call fails in an upgrade, nothing leaks without an agent, and turning it off is a loss.
pub fn upgrades() -> Result<()> {
    let rig = Rig::start()?;
    let app = nest(&rig, builder("app"), 1)?;
    // A fetch each millisecond is past the default rate.
    let unlimited = "--pod-rate=10000";
    let first = launch(unlimited).start()?;
    app.inner.gets("app")?;

    // A lost SYN would take a second, and so fail.
    app.inner.keep_fetching(Dial::default().impatient(), 1)?;
    let second = instance("second", unlimited).start()?;
    first.terminate()?;
    let third = instance("third", unlimited).start()?;
    pause(6);
    second.terminate()?;
    app.inner.tally()?.ensure_all("app")?;

    drop(third);
    throughout(2, || is_blocked(&app.inner))?;
    app.inner.keep_fetching(agent::across_a_start(), 50)?;
    let _third = instance("third", "").start()?;
    app.inner.gets("app")?;
    app.inner.tally()?.ensure_all("app")?;

    let off = instance("off", "--wire=off").spawn()?;
    eventually(15, || {
        has(waiting_for("off")?, &["shop/app", "served by the wire"])
    })?;
    app.inner.gets("app")?;
    drop(off);
    let _off = instance("off", "--wire=off --accept-loss=shop").start()?;
    until(10, || Ok(!has_wire(&app.outer)?))?;
    is_blocked(&app.inner)?;
    assert_eq!(
        agent::json(&mut agent::cli("explain shop/app"))?["code"],
        "wire_off"
    );
    app.outer.gets("app").map(drop)
}
