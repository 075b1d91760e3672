//! Why a request gets nothing.

use crate::{
    formats::{Cause, Finding, Outcome},
    model::Pod,
    policy::Refusal,
};

/// Each way in has its own words for the outcome.
pub struct Denial {
    /// For the reply, so it names nothing but what is the pod's own.
    pub reason: String,
    pub finding: Box<Finding>,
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
            finding: refusal.finding(pod).into(),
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
        }
    }
}
