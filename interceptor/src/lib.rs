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

mod admin;
mod agent;
mod background;
mod backoff;
mod caller;
pub mod cli;
mod clock;
mod cluster;
mod credentials;
mod dialect;
mod fair_share;
#[doc(hidden)]
pub mod fuzz;
mod http;
mod imds;
mod kernel;
mod listeners;
mod policy;
mod readiness;
mod report;
mod roster;
mod secret;
mod server;
mod settings;
mod telemetry;
