//! What the API server says about pods, namespaces and the node, and what we tell it.
//!
//! May use: nothing.

mod api;
pub mod config_map;
mod directory;
mod events;
#[cfg(test)]
mod fleet_tests;
pub mod kubeconfig;
mod list;
pub mod node;
mod objects;
mod watch;

pub use self::{
    api::{Api, Resource, describe},
    directory::Directory,
    events::{BEFORE_FIX, EVENT_SOURCE, EVENTS_OF_NAMESPACE, Events},
    objects::{Everything, Interest, Object, SharedInterest},
    watch::{Change, Watch},
};
