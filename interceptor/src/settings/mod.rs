//! The flags, and the one set of settings that they make. A profile or a settings file is only
//! another way to write flags.

mod agent;
pub mod arguments;
#[cfg(test)]
mod reference;
mod server;
mod shared;
#[cfg(test)]
pub mod tests;

pub use self::{
    agent::{AgentFlags, NodeFlags},
    server::{SERVER_NAME, ServerFlags},
    shared::{ApiFlags, CommonFlags, PolicyFlags},
};
