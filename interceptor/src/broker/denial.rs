//! Why a request gets nothing.

use hyper::StatusCode;

use crate::{
    formats::{Cause, Finding, Outcome},
    model::Pod,
    policy::{MetadataPath, Refusal},
};

/// All that is said of a "no": in the reply, in the pod's history and in its Events.
pub struct Denial {
    /// For the reply, so it names nothing but what is the pod's own.
    pub reason: String,
    pub finding: Box<Finding>,
    /// Where the protocol demands one. Otherwise the dialect chooses.
    pub status: Option<StatusCode>,
    /// The path, if the allow-list has blocked it.
    pub blocked_path: Option<String>,
}

impl Denial {
    /// With the cause's usual fix.
    pub fn new(cause: Cause, reason: impl Into<String>) -> Self {
        Finding::new(cause, reason).into()
    }

    /// A denial by the policy's own refusal.
    pub fn refusing(pod: &Pod, refusal: &Refusal) -> Self {
        Self {
            reason: refusal.to_string(),
            ..refusal.finding(pod).into()
        }
    }

    /// With the same status in every dialect.
    pub fn with_status(cause: Cause, status: StatusCode, reason: impl Into<String>) -> Self {
        Self {
            status: Some(status),
            ..Self::new(cause, reason)
        }
    }

    /// A denial by the allow-list of metadata.
    pub fn blocking(path: &MetadataPath, pod: Option<&Pod>) -> Self {
        Self {
            blocked_path: Some(path.rebuilt()),
            ..path.blocked_for(pod).into()
        }
    }

    /// What the reply and the metrics make of it.
    pub fn outcome(&self) -> Outcome {
        match self.finding.cause {
            Cause::NoRole | Cause::NoRoleByChoice => Outcome::NoRole,
            Cause::PathBlocked => Outcome::Blocked,
            Cause::TokenRequired | Cause::BadToken => Outcome::BadToken,
            Cause::BadRequest => Outcome::BadRequest,
            Cause::OtherRole => Outcome::OtherRole,
            Cause::RateLimited => Outcome::Limited,
            Cause::StsDenied => Outcome::StsDenied,
            Cause::PodUnknown | Cause::ContainerUnknown => Outcome::UnknownCaller,
            Cause::NoSession | Cause::MetadataDown | Cause::RulesUnread => Outcome::Unavailable,
            _ => Outcome::Refused,
        }
    }
}

impl From<Finding> for Denial {
    fn from(finding: Finding) -> Self {
        Self {
            reason: finding.discreet_detail().into(),
            finding: finding.into(),
            status: None,
            blocked_path: None,
        }
    }
}
