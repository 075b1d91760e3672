//! Drops the SYN of a redirected call until the agent listens in that network namespace.
//! TCP's own retransmission is the wait, so a new pod cannot race its listener.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_SOCK_OPS_TIMEOUT_INIT, BPF_TCP_SYN_SENT, bpf_sock_tuple},
    helpers::generated::{
        bpf_ktime_get_ns, bpf_sk_fullsock, bpf_sk_lookup_tcp, bpf_sk_release, bpf_skb_cgroup_id,
    },
    macros::sock_ops,
    programs::{SkBuffContext, SockOpsContext},
};
use aya_log_ebpf::warn;
use interceptor_ebpf::{Mark, Wake, counter, mark};

use crate::{
    DROP, LOOPBACK_V4_WORD, LOOPBACK_V6_WORDS, PASS,
    maps::{self, WAKES, WOKEN},
};

/// Reported as congestion, a drop makes TCP retry every 500 ms instead of doubling its wait.
const DROP_AS_CONGESTION: i32 = 2;
/// The time that Go's SDK gives a dial. Until then, retries come at doubling gaps of milliseconds.
const DOUBLING_ENDS_NS: u64 = 250_000_000;
/// One cgroup cannot fill the ring.
const WAKE_GAP_NS: u64 = 500_000;

/// Retries a held SYN after one jiffy instead of one second.
#[sock_ops]
fn retry_soon(ctx: SockOpsContext) -> u32 {
    if ctx.op() == BPF_SOCK_OPS_TIMEOUT_INIT
        && u32::from_be(ctx.remote_port()) == maps::control().port
    {
        // SAFETY: the context is valid for the whole run.
        let last_word = unsafe { core::ptr::read_volatile(&(*ctx.ops).remote_ip6[3]) };
        if ctx.remote_ip4() == LOOPBACK_V4_WORD || last_word == LOOPBACK_V6_WORDS[3] {
            ctx.set_reply(1);
        }
    }
    1
}

/// The verdict on a packet to the loopback address.
#[inline(always)]
pub fn until_listening(ctx: &SkBuffContext, ipv6: bool) -> i32 {
    let Some(call) = redirected_syn(ctx) else {
        return PASS;
    };
    if agent_listens(ctx, ipv6, call.port as u16) {
        return PASS;
    }
    maps::count(counter::HELD);
    // SAFETY: neither helper has preconditions beyond a valid context.
    let (now, cgroup) = unsafe { (bpf_ktime_get_ns(), bpf_skb_cgroup_id(ctx.skb.skb)) };
    wake(
        ctx,
        now,
        Wake {
            cgroup,
            netns: call.netns,
            ipv6: ipv6.into(),
        },
    );
    if now - call.since_ns < DOUBLING_ENDS_NS {
        DROP
    } else {
        DROP_AS_CONGESTION
    }
}

#[inline(always)]
fn redirected_syn(ctx: &SkBuffContext) -> Option<Mark> {
    // SAFETY: each pointer is checked for null before it is used.
    unsafe {
        let socket = (*ctx.skb.skb).__bindgen_anon_2.sk;
        if socket.as_ref()?.state != BPF_TCP_SYN_SENT {
            return None;
        }
        let socket = bpf_sk_fullsock(socket);
        let port = u16::from_be(socket.as_ref()?.dst_port);
        // A socket can be disconnected and dialled again, with its old mark still on it.
        maps::mark_of(socket.cast())
            .filter(|socket| socket.kind == mark::REDIRECTED && socket.port == u32::from(port))
    }
}

#[inline(always)]
fn agent_listens(ctx: &SkBuffContext, ipv6: bool, port: u16) -> bool {
    // SAFETY: the tuple is plain data, and the socket is checked for null and released.
    unsafe {
        // With no source port, only a listener can match.
        let mut tuple: bpf_sock_tuple = core::mem::zeroed();
        let size = if ipv6 {
            tuple.__bindgen_anon_1.ipv6.daddr = LOOPBACK_V6_WORDS;
            tuple.__bindgen_anon_1.ipv6.dport = port.to_be();
            size_of_val(&tuple.__bindgen_anon_1.ipv6)
        } else {
            tuple.__bindgen_anon_1.ipv4.daddr = LOOPBACK_V4_WORD;
            tuple.__bindgen_anon_1.ipv4.dport = port.to_be();
            size_of_val(&tuple.__bindgen_anon_1.ipv4)
        };
        let listener = bpf_sk_lookup_tcp(
            ctx.skb.skb.cast(),
            &raw mut tuple,
            size as u32,
            BPF_F_CURRENT_NETNS as u64,
            0,
        );
        if listener.is_null() {
            return false;
        }
        let ours =
            maps::mark_of(listener.cast()).is_some_and(|socket| socket.kind == mark::LISTENER);
        bpf_sk_release(listener.cast());
        ours
    }
}

#[inline(always)]
fn wake(ctx: &SkBuffContext, now: u64, wake: Wake) {
    // SAFETY: a stale time only allows or delays one wake.
    if unsafe { WOKEN.get(wake.cgroup) }.is_some_and(|&last| now.wrapping_sub(last) < WAKE_GAP_NS) {
        return;
    }
    let _ = WOKEN.insert(wake.cgroup, now, 0);
    if WAKES.output(wake, 0).is_err() {
        maps::count(counter::WAKES_LOST);
        warn!(ctx, target: "interceptor::ebpf", "the wake ring is full: cgroup {} waits for a retry", wake.cgroup);
    }
}
