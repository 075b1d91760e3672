//! What the eBPF programs and the agent share.
//!
//! The maps that hold these types are pinned, and programs of two releases use them at once during
//! an upgrade. They are a stored format: add constants and counters, but change no layout or value
//! without raising [`PIN_VERSION`] and writing the migration.
#![no_std]

use core::net::{Ipv4Addr, Ipv6Addr};

/// The number in the name of the pins' folder.
pub const PIN_VERSION: u32 = 1;

/// EC2's metadata service, by IPv4.
pub const METADATA_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
/// The same by IPv6.
pub const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
/// Only calls to this port are redirected. Others are dropped.
pub const METADATA_PORT: u16 = 80;

/// The one entry of the `CONTROL` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Control {
    /// One of [`mode`].
    pub mode: u32,
    /// The loopback port that calls are redirected to.
    pub port: u32,
}

pub mod mode {
    /// Nothing is redirected or blocked, except the agent's own probe.
    pub const STANDBY: u32 = 0;
    /// New calls are redirected, while connections to a previous agent finish.
    pub const DRAINING: u32 = 1;
    /// Calls are redirected, and every other packet to a metadata address is dropped.
    pub const ACTIVE: u32 = 2;
}

/// A value of the `SOCKETS` map. It lives and dies with its socket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// One of [`mark`].
    pub kind: u32,
    /// For a redirected socket: the port it was sent to, its network namespace, and when.
    pub port: u32,
    pub netns: u64,
    pub since_ns: u64,
}

pub mod mark {
    /// A client that dialled a metadata address.
    pub const REDIRECTED: u32 = 1;
    /// One of the agent's listeners. No other socket on the port receives a redirected call.
    pub const LISTENER: u32 = 2;
    /// The agent's self-check, which is redirected in every mode: to its mark's port, unless that is zero.
    pub const PROBE: u32 = 3;
    /// A client that no connect hook saw, and that is not on the host's network.
    pub const NESTED: u32 = 4;
}

/// What the wire's programs rely on, so that they need no map.
pub mod wire {
    /// The index of the pod's end is that of the pod's interface, plus this.
    pub const INDEX_OFFSET: u32 = 1 << 30;
    /// In the wire, a frame's source address ends in the index of the interface by which the packet
    /// came into the pod, or in zero if it began there. This is where that number is in the frame.
    pub const CAME_BY_AT: usize = 8;
    /// What a pod's interface has under netkit. No veth may have it.
    pub const NO_MAC: [u8; 6] = [0; 6];
    /// What stands for that in the wire.
    pub const STAND_IN_MAC: [u8; 6] = [0x02, 0, 0xa9, 0xfe, 0xa9, 0xfe];

    /// The MAC address of the far end. It is the pod's own if it can be, so that replies are for the pod.
    #[inline(always)]
    pub fn far_end_mac(of_pod: [u8; 6]) -> [u8; 6] {
        if matches!(of_pod, NO_MAC) {
            STAND_IN_MAC
        } else {
            of_pod
        }
    }
}

/// Values of the `CGROUPS` map, keyed by cgroup ID: who may reach the real metadata service.
/// The innermost entry above a socket decides, and a socket with none is blocked.
pub mod access {
    /// Host processes in this very cgroup.
    pub const HOST: u32 = 1;
    /// Host processes in this cgroup and below.
    pub const HOST_TREE: u32 = 2;
    /// An exempt hostNetwork pod, with its containers.
    pub const EXEMPT_POD: u32 = 3;
    /// An agent's own cgroup.
    pub const AGENT: u32 = 4;
    /// `kubepods`: blocked, whatever stands above it.
    pub const PODS: u32 = 5;
}

/// A record of the `WAKES` ring: a call is waiting for a listener.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Wake {
    pub cgroup: u64,
    pub netns: u64,
    /// 1 for the IPv6 endpoint, else 0.
    pub ipv6: u64,
}

/// A record of the `SIGHTINGS` ring: the start of a request that went past us to the metadata
/// address. That ring is not pinned, so this is no stored format.
#[repr(C)]
pub struct Sighting {
    pub cgroup: u64,
    /// How much of `start` is filled. Zero stands for a packet that the guard dropped.
    pub length: u64,
    /// Room for the longest headers that an SDK sends.
    pub start: [u8; 1024],
}

/// Indices of the `COUNTERS` map.
pub mod counter {
    /// Connections that were sent to a listener's port.
    pub const REDIRECTED: u32 = 0;
    /// SYNs that were dropped for want of a listener.
    pub const HELD: u32 = 1;
    /// Packets that a guard dropped.
    pub const BLOCKED: u32 = 2;
    /// Wakes that found the ring full.
    pub const WAKES_LOST: u32 = 3;
    /// Requests that passed unseen, since their cgroup sent too many or the ring was full.
    pub const UNSEEN: u32 = 4;
    /// The map's size, with room for later releases.
    pub const SLOTS: usize = 16;
}

#[cfg(feature = "user")]
#[expect(unsafe_code, reason = "aya's marker for plain data")]
mod plain_data {
    // SAFETY: integers only, with no padding.
    unsafe impl aya::Pod for super::Control {}
    // SAFETY: integers only, with no padding.
    unsafe impl aya::Pod for super::Mark {}
}
