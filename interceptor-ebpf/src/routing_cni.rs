//! For the tests alone: a CNI that routes in eBPF, as Cilium does on some nodes.
//!
//! On the node's end of a pod's veth, it sends the pod's packets straight to the uplink. They never
//! meet the routing rules.
#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "helpers are raw calls, checked by the verifier")]

use core::ptr;

use aya_ebpf::{
    bindings::TC_ACT_OK, helpers::generated::bpf_redirect_neigh, macros::classifier,
    programs::TcContext,
};

/// The layout of an Ethernet frame and of the headers in it.
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const IPV6_NEXT_HEADER: usize = 14 + 6;
const ICMPV6: u8 = 58;

/// The uplink's index. The loader sets it.
#[unsafe(no_mangle)]
static UPLINK: u32 = 0;

#[classifier]
fn route(ctx: TcContext) -> i32 {
    // The pod still has to find its gateway.
    let is_routed = match u16::from_be(ctx.skb.protocol() as u16) {
        IPV4 => true,
        IPV6 => ctx
            .load::<u8>(IPV6_NEXT_HEADER)
            .is_ok_and(|next| next != ICMPV6),
        _ => false,
    };
    if !is_routed {
        return TC_ACT_OK;
    }
    // SAFETY: the read is volatile since the loader changes the value. With no next hop, the kernel finds one.
    unsafe { bpf_redirect_neigh(ptr::read_volatile(&UPLINK), ptr::null_mut(), 0, 0) as i32 }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
