//! Reads the API server's objects into the slim ones of `model`.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};

use crate::model::{
    Bypass, Few, MIRROR, Namespace, Pod, ServiceAccount, Texts, Versioned, is_object_name,
};

/// Chooses what is kept of an object, whose size is its owner's choice.
pub trait Interest: Send + Sync {
    /// Those of `all` that are worth keeping.
    fn annotations(&self, all: Few<String>) -> Texts;
    /// Those of `all` that are worth keeping.
    fn pod_labels(&self, all: Texts) -> Texts;
    /// Those of `all` that are worth keeping.
    fn namespace_labels(&self, all: Texts) -> Texts;
}

/// An [`Interest`] that watches share.
pub type SharedInterest = Arc<dyn Interest>;

/// Keeps every label and annotation.
pub struct Everything;

impl Interest for Everything {
    fn annotations(&self, all: Few<String>) -> Texts {
        all.into_iter().collect()
    }

    fn pod_labels(&self, all: Texts) -> Texts {
        all
    }

    fn namespace_labels(&self, all: Texts) -> Texts {
        all
    }
}

/// A kind that can be watched, and how it is made from the API server's JSON.
pub trait Object: Send + 'static {
    const PLURAL: &'static str;
    /// Whether the API server can leave out all but `metadata`.
    const METADATA_ONLY: bool = true;
    /// Whether a list takes much of the API server's room, whatever its selector.
    const IS_COSTLY_TO_LIST: bool = false;
    type Raw: AsRef<Metadata> + Clone + DeserializeOwned + Send;
    fn from_raw(raw: Self::Raw, interest: &SharedInterest) -> Self;
}

impl<T: Object> Object for Versioned<T> {
    const PLURAL: &'static str = T::PLURAL;
    const METADATA_ONLY: bool = T::METADATA_ONLY;
    const IS_COSTLY_TO_LIST: bool = T::IS_COSTLY_TO_LIST;
    type Raw = T::Raw;

    fn from_raw(raw: T::Raw, interest: &SharedInterest) -> Self {
        Self {
            version: raw.as_ref().resource_version.parse().unwrap_or_default(),
            object: T::from_raw(raw, interest),
        }
    }
}

/// The part of `metadata` that is read.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    namespace: String,
    uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<Timestamp>,
    pub labels: Option<Texts>,
    /// The API server sorts them, so thousands are read with no search.
    annotations: Option<Few<String>>,
    owner_references: Vec<Owner>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    name: String,
    controller: bool,
}

/// In order of how well they name an application.
const APP_LABELS: [&str; 4] = ["app.kubernetes.io/name", "k8s-app", "app", "name"];
/// A CronJob ends its Jobs' names in the minutes since 1970.
const SCHEDULE_DIGITS: usize = 8;
/// Kubernetes' limit on a name.
const LONGEST_NAME: usize = 253;

impl Metadata {
    /// A Deployment and a CronJob are known by how they name what they own.
    fn controller(&self) -> Option<String> {
        let Owner { kind, name, .. } = self
            .owner_references
            .iter()
            .find(|owner| owner.controller && owner.kind != "Node")?;
        let is_sound = kind.len() + name.len() <= LONGEST_NAME
            && is_object_name(name)
            && kind.chars().all(char::is_alphanumeric);
        let hash = self
            .labels
            .as_ref()
            .and_then(|labels| labels.get("pod-template-hash"));
        let is_schedule = |suffix: &str| {
            suffix.len() == SCHEDULE_DIGITS && suffix.bytes().all(|byte| byte.is_ascii_digit())
        };
        is_sound.then(|| match (kind.as_str(), name.rsplit_once('-')) {
            ("ReplicaSet", Some((name, suffix))) if hash.is_some_and(|hash| hash == suffix) => {
                format!("Deployment/{name}")
            }
            ("Job", Some((name, suffix))) if is_schedule(suffix) => format!("CronJob/{name}"),
            _ => format!("{kind}/{name}"),
        })
    }

    fn app_label(&self) -> Option<(String, String)> {
        let labels = self.labels.as_ref()?;
        APP_LABELS
            .iter()
            .find_map(|&key| Some((key.into(), labels.get(key)?.clone())))
    }

    pub(super) fn kept(&mut self, interest: &SharedInterest) -> Texts {
        interest.annotations(self.annotations.take().unwrap_or_default())
    }
}

/// An object as it arrives. What is not named here is skipped while it is parsed.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Raw<Spec = serde::de::IgnoredAny, Status = serde::de::IgnoredAny> {
    pub metadata: Metadata,
    pub spec: Spec,
    status: Status,
}

impl<Spec, Status> AsRef<Metadata> for Raw<Spec, Status> {
    fn as_ref(&self) -> &Metadata {
        &self.metadata
    }
}

/// The part of a pod's `spec` that is read.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: String,
    service_account_name: Option<String>,
    /// The older name of that field, which the API server still honours in a manifest.
    service_account: Option<String>,
    host_network: bool,
    runtime_class_name: Option<String>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    env: Vec<Variable>,
    security_context: Option<SecurityContext>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct SecurityContext {
    privileged: Option<bool>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Variable {
    name: String,
    value: Option<String>,
}

/// The part of a pod's `status` that is read.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    phase: String,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    id: Option<String>,
}

