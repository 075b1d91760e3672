//! eBPF, cgroups, namespaces and netlink. The programs themselves are in `interceptor-ebpf`, and
//! this folder has the only other `unsafe`.
//!
//! May use: settings.

pub mod boot_block;
mod cgroups;
mod diag;
pub mod features;
pub mod forward_hook;
mod hooks;
mod interfaces;
mod maps;
pub mod mounts;
pub mod namespaces;
mod netlink;
mod pins;
pub mod rules;
mod sightings;
#[expect(unsafe_code, reason = "system calls that no dependency wraps")]
mod sys;
mod tc;
pub mod uplinks;
pub mod wire;

pub use self::{
    cgroups::{CgroupId, Cgroups},
    diag::Diag,
    hooks::Hooks,
    maps::{Maps, Wakes},
    pins::Pins,
    sightings::{Sighting, Sightings, TokenUse},
    sys::{Readable, limit_free_memory, netns_cookie, release_free_memory, set_tcp_repair},
};
