//! What a new agent needs to serve known pods while the API server and STS are both down.
//!
//! Every later release must open it: give new fields defaults, or raise [`VERSION`] and migrate.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Not,
};

use serde::{Deserialize, Serialize};

use super::{
    boot::MetadataOptions,
    history::Histories,
    inventory::Remembered,
    server::{Arn, Delegation, Replicas, Session},
};
use crate::model::{self, Texts, Versioned};

/// The only one that this release reads or writes.
pub const VERSION: u32 = 1;

/// The file's whole content.
#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub version: u32,
    /// Answers of the real metadata service that never change, by path.
    pub facts: BTreeMap<String, String>,
    /// As they were last measured.
    #[serde(
        default,
        rename = "metadataOptions",
        skip_serializing_if = "Option::is_none"
    )]
    pub metadata_options: Option<MetadataOptions>,
    pub namespaces: Vec<WithVersion<Namespace>>,
    pub pods: Vec<WithVersion<Pod>>,
    pub sessions: Vec<(Request, Session)>,
    /// The server's directory, without which no session could be renewed.
    #[serde(default, skip_serializing_if = "Replicas::is_empty")]
    pub replicas: Replicas,
    /// The chart's access rules.
    #[serde(flatten)]
    pub chart: StoredRules,
    /// The other sources, by their ConfigMaps' names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, StoredRules>,
    /// The cluster's version at which there was no other source.
    #[serde(default, rename = "sourcesVersion", skip_serializing_if = "is_unknown")]
    pub sources_version: u64,
    /// Who has called.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inventory: Vec<Remembered>,
    /// What has become of each pod's calls.
    #[serde(default, skip_serializing_if = "Histories::is_empty")]
    pub histories: Histories,
}

/// What is in force of one source of rules.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredRules {
    /// The text of the last version that could be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<String>,
    /// The version of the ConfigMap that had it.
    #[serde(skip_serializing_if = "is_unknown")]
    pub rules_version: u64,
    /// The denials of its later versions. Each is the text of a list of one rule, with its version.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub denials: BTreeMap<String, u64>,
}

/// Why a checkpoint cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    /// serde's own message can quote a value, which could be a secret.
    #[error("it is torn or malformed near byte {0}")]
    Torn(usize),
    #[error("it has version {0}, and this release knows only {VERSION}")]
    Version(u32),
}

impl Checkpoint {
    /// Reads it whole, or not at all.
    pub fn parse(bytes: &[u8]) -> Result<Self, Unusable> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let torn = |error: serde_json::Error| Unusable::Torn(error.column());
        match serde_json::from_slice(bytes).map_err(torn)? {
            Header { version: VERSION } => serde_json::from_slice(bytes).map_err(torn),
            Header { version } => Err(Unusable::Version(version)),
        }
    }

    /// The least that keeps a denial, for when there is no room for the rest.
    pub fn rules_alone(&self) -> Self {
        Self {
            version: self.version,
            chart: self.chart.clone(),
            sources: self.sources.clone(),
            sources_version: self.sources_version,
            ..Self::default()
        }
    }
}

/// See [`model::Versioned`].
#[derive(Serialize, Deserialize)]
pub struct WithVersion<T> {
    #[serde(flatten)]
    object: T,
    #[serde(default, skip_serializing_if = "is_unknown")]
    version: u64,
}

impl<T: From<Model>, Model> From<Versioned<Model>> for WithVersion<T> {
    fn from(Versioned { object, version }: Versioned<Model>) -> Self {
        let object = object.into();
        Self { object, version }
    }
}

impl<T, Model: From<T>> From<WithVersion<T>> for Versioned<Model> {
    fn from(WithVersion { object, version }: WithVersion<T>) -> Self {
        let object = object.into();
        Self { object, version }
    }
}

fn is_unknown(version: &u64) -> bool {
    *version == 0
}

/// See [`model::Namespace`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespace {
    name: String,
    annotations: Texts,
    #[serde(skip_serializing_if = "Texts::is_empty")]
    labels: Texts,
}

same_fields!(Namespace, model::Namespace; name, annotations, labels);

/// See [`model::Pod`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    uid: String,
    namespace: String,
    name: String,
    node: String,
    service_account: String,
    labels: Texts,
    annotations: Texts,
    host_network: bool,
    finished: bool,
    containers: BTreeMap<String, Option<String>>,
    mirror_of: Option<String>,
    bypasses: Vec<Bypass>,
    #[serde(skip_serializing_if = "Not::not")]
    has_runtime_class: bool,
    #[serde(skip_serializing_if = "Not::not")]
    privileged: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    controller: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    app_label: Option<(String, String)>,
}

same_fields!(
    Pod, model::Pod;
    uid, namespace, name, node, service_account, host_network, finished, mirror_of, has_runtime_class, privileged, controller, app_label;
    sets: labels, annotations, containers, bypasses
);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Bypass {
    StaticKeys,
    WebIdentity,
    ContainerCredentials,
    MetadataDisabled,
    HttpProxy,
    Sandbox(String),
}

same_variants!(Bypass, model::Bypass; StaticKeys, WebIdentity, ContainerCredentials, MetadataDisabled, HttpProxy; Sandbox);

/// See [`model::Request`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    AssumeRole(AssumeRole),
    WebIdentity(WebIdentity),
    Delegated(Delegation),
}

same_variants!(Request, model::Request; ; AssumeRole, WebIdentity, Delegated);

/// See [`model::AssumeRole`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssumeRole {
    role: Arn,
    via: Option<Arn>,
    session_name: String,
    seconds: u64,
    external_id: Option<String>,
    tags: Texts,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    intransitive_tags: BTreeSet<String>,
    source_identity: Option<String>,
    narrowing: Narrowing,
}

same_fields!(
    AssumeRole, model::AssumeRole;
    role, session_name, seconds, external_id, tags, intransitive_tags, source_identity, narrowing;
    options: via
);

/// See [`model::WebIdentity`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WebIdentity {
    role: Arn,
    session_name: String,
    seconds: u64,
    narrowing: Narrowing,
    audience: String,
    namespace: String,
    service_account: String,
    pod: String,
    pod_uid: String,
}

same_fields!(
    WebIdentity, model::WebIdentity;
    role, session_name, seconds, narrowing, audience, namespace, service_account, pod, pod_uid
);

#[derive(Serialize, Deserialize)]
struct Narrowing {
    policy: Option<String>,
    arns: Vec<String>,
}

same_fields!(Narrowing, model::Narrowing; policy, arns);
