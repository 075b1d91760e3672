//! The ways in. Each yields a stream and its caller to a [`Responder`].
//!
//! Most calls are redirected by a connect hook, to a [`Listeners`] socket. Those of a sandbox or a
//! nested container meet no hook, and come by the pod's own one of the [`Wires`].
//!
//! May use: identity, kernel.

mod accepting;
pub mod cgroup_watcher;
mod connection;
mod socket;
mod wire;

use std::sync::Arc;

pub use self::{
    connection::Connection,
    socket::Listeners,
    wire::{AtClose, WireNeed, Wires},
};
use crate::identity::{Caller, PodCgroup};

/// Whoever answers the calls that come in.
pub trait Responder: Send + Sync + 'static {
    /// Takes over one connection. It must not wait.
    fn answer(self: Arc<Self>, stream: Connection, caller: Arc<Caller>);
    /// Whether a pod is likely to call, and so is worth a listener ahead of time.
    fn expects(&self, pod: &PodCgroup) -> bool;
    /// Whether a pod is to have a wire.
    fn wire_need(&self, pod: &PodCgroup) -> WireNeed;
    /// A pod's calls are being held, and no listener can be opened for them.
    fn cannot_listen(&self, pod: &PodCgroup, why: String);
    /// A pod needs a wire, and none can be laid.
    fn cannot_wire(&self, pod: &PodCgroup, why: &str);
}
