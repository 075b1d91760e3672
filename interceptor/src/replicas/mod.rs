//! Reaches the server's replicas: an agent for its sessions, and a new replica for what they serve.
//!
//! May use: cluster, settings.

mod client;
mod connections;
mod verifier;

pub use self::{
    client::{KnownReplicas, ServerClient},
    connections::{Connections, Trust},
};
