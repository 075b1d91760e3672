//! What the hooks and the guard cost traffic that is not for them.
//!
//! The same network is built twice, and only one of the two has Interceptor:
//!
//! ```text
//! client ─┬─ near node ── router ── far node ── server on the far node
//! server ─┘
//! ```

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Result;
use interceptor_tests::order::{Order, Peer, Traffic};

use super::{
    arena::Arena,
    report::{Contender, record_ours},
};
use crate::{
    process::{sh, until},
    world::{agent, rig::RigPod},
};

/// Where a process's memory lands can outweigh the hooks, so each network has several.
const CLIENTS: u8 = 8;
const ROUNDS: usize = 400;
const KINDS: [(Traffic, &str); 3] = [
    (Traffic::Connects, "connects"),
    (Traffic::SmallRequests, "small requests"),
    (Traffic::Bulk, "bulk"),
];
/// The second byte of the addresses on each node.
const NEAR: u8 = 1;
const FAR: u8 = 2;
/// The third byte of a server's address.
const SERVER: u8 = 100;

/// The names of the namespaces that forward a network's packets.
struct Network {
    near: &'static str,
    router: &'static str,
    far: &'static str,
}

/// The rig's own node, and its AWS host.
const HOOKED: Network = Network {
    near: "rig",
    router: "aws",
    far: "far",
};
const PLAIN: Network = Network {
    near: "plain-near",
    router: "plain-router",
    far: "plain-far",
};

/// Where a client's server is.
#[derive(Clone, Copy)]
enum Distance {
    Loopback,
    OneNode,
    TwoNodes,
}

/// Each figure is the median of paired rounds.
pub fn traffic() -> Result<()> {
    let arena = Arena::without_kube2iam()?;
    let _agent = arena.interceptor_with("--uplink-guard=auto").start()?;
    build_networks()?;
    let mut pairs = Vec::new();
    for number in 0..CLIENTS {
        pairs.push([
            HOOKED.connect(arena.pod(Contender::Interceptor, number.into())?, number)?,
            PLAIN.connect(arena.pod(Contender::Floor, number.into())?, number)?,
        ]);
    }
    let measure = |title: &str, distance| {
        KINDS.into_iter().try_for_each(|(kind, name)| {
            record_ours(
                format!("{title}: {name}"),
                "of an unhooked pod's rate",
                median_ratio(&pairs, distance, kind)?,
            )
        })
    };
    measure("Unrelated traffic", Distance::Loopback)?;
    measure("Unrelated traffic on one node", Distance::OneNode)?;
    measure("Unrelated traffic across two nodes", Distance::TwoNodes)?;
    add_rules_of_a_cni()?;
    measure("With a CNI's rules, on one node", Distance::OneNode)?;
    measure("With a CNI's rules, across two nodes", Distance::TwoNodes)
}

fn median_ratio(pairs: &[[RigPod; 2]], distance: Distance, kind: Traffic) -> Result<f64> {
    let peers = [HOOKED, PLAIN].map(|network| network.server(distance));
    let mut ratios = Vec::new();
    for round in 0..ROUNDS {
        let pair = &pairs[round / 2 % pairs.len()];
        let mut took = [Duration::ZERO; 2];
        for side in [round % 2, 1 - round % 2] {
            took[side] = pair[side].order(Order::Traffic(kind, peers[side].clone()))?;
        }
        let [hooked, plain] = took;
        ratios.push(plain.div_duration_f64(hooked));
    }
    ratios.sort_by(f64::total_cmp);
    Ok(ratios[ratios.len() / 2])
}

fn build_networks() -> Result<()> {
    sh(&format!("ip netns attach {} $$", HOOKED.near))?;
    sh(&format!("ip netns add {}", PLAIN.router))?;
    add_node(PLAIN.router, PLAIN.near, NEAR)?;
    for network in [HOOKED, PLAIN] {
        add_node(network.router, network.far, FAR)?;
        for (node, number) in [(network.near, NEAR), (network.far, FAR)] {
            sh(&format!("ip netns add {node}-server"))?;
            link(node, &format!("{node}-server"), number, SERVER)?;
        }
    }
    guard_like_the_rig(HOOKED.far)
}

fn add_node(router: &str, node: &str, number: u8) -> Result<()> {
    sh(&format!("ip netns add {node}"))?;
    link(router, node, 0, number)?;
    let route = format!("10.{number}.0.0/16 via 10.0.{number}.2");
    sh(&format!("ip -n {router} route add {route}")).map(drop)
}

/// Makes `gateway` the way out of `namespace`, which gets the address `10.NODE.NUMBER.2`.
fn link(gateway: &str, namespace: &str, node: u8, number: u8) -> Result<()> {
    let subnet = format!("10.{node}.{number}");
    sh(&format!(
        "ip netns exec {gateway} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
        ip -n {gateway} link add link{number} type veth peer name eth0 netns {namespace}
        ip -n {gateway} address add {subnet}.1/30 dev link{number}
        ip -n {gateway} link set link{number} up
        ip -n {namespace} address add {subnet}.2/30 dev eth0
        ip -n {namespace} link set eth0 up
        ip -n {namespace} route add default via {subnet}.1"
    ))
    .map(drop)
}

/// A rig has one agent, so the far node gets a copy of its uplink's program.
fn guard_like_the_rig(node: &str) -> Result<()> {
    sh(&format!(
        "bpftool prog pin name uplink /sys/fs/bpf/far-uplink
        nsenter --net=/run/netns/{node} tc qdisc add dev eth0 clsact
        nsenter --net=/run/netns/{node} tc filter add dev eth0 egress bpf direct-action pinned /sys/fs/bpf/far-uplink"
    ))
    .map(drop)
}

/// A node's first routing rule, whoever adds it, takes all packets off the kernel's fast lookup.
/// The VPC CNI has one for each pod.
fn add_rules_of_a_cni() -> Result<()> {
    for network in [HOOKED, PLAIN] {
        for (node, number) in [(network.near, NEAR), (network.far, FAR)] {
            for pod in (0..CLIENTS).chain([SERVER]) {
                let rule = format!("priority 512 to 10.{number}.{pod}.2 lookup main");
                sh(&format!("ip -n {node} rule add {rule}"))?;
            }
        }
    }
    // The agent answers with its own rules, and the far node gets the same.
    until(10, || Ok(agent::rules()? == 6))?;
    let rules = ["7 nop", "5 iif lo goto 7", "6 prohibit"];
    let add = |rule| {
        sh(&format!(
            "ip -n {} rule add to 169.254.169.254 priority {rule}",
            HOOKED.far
        ))
    };
    rules.into_iter().try_for_each(|rule| add(rule).map(drop))
}

impl Network {
    /// Puts a client on the near node.
    fn connect(&self, client: RigPod, number: u8) -> Result<RigPod> {
        let name = format!("{}-client{number}", self.near);
        sh(&format!("ip netns attach {name} {}", client.id()))?;
        link(self.near, &name, NEAR, number)?;
        Ok(client)
    }

    fn server(&self, distance: Distance) -> Peer {
        let on = |node, number| Peer {
            netns: format!("/run/netns/{node}-server").into(),
            address: Ipv4Addr::new(10, number, SERVER, 2),
        };
        match distance {
            Distance::Loopback => Peer {
                netns: "/proc/self/ns/net".into(),
                address: Ipv4Addr::LOCALHOST,
            },
            Distance::OneNode => on(self.near, NEAR),
            Distance::TwoNodes => on(self.far, FAR),
        }
    }
}
