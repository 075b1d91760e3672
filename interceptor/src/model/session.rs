//! A session, why there is none, and where one comes from.

use std::{ops::Range, sync::Arc};

use futures::future::BoxFuture;
use jiff::Timestamp;

use super::{Request, RoleArn, Secret};

/// Where sessions come from: STS, or `interceptor server`.
pub trait Source: Send + Sync + 'static {
    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>>;

    /// Shows that it can be reached, and names whom sessions are asked for as.
    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>>;

    /// How many fetches it should be given at once.
    fn capacity(&self) -> usize;

    /// What is wrong with it, though fetches may work still.
    fn warning(&self) -> Option<String> {
        None
    }

    /// The part of a session's life within which it is renewed.
    fn renewal(&self) -> Range<f64> {
        // An hour's session always has half an hour left, more than any SDK wants before it asks again.
        0.42..0.5
    }
}

/// Temporary credentials for one role.
#[derive(Clone, Debug)]
pub struct Session {
    pub role: RoleArn,
    pub name: String,
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub token: Secret,
    pub issued: Timestamp,
    pub expires: Timestamp,
    pub request_id: Option<String>,
    /// The [`Request::terms`] that STS gave it on, which an agent cannot know of a server's.
    pub terms: Vec<(String, String)>,
}

/// Why there is no session.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// What would allow a call that STS denied.
    pub trust_policy: Option<serde_json::Value>,
}

/// It decides whether, and how soon, to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The server says that the pod asks for no role.
    NoRole,
    /// The server's policy says no.
    Refused,
    /// STS says no, and will until someone changes something.
    Denied,
    /// It may work in a moment.
    Unavailable,
}

impl Failure {
    /// The message is logged, so it holds no secret.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            trust_policy: None,
        }
    }

    /// A failure that may pass, so that a retry is worthwhile.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(FailureKind::Unavailable, message)
    }
}
