//! Reports on the agent.

pub mod commands;
mod explain;
pub mod status;
