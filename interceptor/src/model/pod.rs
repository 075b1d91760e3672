//! The few fields of Kubernetes objects that matter here. Whole objects would take ten times the memory.

use std::collections::{BTreeMap, BTreeSet};

use litemap::LiteMap;

/// Labels or annotations.
pub type Texts = BTreeMap<String, String>;

/// A pod's map of one or two entries, for which a `BTreeMap` would take half a kilobyte.
/// Fill it from sorted entries, since any others take quadratic time.
pub type Few<V> = LiteMap<String, V>;

/// The annotation by which a pod claims to stand for a static pod.
pub const MIRROR: &str = "kubernetes.io/config.mirror";

/// A pod, with only the labels and annotations that a decision reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub node: String,
    pub service_account: String,
    pub labels: Few<String>,
    pub annotations: Few<String>,
    pub host_network: bool,
    /// It has succeeded or failed. A terminating pod has not.
    pub finished: bool,
    /// Each container's name and, once the kubelet has reported it, its runtime's ID.
    pub containers: Few<Option<String>>,
    /// The UID of the static pod that this object claims to mirror. In the roster, the node has proven it.
    pub mirror_of: Option<String>,
    pub bypasses: BTreeSet<Bypass>,
    pub has_runtime_class: bool,
    /// One of its containers is privileged.
    pub privileged: bool,
    /// What makes pods like it, as `Kind/name`. It grants nothing, since a tenant can claim any.
    pub controller: Option<String>,
    /// Under the account `default`: the label that names its application.
    pub app_label: Option<(String, String)>,
}

impl Pod {
    /// The UID in the name of its cgroup.
    pub fn cgroup_uid(&self) -> &str {
        self.mirror_of.as_ref().unwrap_or(&self.uid)
    }

    /// Whether it may hold a sandbox or nested containers, whose calls meet no connect hook.
    pub fn needs_wire(&self) -> bool {
        (self.has_runtime_class || self.privileged) && !self.host_network && !self.finished
    }

    /// Fails, and names those that it has, unless it has this container.
    pub fn check_container(&self, name: &str) -> anyhow::Result<()> {
        let names = Vec::from_iter(self.containers.keys().map(String::as_str));
        anyhow::ensure!(
            names.contains(&name),
            "{} has no container {name}, only {}",
            self.title(),
            names.join(", ")
        );
        Ok(())
    }

    /// Whether its environment gives an SDK credentials, which it then prefers to ours.
    pub fn brings_credentials(&self) -> bool {
        use Bypass::{ContainerCredentials, StaticKeys, WebIdentity};
        [StaticKeys, WebIdentity, ContainerCredentials]
            .iter()
            .any(|source| self.bypasses.contains(source))
    }

    /// Its runtime class, if that is known to have a network stack of its own.
    pub fn sandbox(&self) -> Option<&str> {
        self.bypasses.iter().find_map(|bypass| match bypass {
            Bypass::Sandbox(class) => Some(class.as_str()),
            _ => None,
        })
    }

    /// Its controller, or itself. A static pod's name ends in its node's, which is left out.
    pub fn workload(&self) -> String {
        let on_any_node = self
            .name
            .strip_suffix(&format!("-{}", self.node))
            .filter(|_| self.mirror_of.is_some());
        self.controller
            .clone()
            .unwrap_or_else(|| format!("Pod/{}", on_any_node.unwrap_or(&self.name)))
    }

    /// `namespace/name`
    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// Something in a pod's spec that may keep its SDK from calling us.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bypass {
    StaticKeys,
    WebIdentity,
    ContainerCredentials,
    MetadataDisabled,
    HttpProxy,
    /// With the name of its runtime class. Only the wire can serve it.
    Sandbox(String),
}

/// A namespace, whose annotations say which roles its pods may have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    pub name: String,
    pub annotations: Texts,
    pub labels: Texts,
}

/// A service account, whose annotations may name a role for web identity.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceAccount {
    pub namespace: String,
    pub name: String,
    pub annotations: Texts,
}
