//! The kernel's half of a call: [`redirect`] sends it to the pod's loopback, [`hold`] keeps it
//! waiting until the agent listens there, and [`guard`] and [`uplink`] drop whatever goes another way.
//! [`wire`] carries the calls that meet no connect hook, and [`observe`] tells the agent of what is let through.
#![no_std]
#![no_main]
#![expect(
    unsafe_code,
    reason = "contexts and helpers are raw pointers, checked by the verifier"
)]

mod frame;
mod guard;
mod hold;
mod maps;
mod observe;
mod redirect;
mod uplink;
mod wire;

use core::net::{Ipv4Addr, Ipv6Addr};

use aya_ebpf::{macros::cgroup_skb, programs::SkBuffContext};
use interceptor_ebpf::{METADATA_V4, METADATA_V6};

/// The kernel's verdicts for a cgroup program.
const DROP: i32 = 0;
const PASS: i32 = 1;

const METADATA_V4_WORD: u32 = word(METADATA_V4);
const METADATA_V6_WORDS: [u32; 4] = words(METADATA_V6);
const LOOPBACK_V4_WORD: u32 = word(Ipv4Addr::LOCALHOST);
const LOOPBACK_V6_WORDS: [u32; 4] = words(Ipv6Addr::LOCALHOST);

/// EtherTypes, as `skb.protocol` holds them.
const ETH_P_IP: u32 = 0x0800u16.to_be() as u32;
const ETH_P_IPV6: u32 = 0x86ddu16.to_be() as u32;

/// Runs for every packet that the node sends, so the guard and the hold share one program, and
/// unrelated traffic leaves it without a helper call.
#[cgroup_skb(egress)]
fn egress(ctx: SkBuffContext) -> i32 {
    match ctx.skb.protocol() {
        ETH_P_IP => match header_field::<u32, 16>(&ctx) {
            Some(&METADATA_V4_WORD) => guard::judge(&ctx, false),
            Some(&LOOPBACK_V4_WORD) => hold::until_listening(&ctx, false),
            _ => PASS,
        },
        ETH_P_IPV6 => match header_field::<[u32; 4], 24>(&ctx) {
            Some(&to) if same(to, METADATA_V6_WORDS) => guard::judge(&ctx, true),
            Some(&to) if same(to, LOOPBACK_V6_WORDS) => hold::until_listening(&ctx, true),
            _ => PASS,
        },
        _ => PASS,
    }
}

/// A field of the IP header, which is always in the linear part of an outgoing packet.
#[inline(always)]
fn header_field<T, const OFFSET: usize>(ctx: &SkBuffContext) -> Option<&T> {
    // SAFETY: the context is valid for the whole run, and the read is checked against the end.
    unsafe {
        let start = (*ctx.skb.skb).data as usize;
        let end = (*ctx.skb.skb).data_end as usize;
        (start + OFFSET + size_of::<T>() <= end).then(|| &*((start + OFFSET) as *const T))
    }
}

/// `==` on arrays would compile to a byte-wise `memcmp`.
#[inline(always)]
fn same(a: [u32; 4], b: [u32; 4]) -> bool {
    a[3] == b[3] && a[2] == b[2] && a[1] == b[1] && a[0] == b[0]
}

/// An address as the kernel's structures hold it.
const fn word(address: Ipv4Addr) -> u32 {
    address.to_bits().to_be()
}

const fn words(address: Ipv6Addr) -> [u32; 4] {
    let bits = address.to_bits();
    [
        ((bits >> 96) as u32).to_be(),
        ((bits >> 64) as u32).to_be(),
        ((bits >> 32) as u32).to_be(),
        (bits as u32).to_be(),
    ]
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
