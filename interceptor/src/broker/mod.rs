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
    entry::{Entry, Seat},
    limits::{Call, History, Visitor},
    resolver::{Finder, Search},
    roster::{Fetch, Roster},
    static_pods::StaticPods,
};
