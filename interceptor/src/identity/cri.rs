//! The messages of the Container Runtime Interface's `runtime.v1`, with just the fields that are used.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub struct List {
    #[prost(message, tag = 1)]
    pub filter: Option<Filter>,
}

#[derive(Message)]
pub struct Filter {
    #[prost(btree_map = "string, string", tag = 3)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Listed {
    #[prost(message, repeated, tag = 1)]
    pub sandboxes: Vec<ListedSandbox>,
}

#[derive(Message)]
pub struct ListedSandbox {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(int64, tag = 4)]
    pub created_at: i64,
}

#[derive(Message)]
pub struct Describe {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(bool, tag = 2)]
    pub verbose: bool,
}

#[derive(Message)]
pub struct Described {
    #[prost(message, tag = 1)]
    pub status: Option<Status>,
    #[prost(btree_map = "string, string", tag = 2)]
    pub info: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Status {
    #[prost(message, tag = 2)]
    pub names: Option<Names>,
    /// `SANDBOX_NOTREADY`. The interface's only other state is `SANDBOX_READY`, which is zero.
    #[prost(bool, tag = 3)]
    pub is_not_ready: bool,
    #[prost(message, tag = 6)]
    pub linux: Option<Linux>,
    #[prost(btree_map = "string, string", tag = 7)]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 8)]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Names {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub uid: String,
    #[prost(string, tag = 3)]
    pub namespace: String,
}

#[derive(Message)]
pub struct Linux {
    #[prost(message, tag = 1)]
    pub namespaces: Option<Namespaces>,
}

#[derive(Message)]
pub struct Namespaces {
    #[prost(message, tag = 2)]
    pub options: Option<NamespaceOptions>,
}

#[derive(Message)]
pub struct NamespaceOptions {
    #[prost(int32, tag = 1)]
    pub network: i32,
}

#[derive(Message)]
pub struct ListContainers {
    #[prost(message, tag = 1)]
    pub filter: Option<ContainerFilter>,
}

#[derive(Message)]
pub struct ContainerFilter {
    #[prost(string, tag = 1)]
    pub id: String,
}

#[derive(Message)]
pub struct Containers {
    #[prost(message, repeated, tag = 1)]
    pub containers: Vec<Container>,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(message, tag = 3)]
    pub names: Option<ContainerNames>,
    #[prost(btree_map = "string, string", tag = 8)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct ContainerNames {
    #[prost(string, tag = 1)]
    pub name: String,
}
