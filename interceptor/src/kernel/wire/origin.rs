//! Tells a call that began inside a pod from one that the pod only passes on.

use std::{collections::HashSet, io, os::fd::AsFd};

use interceptor_ebpf::wire::CAME_BY_AT;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    address::{AddressHeader, AddressMessage, AddressScope},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::POD_INTERFACE;
use crate::kernel::{
    interfaces::{self, Interface},
    netlink::{Netlink, Unparsed},
    sys,
};

/// The index of the interface by which a call came into the pod's namespace.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CameBy(u32);

/// Where a call on the wire began.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Inside,
    /// With the name of the interface that leads there.
    Outside(String),
}

impl CameBy {
    /// The call began in that very namespace.
    pub const NONE: Self = Self(0);

    /// What `into_wire` wrote into the SYN of an accepted connection.
    pub fn of(connection: impl AsFd) -> io::Result<Self> {
        let frame = sys::saved_syn(connection)?;
        let index = frame.get(CAME_BY_AT..).and_then(<[u8]>::first_chunk);
        Ok(Self(u32::from_ne_bytes(
            *index.ok_or(io::ErrorKind::NotFound)?,
        )))
    }

    /// Looks at the interfaces of the current namespace.
    pub fn origin(self) -> io::Result<Origin> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let network = PodNetwork {
            interfaces: interfaces::all(&netlink)?,
            addressed: addressed(&netlink)?,
        };
        Ok(network.origin(self.0).ok_or(io::ErrorKind::NotFound)?)
    }
}

struct PodNetwork {
    interfaces: Vec<Interface>,
    /// The indices of those that have an address, other than the link-local one that IPv6 gives to all.
    addressed: HashSet<u32>,
}

impl PodNetwork {
    fn origin(&self, index: u32) -> Option<Origin> {
        let came_by = self
            .interfaces
            .iter()
            .find(|interface| interface.index == index)?;
        let way_out = match came_by.kind.as_deref() {
            // The packet does not say which port it came by, so each must lead inwards.
            Some("bridge") => self
                .interfaces
                .iter()
                .find(|port| port.bridge == Some(index) && !self.leads_to_container(port)),
            _ => Some(came_by)
                .filter(|way| !self.leads_to_container(way) && !self.leads_to_guest(way)),
        };
        Some(way_out.map_or(Origin::Inside, |way| Origin::Outside(way.name.clone())))
    }

    /// A veth whose other end is elsewhere than that of the pod's own interface.
    fn leads_to_container(&self, interface: &Interface) -> bool {
        let leads_to_host =
            |own: &Interface| own.name == POD_INTERFACE && own.far_netns == interface.far_netns;
        interface.kind.as_deref() == Some("veth")
            && interface.far_netns.is_some()
            && !self.interfaces.iter().any(leads_to_host)
    }

    /// A tap that only tc can take frames from. A VPN's has an address, or is on a bridge.
    fn leads_to_guest(&self, interface: &Interface) -> bool {
        interface.kind.as_deref() == Some("tun")
            && interface.is_ethernet
            && interface.bridge.is_none()
            && !self.addressed.contains(&interface.index)
    }
}

fn addressed(netlink: &Netlink) -> io::Result<HashSet<u32>> {
    let question = RouteNetlinkMessage::GetAddress(AddressMessage::default());
    let addresses: Vec<Unparsed> = netlink.ask(question, NLM_F_DUMP)?;
    let is_automatic = |address: &AddressHeader| {
        address.family == AddressFamily::Inet6 && address.scope == AddressScope::Link
    };
    Ok(addresses
        .iter()
        .filter_map(|Unparsed(address)| AddressHeader::parse(address).ok())
        .filter(|address| !is_automatic(address))
        .map(|address| address.index)
        .collect())
}
