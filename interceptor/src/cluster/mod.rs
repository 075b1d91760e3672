//! What the API server says about pods, namespaces and the node, and what we tell it.

mod api;
mod events;
pub mod node;
mod objects;
mod watch;

pub use self::{
    api::{Api, Resource, describe},
    events::Events,
    objects::{Bypass, Everything, Interest, Keep, MIRROR, Namespace, Object, Pod, ServiceAccount, Texts},
    watch::{Change, Watch, WatchHealth},
};
