//! The interfaces of a network namespace.

use std::io;

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{LinkHeader, LinkLayerType, LinkMessage},
};

use super::netlink::{self, Netlink, Unparsed};

/// The size of `struct ifinfomsg`, after which the attributes begin.
const LINK_HEADER: usize = 16;

/// One interface, as the kernel lists it.
#[derive(Clone, Default)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// Its driver, such as `veth` or `bridge`. A card has none.
    pub kind: Option<String>,
    pub is_ethernet: bool,
    /// Zeros if it has none.
    pub mac: [u8; 6],
    pub mtu: u32,
    /// The index of the bridge that it is a port of.
    pub bridge: Option<u32>,
    /// This namespace's number for the one that its other end is in, if that is another.
    pub far_netns: Option<u32>,
}

/// Every interface.
pub fn all(netlink: &Netlink) -> io::Result<Vec<Interface>> {
    let links: Vec<Unparsed> = netlink.ask(
        RouteNetlinkMessage::GetLink(LinkMessage::default()),
        NLM_F_DUMP,
    )?;
    Ok(links
        .iter()
        .filter_map(|Unparsed(link)| interface(link))
        .collect())
}

/// The Ethernet interfaces. The others are loopback and tunnels, which end in one of these.
pub fn ethernet(netlink: &Netlink) -> io::Result<Vec<Interface>> {
    let mut interfaces = all(netlink)?;
    interfaces.retain(|interface| interface.is_ethernet);
    Ok(interfaces)
}

fn interface(link: &[u8]) -> Option<Interface> {
    let header = LinkHeader::parse(link).ok()?;
    let attributes = link.get(LINK_HEADER..)?;
    let details = netlink::attribute(attributes, libc::IFLA_LINKINFO).unwrap_or_default();
    Some(Interface {
        index: header.index,
        name: netlink::name(attributes, libc::IFLA_IFNAME)?,
        kind: netlink::name(&details, libc::IFLA_INFO_KIND),
        is_ethernet: header.link_layer_type == LinkLayerType::Ether,
        mac: netlink::attribute(attributes, libc::IFLA_ADDRESS)
            .and_then(|mac| mac.try_into().ok())
            .unwrap_or_default(),
        mtu: netlink::number(attributes, libc::IFLA_MTU)?,
        bridge: netlink::number(attributes, libc::IFLA_MASTER),
        far_netns: netlink::number(attributes, libc::IFLA_LINK_NETNSID),
    })
}
