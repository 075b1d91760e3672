//! Per-pod AWS credentials for Kubernetes at the EC2 metadata address.
//!
//! One call passes through these modules, and `docs/architecture.md` defines their words:
//!
//! 1. `kernel` redirects the pod's `connect` and holds its SYN.
//! 2. `listeners` opens a listener in the pod's network namespace, and accepts the call.
//! 3. `caller` turns the calling socket's cgroup ID into a pod UID.
//! 4. `imds` reads the request, and asks the `roster` about that pod.
//! 5. The `roster` holds what `policy` decided from the objects that `cluster` watches.
//! 6. `credentials` has the session ready, from STS or from the `server`.
//!
//! `agent` and `server` assemble them into the two daemons, from `settings`.
//!
//! The library exists for the binary and the fuzz targets. It is not a stable interface.

mod agent;
mod aws;
mod broker;
pub mod cli;
mod cluster;
mod compat;
mod formats;
#[doc(hidden)]
pub mod fuzz;
mod identity;
mod imds;
mod ingress;
mod kernel;
mod model;
mod policy;
mod server;
mod settings;
mod support;
