//! Pods whose way to the metadata address is not a plain `eth0`.

use anyhow::Result;
use interceptor_tests::client::{Dial, METADATA_V6, ROLES};

use crate::{
    process::{self, eventually, sh},
    world::{
        agent::{self, Launch, launch},
        pod::pod,
        rig::{Rig, RigPod},
        sandbox::Place,
    },
};

/// As the VPC CNI does on an IPv6 cluster: IPv4 leaves by a link of its own.
fn add_ipv4_link(pod: &RigPod) -> Result<()> {
    let id = pod.id();
    sh(&format!(
        "ip link add v4-{id} type veth peer name v4if0 netns {id}
        ip address add 169.254.172.1/22 dev v4-{id}
        ip link set v4-{id} up"
    ))?;
    pod.configure(
        "ip -4 address flush dev eth0
        ip address add 169.254.172.2/22 dev v4if0
        ip link set v4if0 up
        ip route replace default via 169.254.172.1 dev v4if0
        iptables-legacy -w -t nat -A POSTROUTING -o v4if0 -j MASQUERADE",
    )
    .map(drop)
}

/// This kernel may have no netkit. A bridge that has lost its last port has no MAC address either.
fn add_link_without_mac(pod: &RigPod) -> Result<()> {
    let listed = pod.configure(
        "ip link add eth0 type bridge
        ip link add gone type veth peer name too
        ip link set gone master eth0
        ip link set eth0 up arp off
        ip link delete gone
        ip address add 198.51.100.7 dev eth0
        ip route add default dev eth0
        ip -brief link show eth0",
    )?;
    process::has(listed, &["00:00:00:00:00:00"])
}

/// A second interface, under gVisor and under a nested container, and an interface with no MAC address.
pub fn other_interface() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.runtime_class("gvisor", "runsc")?;
    let privileged = |name: &str| rig.run(pod(&format!("shop/{name}")).role(name).privileged());
    let two_links = privileged("two-links")?;
    rig.wire(&two_links, 1)?;
    add_ipv4_link(&two_links)?;
    let no_mac = privileged("no-mac")?;
    add_link_without_mac(&no_mac)?;
    let sandbox = rig.run(
        pod("shop/sandbox")
            .role("sandbox")
            .with("spec.runtimeClassName", "gvisor"),
    )?;
    rig.wire(&sandbox, 2)?;
    add_ipv4_link(&sandbox)?;
    let first = launch("").start()?;
    agent::status_becomes(10, "wires", 3)?;

    rig.nest(&no_mac)?.gets("no-mac")?;
    let curl = format!("curl --silent --show-error --max-time 20 http://169.254.169.254{ROLES}");
    assert_eq!(
        Place::of(&sandbox)?.run_in_gvisor("sandbox", &curl)?,
        "sandbox"
    );
    let nested = rig.nest(&two_links)?;
    let both_ways_work = || {
        nested.gets("two-links")?;
        assert_eq!(
            eventually(5, || nested.fetch_by(Dial::to(METADATA_V6)))?.role,
            "two-links"
        );
        anyhow::Ok(())
    };
    both_ways_work()?;
    assert_eq!(nested.open_routes(), [""; 0]);

    // A successor takes over every part of a wire, and lays none again.
    let links = || two_links.configure("ip -brief link | grep interceptor");
    let before = links()?;
    let _second = Launch {
        instance: "second",
        ..launch("")
    }
    .start()?;
    first.terminate()?;
    both_ways_work()?;
    assert_eq!((links()?, before.lines().count()), (before.clone(), 2));
    process::run(&mut agent::cli("detach --instance second"))?;
    eventually(10, || process::fails(links(), &[]))
}
