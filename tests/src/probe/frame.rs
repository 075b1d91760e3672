//! Sends a hand-made frame through a packet socket, as a pod with `NET_RAW` can.

use std::{net::UdpSocket, time::Duration};

use anyhow::Result;
use interceptor_tests::order::Frame;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

/// As they are on the wire.
const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
const VLAN_ZERO: [u8; 4] = [0x81, 0x00, 0, 0];
/// What the kernel is told that the frame holds. It is a lie, which a guard must not believe.
const CLAIMED_PROTOCOL: u16 = 0x88b5;

/// Returns the datagram that comes back.
pub fn exchange(frame: Frame) -> Result<String> {
    let replies = UdpSocket::bind((frame.from, 0))?;
    replies.set_read_timeout(Some(Duration::from_millis(250)))?;
    let sender = Socket::new(Domain::PACKET, Type::RAW, None)?;
    sender.send_to(
        &bytes(&frame, replies.local_addr()?.port()),
        &link_address(frame.interface),
    )?;
    let mut answer = [0; 64];
    let length = replies.recv(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer[..length]).into())
}

fn bytes(frame: &Frame, source_port: u16) -> Vec<u8> {
    let source_mac = [2, 0, 0, 0, 0, 1];
    let ethernet = [
        &frame.gateway[..],
        &source_mac,
        &VLAN_ZERO.repeat(frame.tags),
        &ETHERTYPE_IPV4,
    ]
    .concat();
    // 29 bytes of UDP, with a TTL of 64 and room for the checksum.
    let ip_start = [0x45, 0, 0, 29, 0, 0, 0, 0, 64, 17, 0, 0];
    let mut ip = [&ip_start[..], &frame.from.octets(), &frame.to.ip().octets()].concat();
    let sum: u32 = ip
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from(u16::from_be_bytes(*word)))
        .sum();
    let checksum = !(((sum & 0xffff) + (sum >> 16)) as u16);
    ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    // One byte of data, and no checksum.
    let udp = [
        &source_port.to_be_bytes()[..],
        &frame.to.port().to_be_bytes(),
        &[0, 9, 0, 0, b'?'],
    ]
    .concat();
    [ethernet, ip, udp].concat()
}

#[expect(
    unsafe_code,
    reason = "socket2 has no constructor for a packet socket's address"
)]
fn link_address(interface: i32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage is large enough for any address, and is passed with this one's size.
    unsafe {
        let address = storage.view_as::<libc::sockaddr_ll>();
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = CLAIMED_PROTOCOL.to_be();
        address.sll_ifindex = interface;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    }
}
