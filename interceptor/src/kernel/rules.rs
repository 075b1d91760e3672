//! Routing rules that refuse every forwarded packet to a metadata address.
//!
//! A served call never leaves its pod, so a forwarded one comes from something that the connect
//! hooks did not see and no wire took: a packet socket, or a pod that started before the agent.
//! A node's first rule slows all of its forwarding until it reboots, so see [`node_has_any`].
//!
//! ```text
//! 5: to METADATA iif lo goto 7     the node's own packets, which the eBPF guard judges
//! 6: to METADATA prohibit
//! 7: to METADATA nop
//! ```

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use interceptor_ebpf::{METADATA_V4, METADATA_V6};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::netlink::{self, Netlink, Unparsed};

/// Priorities. These come before any CNI's, and after the kernel's own rule at 0.
const SKIP: u32 = 5;
const PROHIBIT: u32 = 6;
const RESUME: u32 = 7;
/// Those of the rules that every node has, for the tables `local`, `main` and `default`.
const KERNELS_OWN: [u32; 3] = [0, 32766, 32767];

/// The layout of a rule, from `linux/fib_rules.h`.
const HEADER_BYTES: usize = 12;
const FRA_DST: u16 = 1;
const FRA_PRIORITY: u16 = 6;

/// Adds the rules that are missing, and counts them.
pub fn install() -> Result<usize> {
    apply(
        rules(),
        RouteNetlinkMessage::NewRule,
        NLM_F_CREATE | NLM_F_EXCL,
        io::ErrorKind::AlreadyExists,
    )
    .context("adding routing rules (they need CONFIG_IP_MULTIPLE_TABLES and CAP_NET_ADMIN)")
}

/// Whether forwarded packets to the IPv4 address are refused.
pub fn are_installed() -> Result<bool> {
    let is_ours = |attributes: &Vec<u8>| {
        netlink::number(attributes, FRA_PRIORITY) == Some(PROHIBIT)
            && netlink::attribute(attributes, FRA_DST) == Some(METADATA_V4.octets().into())
    };
    Ok(attributes_of_all()?.iter().any(is_ours))
}

/// Whether the node has rules besides the kernel's own, for either IP family. Ours then cost nothing more.
pub fn node_has_any() -> Result<bool> {
    let is_added = |attributes: &Vec<u8>| {
        // The kernel leaves out a priority of zero.
        !KERNELS_OWN.contains(&netlink::number(attributes, FRA_PRIORITY).unwrap_or_default())
    };
    Ok(attributes_of_all()?.iter().any(is_added))
}

fn attributes_of_all() -> Result<Vec<Vec<u8>>> {
    // With no family, the kernel lists the rules of all.
    let request = RouteNetlinkMessage::GetRule(RuleMessage::default());
    let all: Vec<Unparsed> = Netlink::open(NETLINK_ROUTE)?
        .ask(request, NLM_F_DUMP)
        .context("listing the routing rules")?;
    let attributes = |Unparsed(rule): Unparsed| Some(rule.get(HEADER_BYTES..)?.to_vec());
    Ok(all.into_iter().filter_map(attributes).collect())
}

/// Removes the rules that are there, and counts them.
pub fn remove() -> Result<usize> {
    apply(
        rules().rev(),
        RouteNetlinkMessage::DelRule,
        0,
        io::ErrorKind::NotFound,
    )
    .context("removing routing rules")
}

fn apply(
    rules: impl Iterator<Item = RuleMessage>,
    message: fn(RuleMessage) -> RouteNetlinkMessage,
    flags: u16,
    already_so: io::ErrorKind,
) -> io::Result<usize> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut changed = 0;
    for rule in rules {
        let ipv6 = rule.header.family == AddressFamily::Inet6;
        match netlink.ask::<Unparsed>(message(rule), NLM_F_ACK | flags) {
            Ok(_) => changed += 1,
            Err(error) if error.kind() == already_so => {}
            Err(_) if ipv6 && !std::path::Path::new("/proc/net/if_inet6").exists() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(changed)
}

/// In an order that never cuts the node itself off.
fn rules() -> impl DoubleEndedIterator<Item = RuleMessage> {
    [IpAddr::V4(METADATA_V4), IpAddr::V6(METADATA_V6)]
        .into_iter()
        .flat_map(|to| {
            let own_packets = vec![
                RuleAttribute::Iifname("lo".into()),
                RuleAttribute::Goto(RESUME),
            ];
            [
                rule(to, RESUME, RuleAction::Nop, vec![]),
                rule(to, SKIP, RuleAction::Goto, own_packets),
                rule(to, PROHIBIT, RuleAction::Prohibit, vec![]),
            ]
        })
}

fn rule(to: IpAddr, priority: u32, action: RuleAction, more: Vec<RuleAttribute>) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = if to.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    rule.header.dst_len = ipnet::IpNet::from(to).prefix_len();
    rule.header.action = action;
    rule.attributes = vec![
        RuleAttribute::Destination(to),
        RuleAttribute::Priority(priority),
        // systemd-networkd deletes every rule that it did not make, except the kernel's.
        RuleAttribute::Protocol(RouteProtocol::Kernel),
    ];
    rule.attributes.extend(more);
    rule
}
