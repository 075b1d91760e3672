//! Finds a caller's session.

pub mod audit;
mod cache;
mod entry;
pub mod limits;
mod resolver;
mod roster;
#[cfg(test)]
mod simulation;
mod static_pods;
#[cfg(test)]
pub mod tests;

pub use self::{
    cache::{Cache, Lease},
    entry::{Assignment, Entry},
    limits::{Call, CallHistory, Visitor},
    resolver::{PodResolver, Search},
    roster::{Fetch, Roster},
    static_pods::StaticPods,
};
