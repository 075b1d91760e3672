//! Keeps everything but the host and exempt pods from the real metadata service.

use aya_ebpf::{
    bindings::__sk_buff,
    helpers::generated::{bpf_skb_ancestor_cgroup_id, bpf_skb_cgroup_id},
    programs::SkBuffContext,
};
use interceptor_ebpf::{access, counter, mode};

use crate::{
    DROP, PASS,
    maps::{self, CGROUPS},
};

/// Entries are far nearer the root than this, so a deeper cgroup still meets the one that decides.
const LEVELS: i32 = 32;

/// The verdict on a packet to a metadata address, whatever its protocol or port.
#[inline(always)]
pub fn judge(ctx: &SkBuffContext) -> i32 {
    // SAFETY: the context is valid for the whole run.
    if maps::control().mode != mode::ACTIVE || unsafe { allows_packet(ctx.skb.skb) } {
        return PASS;
    }
    maps::count(counter::BLOCKED);
    DROP
}

/// Whether the cgroup of a packet's socket may reach the real service.
///
/// # Safety
///
/// `skb` must be the running program's context.
#[inline(always)]
pub unsafe fn allows_packet(skb: *mut __sk_buff) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        allows(bpf_skb_cgroup_id(skb), |level| {
            bpf_skb_ancestor_cgroup_id(skb, level)
        })
    }
}

/// Whether `cgroup` may reach the real service. `ancestor` gives the ID at each level, then zero.
#[inline(always)]
pub fn allows(cgroup: u64, ancestor: impl Fn(i32) -> u64) -> bool {
    let mut allowed = false;
    for level in 0..LEVELS {
        let id = ancestor(level);
        if id == 0 {
            break;
        }
        // SAFETY: the value is one word, copied at once.
        match unsafe { CGROUPS.get(id) }.copied() {
            Some(access::HOST_TREE | access::EXEMPT_POD) => allowed = true,
            Some(access::HOST | access::AGENT) => allowed = id == cgroup,
            Some(_) => allowed = false,
            None => {}
        }
    }
    allowed
}
