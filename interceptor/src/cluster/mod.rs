//! What the API server says about pods, namespaces and the node, and what we tell it.

mod api;
mod events;
pub mod node;
mod objects;
mod static_pods;
mod watch;

pub use self::{
    api::{Api, Resource, describe},
    events::Events,
    objects::{Bypass, Keep, Namespace, Object, Pod, ServiceAccount},
    static_pods::StaticPods,
    watch::{Change, Watch, WatchHealth},
};
