//! Per-pod AWS credentials for Kubernetes at the EC2 metadata address.
//!
//! One call passes through these folders, and `docs/architecture.md` defines their words:
//!
//! 1. The programs of `interceptor-ebpf`, which `kernel` attaches, redirect the pod's `connect`. They
//!    *hold* the call, by dropping its SYN, until the agent listens.
//! 2. `ingress` accepts the call inside the pod's network namespace.
//! 3. `identity` turns the calling socket's cgroup ID into a pod UID.
//! 4. `imds` reads the request, and asks the broker.
//! 5. `broker` has the decision ready, which `policy` made from the objects that `cluster` watches.
//! 6. It has the session ready too, from `aws` or from the `server`.
//!
//! `agent` and `server` join them into the two daemons, from `settings`. A change to either must pass the `gate`.
//!
//! Each folder's `mod.rs` opens with its job and the folders that it may use, and a test holds it to
//! that. All may use `model`, `formats` and `support`.
//!
//! The library exists for the binary, the fuzz targets and a benchmark. It is not a stable interface.
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "the daemons are left out")
)]

pub mod cli;
mod cluster;
mod compat;
#[doc(hidden)]
pub mod fleet;
mod formats;
#[cfg(test)]
mod layering;
mod model;
mod policy;
mod settings;
mod support;

#[cfg(target_os = "linux")]
mod agent;
#[cfg(target_os = "linux")]
mod aws;
#[cfg(target_os = "linux")]
mod broker;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod fuzz;
#[cfg(target_os = "linux")]
mod gate;
#[cfg(target_os = "linux")]
mod identity;
#[cfg(target_os = "linux")]
mod imds;
#[cfg(target_os = "linux")]
mod ingress;
#[cfg(target_os = "linux")]
mod kernel;
#[cfg(target_os = "linux")]
mod replicas;
#[cfg(target_os = "linux")]
mod server;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod simulation;
#[cfg(target_os = "linux")]
mod startup;
