//! Everything that speaks to the kernel: eBPF, cgroups, network namespaces and netlink.

mod cgroups;
mod diag;
pub mod features;
mod hooks;
mod maps;
pub mod namespaces;
mod netlink;
mod pins;
pub mod rules;
#[expect(unsafe_code, reason = "system calls that no dependency wraps")]
mod sys;
pub mod uplinks;

pub use self::{
    cgroups::{CgroupId, Cgroups},
    diag::Diag,
    hooks::Hooks,
    maps::{Counters, Maps, Mode, Wakes},
    pins::Pins,
    sys::{Readable, release_free_memory},
};
