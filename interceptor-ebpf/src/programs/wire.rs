//! Carries the packets of a sandbox or a nested container from the pod's interface to the pod's own
//! listener, and the replies back.

use aya_ebpf::{
    Global,
    bindings::{
        BPF_F_INGRESS, BPF_SOCK_OPS_TCP_CONNECT_CB, TC_ACT_SHOT, TC_ACT_STOLEN, TC_ACT_UNSPEC,
    },
    helpers::generated::{bpf_get_netns_cookie, bpf_redirect, bpf_sk_fullsock},
    macros::{classifier, sock_ops},
    programs::{SkBuffContext, SockOpsContext, TcContext},
};
use interceptor_ebpf::{
    METADATA_PORT, mark, mode,
    wire::{CAME_BY_AT, INDEX_OFFSET, NO_MAC, STAND_IN_MAC, far_end_mac},
};

use crate::{
    METADATA_V4_WORD, METADATA_V6_WORDS,
    frame::{ETHERTYPE_AT, IPV4, IPV6, Packet, RST, TCP, to_metadata},
    maps, same,
};

/// The cookie of the host's network namespace. The agent sets it.
#[unsafe(no_mangle)]
static HOST_NETNS: Global<u64> = Global::new(0);

/// On the pod's interface. While there is no wire the kernel drops the packet, and TCP tries again.
#[classifier]
fn into_wire(ctx: TcContext) -> i32 {
    match address_to_wire(&ctx) {
        // SAFETY: the helper has no preconditions.
        Some(wire) => (unsafe { bpf_redirect(wire, 0) }) as i32,
        None => TC_ACT_UNSPEC,
    }
}

/// The same for a root qdisc, which cannot redirect a packet but can send a copy.
#[classifier]
fn copy_to_wire(ctx: TcContext) -> i32 {
    let Some(wire) = address_to_wire(&ctx) else {
        return TC_ACT_UNSPEC;
    };
    let _ = ctx.clone_redirect(wire, 0);
    TC_ACT_STOLEN
}

/// If the frame is for the wire, rewrites its addresses and returns the wire's index.
#[inline(always)]
fn address_to_wire(ctx: &TcContext) -> Option<u32> {
    const SOURCE_AT: usize = 6;
    if matches!(to_metadata(ctx)?, Packet::Hidden) || maps::control().mode != mode::ACTIVE {
        return None;
    }
    // SAFETY: the context is valid for the whole run.
    let (interface, came_by) = unsafe { ((*ctx.skb.skb).ifindex, (*ctx.skb.skb).ingress_ifindex) };

    let sender = ctx.load::<[u8; 6]>(SOURCE_AT).ok()?;
    ctx.store(CAME_BY_AT, &came_by, 0).ok()?;
    ctx.store(0, &far_end_mac(sender), 0).ok()?;
    Some(interface + INDEX_OFFSET)
}

/// On the pod's end of the wire. A reply then arrives as if from the network.
#[classifier]
fn out_of_wire(ctx: TcContext) -> i32 {
    if is_reply(&ctx) != Some(true) {
        return TC_ACT_SHOT;
    }
    if matches!(ctx.load(0), Ok(STAND_IN_MAC)) {
        let _ = ctx.store(0, &NO_MAC, 0);
    }
    // SAFETY: the context is valid for the whole run.
    unsafe { bpf_redirect((*ctx.skb.skb).ifindex - INDEX_OFFSET, BPF_F_INGRESS.into()) as i32 }
}

/// Any TCP segment but the refusal of a SYN. A call then waits for a listener, and does not fail.
#[inline(always)]
fn is_reply(ctx: &TcContext) -> Option<bool> {
    const IP: usize = ETHERTYPE_AT + size_of::<u16>();
    // The far end sends no IP options.
    let (protocol_at, tcp) = match u16::from_be(ctx.load(ETHERTYPE_AT).ok()?) {
        IPV4 => (IP + 9, IP + 20),
        IPV6 => (IP + 6, IP + 40),
        _ => return None,
    };
    let sequence = ctx.load::<u32>(tcp + 4).ok()?;
    let flags = ctx.load::<u8>(tcp + 13).ok()?;
    let refuses_syn = flags & RST != 0 && sequence == 0;
    Some(ctx.load::<u8>(protocol_at).ok()? == TCP && !refuses_syn)
}

/// Marks a call that is made off the host's network, which the guard cannot see for itself before Linux 6.15.
#[sock_ops]
fn note_nested(ctx: SockOpsContext) -> u32 {
    if ctx.op() == BPF_SOCK_OPS_TCP_CONNECT_CB && dials_metadata(&ctx) {
        // SAFETY: the context is valid for the whole run, and a socket that connects is a full one.
        unsafe {
            let socket = (*ctx.ops).__bindgen_anon_2.sk;
            if !socket.is_null() && bpf_get_netns_cookie(ctx.ops.cast()) != HOST_NETNS.load() {
                maps::set_mark(socket.cast(), mark::NESTED);
            }
        }
    }
    1
}

#[inline(always)]
fn dials_metadata(ctx: &SockOpsContext) -> bool {
    // SAFETY: the context is valid for the whole run. The kernel allows only whole words to be read.
    let ipv6 = [0, 1, 2, 3]
        .map(|index| unsafe { core::ptr::read_volatile(&(*ctx.ops).remote_ip6[index]) });
    u32::from_be(ctx.remote_port()) == u32::from(METADATA_PORT)
        && (ctx.remote_ip4() == METADATA_V4_WORD || same(ipv6, METADATA_V6_WORDS))
}

/// Whether [`note_nested`] has marked the packet's socket.
#[inline(always)]
pub fn is_nested(ctx: &SkBuffContext) -> bool {
    // SAFETY: each pointer is checked for null before it is used.
    unsafe {
        let socket = (*ctx.skb.skb).__bindgen_anon_2.sk;
        if socket.is_null() {
            return false;
        }
        let socket = bpf_sk_fullsock(socket);
        !socket.is_null()
            && maps::mark_of(socket.cast()).is_some_and(|socket| socket.kind == mark::NESTED)
    }
}
