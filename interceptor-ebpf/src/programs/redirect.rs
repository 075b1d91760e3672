//! Rewrites a pod's `connect` to a metadata address into one to its own loopback.

use core::ptr;

use aya_ebpf::{
    helpers::generated::{
        bpf_get_current_ancestor_cgroup_id, bpf_get_current_cgroup_id, bpf_get_netns_cookie,
        bpf_ktime_get_ns, bpf_setsockopt,
    },
    macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use interceptor_ebpf::{METADATA_PORT, METADATA_V4, Mark, counter, mark, mode};

use crate::{
    LOOPBACK_V4_WORD, LOOPBACK_V6_WORDS, METADATA_V4_WORD, METADATA_V6_WORDS, PASS, guard,
    maps::{self, SOCKETS},
    same, words,
};

/// As in the kernel's headers.
const IPPROTO_TCP: u32 = 6;
const TCP_SYNCNT: i32 = 7;
const SOL_SOCKET: i32 = 1;
const SO_BINDTOIFINDEX: i32 = 62;
/// The kernel's maximum. The hold spends the first few retries within milliseconds.
const SYN_RETRIES: i32 = 127;

#[cgroup_sock_addr(connect4)]
fn connect4(ctx: SockAddrContext) -> i32 {
    // SAFETY: the context is valid for the whole run.
    let address = unsafe { &mut *ctx.sock_addr };
    if address.user_ip4 == METADATA_V4_WORD && claim(&ctx) {
        address.user_ip4 = LOOPBACK_V4_WORD;
    }
    PASS
}

#[cgroup_sock_addr(connect6)]
fn connect6(ctx: SockAddrContext) -> i32 {
    // SAFETY: the context is valid for the whole run. Accesses are volatile because the kernel
    // allows only whole words at constant offsets here.
    unsafe {
        let to = &mut (*ctx.sock_addr).user_ip6;
        let dialled = [0, 1, 2, 3].map(|index| ptr::read_volatile(&to[index]));
        // Java dials IPv4 through IPv6 sockets.
        if same(dialled, const { words(METADATA_V4.to_ipv6_mapped()) }) {
            if claim(&ctx) {
                ptr::write_volatile(&mut to[3], LOOPBACK_V4_WORD);
            }
        } else if same(dialled, METADATA_V6_WORDS) && claim(&ctx) {
            ptr::write_volatile(&mut to[0], LOOPBACK_V6_WORDS[0]);
            ptr::write_volatile(&mut to[3], LOOPBACK_V6_WORDS[3]);
        }
    }
    PASS
}

/// Decides whether a call to a metadata address is ours. If so, marks it and rewrites its port.
#[inline(always)]
fn claim(ctx: &SockAddrContext) -> bool {
    // SAFETY: the context and its socket are valid for the whole run, and the mark is checked.
    unsafe {
        let address = ctx.sock_addr;
        if (*address).protocol != IPPROTO_TCP
            || (*address).user_port != u32::from(METADATA_PORT.to_be())
        {
            return false;
        }
        let control = maps::control();
        let probe = SOCKETS
            .get_ptr_mut(ctx)
            .as_ref()
            .copied()
            .filter(|socket| socket.kind == mark::PROBE);
        let allowed = || {
            guard::allows(bpf_get_current_cgroup_id(), |level| {
                bpf_get_current_ancestor_cgroup_id(level)
            })
        };
        if probe.is_none() && (control.mode == mode::STANDBY || allowed()) {
            return false;
        }
        let port = probe
            .map(|probe| probe.port)
            .filter(|&port| port != 0)
            .unwrap_or(control.port);
        // Unmarked, the call could reach a squatter on the port. Leave it to the guard instead.
        let Some(socket) = SOCKETS.get_or_insert_ptr_mut(ctx, None).as_mut() else {
            return false;
        };
        *socket = Mark {
            kind: mark::REDIRECTED,
            port,
            netns: bpf_get_netns_cookie(address.cast()),
            since_ns: bpf_ktime_get_ns(),
        };
        set_option(ctx, IPPROTO_TCP as i32, TCP_SYNCNT, SYN_RETRIES);
        // A socket that is bound to an interface could not reach the loopback address.
        set_option(ctx, SOL_SOCKET, SO_BINDTOIFINDEX, 0);
        (*address).user_port = u32::from((port as u16).to_be());
    }
    maps::count(counter::REDIRECTED);
    true
}

#[inline(always)]
fn set_option(ctx: &SockAddrContext, level: i32, option: i32, mut value: i32) {
    let size = size_of_val(&value) as i32;
    // SAFETY: the value outlives the call, and is passed with its true size.
    unsafe {
        bpf_setsockopt(
            ctx.sock_addr.cast(),
            level,
            option,
            (&raw mut value).cast(),
            size,
        )
    };
}
