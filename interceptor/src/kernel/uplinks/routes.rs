//! Finds the interfaces by which a packet can leave the node for a metadata address.

use std::{collections::HashSet, io, net::IpAddr, os::fd::AsFd};

use interceptor_ebpf::{METADATA_V4, METADATA_V6};
use ipnet::IpNet;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    route::{RouteHeader, RouteMessage, RouteType},
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

use crate::kernel::{
    Readable,
    interfaces::Interface,
    netlink::{self, Netlink, Unparsed},
};

/// The size of `struct rtmsg`, after which the attributes begin.
const ROUTE_HEADER: usize = 12;

/// The indices of the uplinks: every card, even before it is set up, and whatever a route in any
/// table would send a metadata address to. Pods' own veths are neither.
pub fn uplinks(netlink: &Netlink, interfaces: &[Interface]) -> io::Result<HashSet<u32>> {
    let cards = interfaces
        .iter()
        .filter(|interface| interface.kind.is_none());
    let mut uplinks: HashSet<_> = cards.map(|card| card.index).collect();
    // With no family, the kernel lists the routes of all.
    let routes: Vec<Unparsed> = netlink.ask(
        RouteNetlinkMessage::GetRoute(RouteMessage::default()),
        NLM_F_DUMP,
    )?;
    uplinks.extend(
        routes
            .iter()
            .filter_map(|Unparsed(route)| way_to_metadata(route)),
    );
    Ok(uplinks)
}

fn way_to_metadata(route: &[u8]) -> Option<u32> {
    let header = RouteHeader::parse(route)
        .ok()
        .filter(|header| header.kind == RouteType::Unicast)?;
    let attributes = route.get(ROUTE_HEADER..)?;
    // A default route has no destination.
    let destination = netlink::attribute(attributes, libc::RTA_DST).unwrap_or(vec![0; 16]);
    let (network, metadata): (IpAddr, IpAddr) = match header.address_family {
        AddressFamily::Inet => (
            (*destination.first_chunk::<4>()?).into(),
            METADATA_V4.into(),
        ),
        AddressFamily::Inet6 => (
            (*destination.first_chunk::<16>()?).into(),
            METADATA_V6.into(),
        ),
        _ => return None,
    };
    let leads_there = IpNet::new(network, header.destination_prefix_length)
        .ok()?
        .contains(&metadata);
    netlink::number(attributes, libc::RTA_OIF).filter(|_| leads_there)
}

/// Tells when an interface, a route or a tc filter of the node has changed.
pub struct NetworkChanges {
    socket: Socket,
    readable: Readable,
}

impl NetworkChanges {
    /// Changes count from here on.
    pub fn follow() -> io::Result<Self> {
        let groups =
            libc::RTMGRP_LINK | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE | libc::RTMGRP_TC;
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups as u32))?;
        socket.set_non_blocking(true)?;
        Ok(Self {
            readable: Readable::new(socket.as_fd())?,
            socket,
        })
    }

    /// Waits for a change, and forgets those that came with it.
    pub async fn next(&self) -> io::Result<()> {
        self.readable.wait().await?;
        // What changed is not read. ENOBUFS only says that there was more.
        loop {
            match self.socket.recv(&mut Vec::with_capacity(1), 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return Err(error),
                _ => {}
            }
        }
    }
}
