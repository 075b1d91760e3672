//! Reads Ethernet frames, for the programs on interfaces.

use aya_ebpf::programs::TcContext;

use crate::{METADATA_V4_WORD, METADATA_V6_WORDS, same};

/// The layout of an Ethernet frame and of the headers in it.
pub const ETHERTYPE_AT: usize = 12;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const OUTER_VLAN: u16 = 0x88a8;
const VLAN_TAG_BYTES: usize = 4;
/// No real network stacks more.
const MOST_VLAN_TAGS: usize = 2;

/// The protocol's number, and two of its flags.
pub const TCP: u8 = 6;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;

/// Where the IP header of a packet for a metadata address begins.
#[derive(Clone, Copy)]
pub enum Packet {
    V4(usize),
    V6(usize),
    /// It is behind so many tags that it could be for anyone.
    Hidden,
}

/// Reads the frame itself, since a packet socket can tell the kernel any protocol.
#[inline(always)]
pub fn to_metadata(ctx: &TcContext) -> Option<Packet> {
    for tags in 0..=MOST_VLAN_TAGS {
        let ethertype_at = ETHERTYPE_AT + tags * VLAN_TAG_BYTES;
        let ip = ethertype_at + size_of::<u16>();
        match u16::from_be(ctx.load(ethertype_at).ok()?) {
            IPV4 => {
                return (ctx.load::<u32>(ip + 16).ok()? == METADATA_V4_WORD)
                    .then_some(Packet::V4(ip));
            }
            IPV6 => {
                return same(ctx.load(ip + 24).ok()?, METADATA_V6_WORDS).then_some(Packet::V6(ip));
            }
            VLAN | OUTER_VLAN => {}
            _ => return None,
        }
    }
    Some(Packet::Hidden)
}
