//! The ways in. Each yields a stream and its caller to a [`Responder`].
//!
//! May use: identity, kernel.

mod socket;

use std::sync::Arc;

pub use self::socket::{Connection, Listeners};
use crate::identity::{Caller, PodCgroup};

/// Whoever answers the calls that come in.
pub trait Responder: Send + Sync + 'static {
    /// Takes over one connection. It must not wait.
    fn answer(self: Arc<Self>, stream: Connection, caller: Arc<Caller>);
    /// Whether a pod is likely to call, and so is worth a listener ahead of time.
    fn expects(&self, pod: &PodCgroup) -> bool;
    /// A pod's calls are being held, and no listener can be opened for them.
    fn cannot_listen(&self, pod: &PodCgroup, why: String);
}
