//! The flags, as plain values. A profile or a settings file is only another way to write flags.
//! Nothing here reads a file or the network.
//!
//! May use: compat, policy.

mod accepted_loss;
mod agent;
pub mod arguments;
#[cfg(test)]
mod reference;
mod server;
mod shared;
#[cfg(test)]
pub mod tests;

pub use self::{
    accepted_loss::AcceptedLoss,
    agent::{AgentFlags, Attachment, ImdsFlags, NodeFlags, RoleListing, on_node},
    server::{Namespaced, ServerFlags},
    shared::{ApiFlags, AwsFlags, CommonFlags, PolicyFlags},
};
