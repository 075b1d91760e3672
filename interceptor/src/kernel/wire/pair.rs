//! Makes the veth pair, and the namespace at its far end.

use std::{
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use interceptor_ebpf::{
    METADATA_PORT, METADATA_V4, METADATA_V6,
    wire::{INDEX_OFFSET, far_end_mac},
};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    link::{
        AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth, LinkAttribute,
        LinkFlags, LinkInfo, LinkMessage,
    },
    route::{RouteAttribute, RouteHeader, RouteMessage, RouteType},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use socket2::{Domain, Socket, Type};

use super::ways::Way;
use crate::kernel::{
    interfaces::Interface,
    namespaces,
    netlink::{Netlink, Unparsed},
    sys,
};

/// The name of the interface at both ends.
const NAME: &str = "interceptor";
/// The far end's index. Its namespace has only the loopback besides.
const FAR_END: u32 = 2;
/// Linux's default limit.
const BACKLOG: i32 = 4096;
const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// Whether `end` is the pod's end of a pair for that `interface`. A pod can give any name to any other.
pub fn is_end_for(end: &Interface, interface: &Interface) -> bool {
    end.index == interface.index + INDEX_OFFSET && end.kind.as_deref() == Some("veth")
}

/// Makes the pair for one `way` out of the pod, and a listener at its far end. The pod's end is left down.
pub fn make(in_pod: &Netlink, way: &Way) -> Result<Socket> {
    let pod = File::open("/proc/thread-self/ns/net")?;
    sys::unshare_network().context("making a network namespace")?;
    let socket = make_from_far_end(in_pod, way);
    namespaces::enter(&pod)?;
    socket
}

fn make_from_far_end(in_pod: &Netlink, way: &Way) -> Result<Socket> {
    let far = File::open("/proc/thread-self/ns/net")?;
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let pods_end = way.interface.index + INDEX_OFFSET;
    let name = way.numbered(NAME);
    let pair = RouteNetlinkMessage::NewLink(pair(&way.interface, &name, pods_end, &far));
    change(in_pod, pair, NEW)
        .with_context(|| format!("making a veth pair named {name}, with the index {pods_end}"))?;
    // gVisor and Kata take over each interface that has an address, even a link-local one.
    let has_ipv6 = forbid_ipv6_address(in_pod, pods_end).is_ok();
    set_up(&netlink, FAR_END)?;
    hold_address(&netlink, METADATA_V4.into()).context("adding the metadata address")?;
    let any: IpAddr = if has_ipv6 && hold_address(&netlink, METADATA_V6.into()).is_ok() {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    let address = SocketAddr::new(any, METADATA_PORT);
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    sys::save_syn_frames(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Without ARP, the far end sends each frame to its own MAC address, which stands for the pod's.
fn pair(interface: &Interface, name: &str, pods_end: u32, far: &File) -> LinkMessage {
    let end = |index| {
        let mut end = with_flag(index, LinkFlags::Noarp);
        end.attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Mtu(interface.mtu),
        ];
        end
    };
    let mut far_end = end(FAR_END);
    far_end.attributes.extend([
        LinkAttribute::Address(far_end_mac(interface.mac).into()),
        LinkAttribute::NetNsFd(far.as_raw_fd()),
    ]);
    let mut pair = end(pods_end);
    pair.attributes.push(LinkAttribute::LinkInfo(vec![
        LinkInfo::Kind(InfoKind::Veth),
        LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(far_end))),
    ]));
    pair
}

/// Fails only if the interface has no IPv6 at all.
fn forbid_ipv6_address(netlink: &Netlink, index: u32) -> io::Result<()> {
    let mut link = with_flag(index, LinkFlags::empty());
    let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    link.attributes
        .push(LinkAttribute::AfSpecUnspec(vec![no_address]));
    change(netlink, RouteNetlinkMessage::SetLink(link), 0)
}

/// Gives the far end an address, and a route to every other of its family.
fn hold_address(netlink: &Netlink, held: IpAddr) -> io::Result<()> {
    let family = if held.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    let mut address = AddressMessage::default();
    address.header.family = family;
    address.header.index = FAR_END;
    address.header.prefix_len = IpNet::from(held).prefix_len();
    address.header.flags = AddressHeaderFlags::Nodad;
    address.attributes.push(AddressAttribute::Local(held));
    change(netlink, RouteNetlinkMessage::NewAddress(address), NEW)?;

    let mut route = RouteMessage::default();
    route.header.address_family = family;
    route.header.table = RouteHeader::RT_TABLE_MAIN;
    route.header.kind = RouteType::Unicast;
    route.attributes.push(RouteAttribute::Oif(FAR_END));
    change(netlink, RouteNetlinkMessage::NewRoute(route), NEW)
}

/// It does nothing to an interface that is up.
pub fn set_up(netlink: &Netlink, index: u32) -> io::Result<()> {
    change(
        netlink,
        RouteNetlinkMessage::SetLink(with_flag(index, LinkFlags::Up)),
        0,
    )
}

/// Removes both ends, unless they have just gone with their namespace.
pub fn remove(netlink: &Netlink, end: &Interface) -> Result<()> {
    let link = with_flag(end.index, LinkFlags::empty());
    match change(netlink, RouteNetlinkMessage::DelLink(link), 0) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        outcome => outcome.context("removing a veth pair"),
    }
}

fn with_flag(index: u32, flag: LinkFlags) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.header.flags = flag;
    link.header.change_mask = flag;
    link
}

fn change(netlink: &Netlink, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
    netlink
        .ask::<Unparsed>(request, NLM_F_ACK | flags)
        .map(drop)
}
