//! The maps. The names, types and sizes of all but the last two are part of the pinned format.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::BPF_SK_STORAGE_GET_F_CREATE,
    btf_maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf, SkStorage},
    helpers::generated::bpf_sk_storage_get,
    macros::btf_map,
};
use interceptor_ebpf::{Control, Mark, Sighting, Wake, counter, mode};

#[btf_map]
static CONTROL: Array<Control, 1> = Array::new();

/// What the agent and the connect hooks have noted on a socket.
#[btf_map]
pub static SOCKETS: SkStorage<Mark> = SkStorage::new();

/// Who may reach the real service. The size is for host cgroups and exempt pods, not for all pods.
#[btf_map]
pub static CGROUPS: HashMap<u64, u32, 4096> = HashMap::new();

/// Tells the agent where a call waits. It has room for about 4,000.
#[btf_map]
pub static WAKES: RingBuf<Wake, { 128 * 1024 }> = RingBuf::new();

/// When each cgroup last woke the agent.
#[btf_map]
pub static WOKEN: LruHashMap<u64, u64, 4096> = LruHashMap::new();

#[btf_map]
static COUNTERS: PerCpuArray<u64, { counter::SLOTS }> = PerCpuArray::new();

/// Shows the agent what goes past it. It has room for about 250.
#[btf_map]
pub static SIGHTINGS: RingBuf<Sighting, { 256 * 1024 }> = RingBuf::new();

/// For each cgroup: a second of the clock, and its sightings in that second.
#[btf_map]
pub static SIGHTED: LruHashMap<u64, [u32; 2], 1024> = LruHashMap::new();

/// The node's mode and port.
#[inline(always)]
pub fn control() -> Control {
    CONTROL.get(0).copied().unwrap_or(Control {
        mode: mode::STANDBY,
        port: 0,
    })
}

/// Adds one to a [`counter`].
#[inline(always)]
pub fn count(counter: u32) {
    if let Some(value) = COUNTERS.get_ptr_mut(counter) {
        // SAFETY: the slot belongs to this CPU.
        unsafe { *value += 1 };
    }
}

/// A socket's mark. aya's own accessor takes only the context of a connect hook.
///
/// # Safety
///
/// `socket` must be a full socket.
#[inline(always)]
pub unsafe fn mark_of(socket: *mut c_void) -> Option<Mark> {
    let map = ptr::from_ref(&SOCKETS).cast_mut().cast();
    // SAFETY: the helper returns null or a value of this map.
    unsafe {
        bpf_sk_storage_get(map, socket, ptr::null_mut(), 0)
            .cast::<Mark>()
            .as_ref()
            .copied()
    }
}

/// Gives a socket a mark of this kind, unless it has one.
///
/// # Safety
///
/// As for [`mark_of`].
#[inline(always)]
pub unsafe fn set_mark(socket: *mut c_void, kind: u32) {
    let map = ptr::from_ref(&SOCKETS).cast_mut().cast();
    let mut mark = Mark {
        kind,
        ..Mark::default()
    };
    // SAFETY: the value is of this map's type, and is copied.
    unsafe {
        bpf_sk_storage_get(
            map,
            socket,
            (&raw mut mark).cast(),
            BPF_SK_STORAGE_GET_F_CREATE.into(),
        )
    };
}
