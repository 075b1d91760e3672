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
    observe, wire,
};

/// Entries are far nearer the root than this, so a deeper cgroup still meets the one that decides.
const LEVELS: i32 = 32;

/// Whose a cgroup is, by the allow-list.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    /// The host, or an agent.
    Node,
    ExemptPod,
    Pod,
    /// It is outside `kubepods`, and not on the list.
    Stranger,
}

impl Owner {
    #[inline(always)]
    fn is_allowed(self) -> bool {
        matches!(self, Self::Node | Self::ExemptPod)
    }
}

/// The verdict on a packet to a metadata address, whatever its protocol or port.
#[inline(always)]
pub fn judge(ctx: &SkBuffContext, ipv6: bool) -> i32 {
    // SAFETY: the context is valid for the whole run.
    let owner = unsafe { owner_of_packet(ctx.skb.skb) };
    if maps::control().mode != mode::ACTIVE || owner.is_allowed() {
        if owner != Owner::Node {
            observe::request(ctx, ipv6);
        }
        return PASS;
    }
    // It goes on to a pod's wire. If it meets none, the routing rules or the uplink's guard stop it.
    if owner == Owner::Stranger && wire::is_nested(ctx) {
        return PASS;
    }
    maps::count(counter::BLOCKED);
    if owner == Owner::Stranger {
        observe::blocked(ctx);
    }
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
    unsafe { owner_of_packet(skb) }.is_allowed()
}

/// # Safety
///
/// As for [`allows_packet`].
#[inline(always)]
unsafe fn owner_of_packet(skb: *mut __sk_buff) -> Owner {
    // SAFETY: the caller's promise.
    unsafe {
        owner(bpf_skb_cgroup_id(skb), |level| {
            bpf_skb_ancestor_cgroup_id(skb, level)
        })
    }
}

/// Whether `cgroup` may reach the real service. `ancestor` gives the ID at each level, then zero.
#[inline(always)]
pub fn allows(cgroup: u64, ancestor: impl Fn(i32) -> u64) -> bool {
    owner(cgroup, ancestor).is_allowed()
}

#[inline(always)]
fn owner(cgroup: u64, ancestor: impl Fn(i32) -> u64) -> Owner {
    let mut owner = Owner::Stranger;
    for level in 0..LEVELS {
        let id = ancestor(level);
        if id == 0 {
            break;
        }
        // SAFETY: the value is one word, copied at once.
        match unsafe { CGROUPS.get(id) }.copied() {
            Some(access::HOST_TREE) => owner = Owner::Node,
            Some(access::EXEMPT_POD) => owner = Owner::ExemptPod,
            Some(access::HOST | access::AGENT) if id == cgroup => owner = Owner::Node,
            Some(access::HOST | access::AGENT) => owner = Owner::Stranger,
            Some(_) => owner = Owner::Pod,
            None => {}
        }
    }
    owner
}
