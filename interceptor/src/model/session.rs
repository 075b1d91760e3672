//! Sessions: fetched ahead of time, shared between pods, renewed early, and kept through outages.

use std::{ops::Range, sync::Arc};

use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Request, RoleArn, Secret};

/// Where sessions come from: STS, or `interceptor server`.
pub trait Source: Send + Sync + 'static {
    fn fetch(self: Arc<Self>, request: Arc<Request>) -> BoxFuture<'static, Result<Session, Failure>>;

    /// The part of a session's life within which it is renewed.
    fn renewal(&self) -> Range<f64> {
        // An hour's session always has half an hour left, more than any SDK wants before it asks again.
        0.42..0.5
    }
}

/// Stored in the checkpoint, and sent by the server: a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub role: RoleArn,
    pub name: String,
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub token: Secret,
    pub issued: Timestamp,
    pub expires: Timestamp,
    pub request_id: Option<String>,
}

/// Why there is no session. It is also the server's answer.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// What would allow a call that STS denied.
    #[serde(default)]
    pub trust_policy: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FailureKind {
    /// The server says that the pod asks for no role.
    NoRole,
    /// The server's policy says no.
    Refused,
    /// STS says no, and will until someone changes something.
    Denied,
    /// It may work in a moment.
    #[serde(other)]
    Unavailable,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), trust_policy: None }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(FailureKind::Unavailable, message)
    }
}