impl Object for Pod {
    const PLURAL: &'static str = "pods";
    const METADATA_ONLY: bool = false;
    const IS_COSTLY_TO_LIST: bool = true;
    type Raw = Raw<PodSpec, PodStatus>;

    fn from_raw(
        Raw {
            mut metadata,
            spec,
            status,
        }: Self::Raw,
        interest: &SharedInterest,
    ) -> Self {
        let specs = || {
            spec.init_containers
                .iter()
                .chain(&spec.containers)
                .chain(&spec.ephemeral_containers)
        };
        let mut containers: BTreeMap<_, _> = specs()
            .map(|container| (container.name.clone(), None))
            .collect();
        let statuses = [
            status.init_container_statuses,
            status.container_statuses,
            status.ephemeral_container_statuses,
        ];
        for ContainerStatus { name, id } in statuses.into_iter().flatten() {
            containers.insert(
                name,
                id.and_then(|id| Some(id.split_once("://")?.1.to_owned())),
            );
        }
        let sandbox = spec
            .runtime_class_name
            .clone()
            .filter(|class| is_sandbox(class))
            .map(Bypass::Sandbox);
        let service_account = [&spec.service_account_name, &spec.service_account]
            .into_iter()
            .flatten()
            .find(|name| !name.is_empty())
            .map_or("default", String::as_str)
            .to_owned();
        let has_own_account = service_account != "default";
        Self {
            controller: metadata.controller(),
            app_label: metadata.app_label().filter(|_| !has_own_account),
            bypasses: specs()
                .flat_map(Container::bypasses)
                .chain(sandbox)
                .collect(),
            has_runtime_class: spec
                .runtime_class_name
                .as_ref()
                .is_some_and(|class| !class.is_empty()),
            privileged: specs().any(Container::is_privileged),
            mirror_of: metadata
                .annotations
                .as_mut()
                .and_then(|all| all.remove(MIRROR)),
            annotations: Few::from_iter(metadata.kept(interest)),
            labels: Few::from_iter(interest.pod_labels(metadata.labels.unwrap_or_default())),
            uid: metadata.uid,
            namespace: metadata.namespace,
            name: metadata.name,
            node: spec.node_name,
            service_account,
            host_network: spec.host_network,
            finished: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
            containers: Few::from_iter(containers),
        }
    }
}

/// Goes by the class's name, which is all that a pod says about its runtime.
fn is_sandbox(class: &str) -> bool {
    ["gvisor", "runsc", "kata", "firecracker"]
        .iter()
        .any(|name| class.contains(name))
}

impl Container {
    fn is_privileged(&self) -> bool {
        self.security_context
            .as_ref()
            .is_some_and(|context| context.privileged == Some(true))
    }

    fn bypasses(&self) -> impl Iterator<Item = Bypass> {
        let named = |name: &str| {
            self.env
                .iter()
                .find(|variable| variable.name.eq_ignore_ascii_case(name))
        };
        let value = |name| {
            named(name)
                .and_then(|variable| variable.value.as_deref())
                .unwrap_or_default()
        };
        // What comes from a ConfigMap cannot be judged. A range does not count, since most SDKs read none.
        let is_direct =
            |entry: &str| ["*", "169.254.169.254", "169.254.169.254:80"].contains(&entry.trim());
        let direct = named("NO_PROXY").is_some_and(|variable| {
            variable
                .value
                .as_ref()
                .is_none_or(|list| list.split(',').any(is_direct))
        });
        let has_proxy =
            named("HTTP_PROXY").is_some_and(|variable| variable.value.as_deref() != Some(""));
        [
            (named("AWS_ACCESS_KEY_ID").is_some(), Bypass::StaticKeys),
            (
                named("AWS_WEB_IDENTITY_TOKEN_FILE").is_some(),
                Bypass::WebIdentity,
            ),
            (
                named("AWS_CONTAINER_CREDENTIALS_FULL_URI").is_some(),
                Bypass::ContainerCredentials,
            ),
            (
                value("AWS_EC2_METADATA_DISABLED").eq_ignore_ascii_case("true"),
                Bypass::MetadataDisabled,
            ),
            (has_proxy && !direct, Bypass::HttpProxy),
        ]
        .into_iter()
        .filter_map(|(present, bypass)| present.then_some(bypass))
    }
}

impl Object for Namespace {
    const PLURAL: &'static str = "namespaces";
    type Raw = Raw;

    fn from_raw(Raw { mut metadata, .. }: Raw, interest: &SharedInterest) -> Self {
        Self {
            annotations: metadata.kept(interest),
            labels: interest.namespace_labels(metadata.labels.unwrap_or_default()),
            name: metadata.name,
        }
    }
}

impl Object for ServiceAccount {
    const PLURAL: &'static str = "serviceaccounts";
    type Raw = Raw;

    fn from_raw(Raw { mut metadata, .. }: Raw, interest: &SharedInterest) -> Self {
        Self {
            annotations: metadata.kept(interest),
            namespace: metadata.namespace,
            name: metadata.name,
        }
    }
}
