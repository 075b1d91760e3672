//! The guard's last line, on each interface that leads out of the node.
//!
//! It stops what the routing rules and the cgroup hook never see: a packet that a CNI's own eBPF
//! sends straight to the interface, and a frame from a packet socket.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use interceptor_ebpf::{counter, mode};

use crate::{
    frame::{Packet, SYN, TCP, to_metadata},
    guard, maps,
};

/// Passes with `TC_ACT_UNSPEC`, so that the CNI's programs still run after it.
#[classifier]
fn uplink(ctx: TcContext) -> i32 {
    let Some(packet) = to_metadata(&ctx) else {
        return TC_ACT_UNSPEC;
    };
    if maps::control().mode != mode::ACTIVE || is_allowed(&ctx, packet) {
        return TC_ACT_UNSPEC;
    }
    maps::count(counter::BLOCKED);
    TC_ACT_SHOT
}

#[inline(always)]
fn is_allowed(ctx: &TcContext, packet: Packet) -> bool {
    let skb = ctx.skb.skb;
    // A packet keeps its socket across a veth, so its cgroup alone does not show that it began here.
    // SAFETY: the context is valid for the whole run.
    let began_here = unsafe { (*skb).ingress_ifindex } == 0;
    // SAFETY: the same.
    began_here
        && (unsafe { guard::allows_packet(skb) } || is_bare_segment(ctx, packet) == Some(true))
}

/// The kernel's last word on a closed connection belongs to no cgroup. It can neither open nor ask.
#[inline(always)]
fn is_bare_segment(ctx: &TcContext, packet: Packet) -> Option<bool> {
    let (protocol_at, tcp) = match packet {
        Packet::V4(ip) => (
            ip + 9,
            ip + usize::from(ctx.load::<u8>(ip).ok()? & 0x0f) * 4,
        ),
        Packet::V6(ip) => (ip + 6, ip + 40),
        Packet::Hidden => return None,
    };
    // Fragments could be put together into any segment. The first of them says that more follow.
    if let Packet::V4(ip) = packet
        && u16::from_be(ctx.load(ip + 6).ok()?) & 0x3fff != 0
    {
        return None;
    }
    let [data_offset, flags] = ctx.load::<[u8; 2]>(tcp + 12).ok()?;
    let has_data = ctx.len() as usize > tcp + usize::from(data_offset >> 4) * 4;
    Some(ctx.load::<u8>(protocol_at).ok()? == TCP && flags & SYN == 0 && !has_data)
}
