//! What agents and servers say to each other, and the directory in which agents find servers.

use std::{collections::BTreeSet, net::SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{self, RoleArn, Secret};

/// An agent posts an [`Ask`] here, and gets a [`Session`] with 200, or else a [`Failure`].
pub const ROUTE: &str = "/v1/session";
/// A new replica posts `null` here, and gets a `Serving`.
pub const SERVING_ROUTE: &str = "/v1/serving";
/// The audience of agents' tokens, and the name in the certificates that servers make.
pub const SERVER_NAME: &str = "interceptor-server";

/// The directory, by the UID of each replica's pod.
pub type Replicas = std::collections::BTreeMap<String, Replica>;

/// An entry of the directory.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    pub address: SocketAddr,
    /// In base64: the one being served, and the next.
    pub certificates: Vec<String>,
    /// The namespaces in which it refuses pods that its predecessors served. Agents ask about those again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub withdrawn: BTreeSet<String>,
    /// Off EC2: what goes before the names of roles in its own account, which no agent could find out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// With `--discover-default-role`: the role of its node. When that changes, agents ask again about pods that name none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_role: Option<String>,
}

/// See [`model::Delegation`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delegation {
    namespace: String,
    pod: String,
    pod_uid: String,
    container: Option<String>,
    annotations: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    rules: String,
}

same_fields!(Delegation, model::Delegation; namespace, pod, pod_uid, container, annotations, rules);

/// What an agent posts.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ask {
    #[serde(flatten)]
    pub delegation: Delegation,
    /// Always true. Without it, a server of 0.2.0 does not compare its rules with the agent's.
    #[serde(default)]
    pub knows_rules: bool,
}

/// See [`model::Session`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    role: Arn,
    name: String,
    access_key_id: String,
    secret_access_key: Secret,
    token: Secret,
    issued: Timestamp,
    expires: Timestamp,
    request_id: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    terms: Vec<(String, String)>,
}

same_fields!(Session, model::Session; role, name, access_key_id, secret_access_key, token, issued, expires, request_id, terms);

/// See [`model::Failure`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    kind: FailureKind,
    message: String,
    #[serde(default)]
    trust_policy: Option<serde_json::Value>,
}

same_fields!(Failure, model::Failure; kind, message, trust_policy);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum FailureKind {
    NoRole,
    Refused,
    Denied,
    #[serde(other)]
    Unavailable,
}

same_variants!(FailureKind, model::FailureKind; NoRole, Refused, Denied, Unavailable);

/// See [`RoleArn`].
#[derive(Serialize, Deserialize)]
pub(super) struct Arn(String);

impl From<RoleArn> for Arn {
    fn from(role: RoleArn) -> Self {
        Self(role.to_string())
    }
}

impl From<Arn> for RoleArn {
    fn from(Arn(arn): Arn) -> Self {
        Self::already_resolved(arn)
    }
}
