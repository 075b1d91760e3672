//! Shows the agent the calls that it does not answer. It only watches: no verdict rests on it.

use aya_ebpf::{
    helpers::generated::{bpf_ktime_get_ns, bpf_skb_cgroup_id, bpf_skb_load_bytes},
    programs::SkBuffContext,
};
use interceptor_ebpf::{METADATA_PORT, counter};

use crate::maps::{self, SIGHTED, SIGHTINGS};

const TCP: u8 = 6;
/// Half of the ring, and more than any add-on asks for as it starts.
const PER_SECOND: u32 = 128;
/// Nanoseconds, shifted by this, are nearly seconds.
const TO_SECONDS: u32 = 30;

/// Reports a packet that passes, if it carries data for the metadata service.
#[inline(always)]
pub fn request(ctx: &SkBuffContext, ipv6: bool) {
    if let Some(data) = data_offset(ctx, ipv6).filter(|&data| data < ctx.len())
        && report(ctx, data).is_none()
    {
        maps::count(counter::UNSEEN);
    }
}

/// Reports that the guard has dropped a packet from outside any pod.
#[inline(always)]
pub fn blocked(ctx: &SkBuffContext) {
    report(ctx, ctx.len());
}

#[inline(always)]
fn data_offset(ctx: &SkBuffContext, ipv6: bool) -> Option<u32> {
    let (protocol_at, tcp) = if ipv6 {
        (6, 40)
    } else {
        (9, usize::from(ctx.load::<u8>(0).ok()? & 0x0f) * 4)
    };
    let is_call = ctx.load::<u8>(protocol_at).ok()? == TCP
        && ctx.load::<u16>(tcp + 2).ok()? == METADATA_PORT.to_be();
    let header = usize::from(ctx.load::<u8>(tcp + 12).ok()? >> 4) * 4;
    is_call.then_some((tcp + header) as u32)
}

/// Passes on the packet's bytes from `offset`, as far as they fit.
#[inline(always)]
fn report(ctx: &SkBuffContext, offset: u32) -> Option<()> {
    // SAFETY: the context is valid for the whole run.
    let cgroup = unsafe { bpf_skb_cgroup_id(ctx.skb.skb) };
    take_turn(cgroup)?;
    let mut entry = SIGHTINGS.reserve(0)?;
    let sighting = entry.as_mut_ptr();
    // SAFETY: the record is reserved, and no more is copied than it holds.
    unsafe {
        let room = size_of_val(&(*sighting).start) as u64;
        // The verifier must see both bounds on the very value that the helper gets. Before Linux 6.8
        // it learns nothing from a test for zero, so the lower bound comes from adding one.
        let last = core::hint::black_box(u64::from(ctx.len() - offset).wrapping_sub(1));
        let length = last.min(room - 1) + 1;
        let start = (&raw mut (*sighting).start).cast();
        let is_copied = offset < ctx.len()
            && bpf_skb_load_bytes(ctx.skb.skb.cast(), offset, start, length as u32) == 0;
        (*sighting).cgroup = cgroup;
        (*sighting).length = if is_copied { length } else { 0 };
    }
    entry.submit(0);
    Some(())
}

/// `None` once the cgroup has had its share of this second.
#[inline(always)]
fn take_turn(cgroup: u64) -> Option<()> {
    // SAFETY: the helper has no preconditions, and a stale count only allows one more.
    let (now, last) = unsafe {
        (
            (bpf_ktime_get_ns() >> TO_SECONDS) as u32,
            SIGHTED.get(cgroup).copied(),
        )
    };
    let used = last.map_or(0, |[second, used]| if second == now { used } else { 0 });
    if used >= PER_SECOND {
        return None;
    }
    SIGHTED.insert(cgroup, [now, used + 1], 0).ok()
}
