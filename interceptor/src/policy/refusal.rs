//! Why a pod gets no role, in words that say what to change.

use super::{
    annotation::InvalidValue,
    keys::CONTAINER_ROLES,
    rules::{RuleName, Unfilled},
};
use crate::model::InvalidArn;

/// A decision's "no". Users' text in here has been through `quote`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the annotation {key} is not valid: {why}")]
    BadAnnotation { key: String, why: InvalidValue },
    #[error("the annotation {key} is used, but an administrator has not enabled it with {flag}")]
    NotEnabled {
        key: &'static str,
        flag: &'static str,
    },
    #[error(
        "the annotation {key} looks like a misspelling of {meant}, and ignoring it would give the pod more"
    )]
    Misspelt { key: String, meant: String },
    #[error("the server gives no role to a static pod, since its node could have made it up")]
    StaticPod,
    #[error(transparent)]
    Pending(#[from] Pending),
    #[error("the namespace {namespace} allows no roles; to allow this one: {fix}")]
    NoRule { namespace: String, fix: String },
    #[error("the namespace {namespace} does not allow the role {role}: {why}")]
    NotAllowed {
        namespace: String,
        role: String,
        why: String,
    },
    #[error("the pod has asked for more than {0} different sessions in ten minutes")]
    TooManySessions(u32),
    #[error("{0} denies the pod")]
    Denied(RuleName),
    #[error("no rule allows the role {role}: {why}")]
    NoAccessRule { role: String, why: String },
    #[error("{rule} cannot be applied: {why}")]
    Unfilled { rule: RuleName, why: Unfilled },
    #[error("{rule} gives no valid role: {why}")]
    BadRole { rule: RuleName, why: InvalidArn },
    #[error(
        "the rule {first} and {second} set different session policies, and STS would add them together"
    )]
    TwoPolicies { first: String, second: RuleName },
    #[error("the rule {rule} sets a session policy, and STS would add the pod's own {key} to it")]
    OwnPolicy { rule: String, key: &'static str },
    #[error(
        "the pod has {CONTAINER_ROLES}, and the containers of a sandbox or a nested runtime cannot be told apart"
    )]
    ContainersOnWire,
    #[error(
        "the pod is exempt by {0}, and the node's role is never given to a sandbox or a nested container"
    )]
    ExemptOnWire(RuleName),
    #[error(
        "the call may have come from outside the pod, by its interface {0}, and a pod's role is only for what runs inside it"
    )]
    FromOutside(String),
}

/// A fact that a decision rests on, and that has not arrived. A call waits for it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Pending {
    #[error("the namespace {0} is not known yet")]
    Namespace(String),
    #[error("usable access rules have not been read yet")]
    Rules,
    #[error("the agent has not learnt its account and region yet")]
    Discovery,
    #[error("the pod's service account has not been read yet")]
    Account,
}

impl Refusal {
    /// The annotation `key` has an invalid value.
    pub(super) fn bad(key: &str, why: impl Into<InvalidValue>) -> Self {
        Self::BadAnnotation {
            key: key.into(),
            why: why.into(),
        }
    }

    /// Without the command that lifts it.
    pub fn cause(&self) -> String {
        match self {
            Self::NoRule { namespace, .. } => format!("the namespace {namespace} allows no roles"),
            _ => self.to_string(),
        }
    }

    /// The named rule that it comes from.
    pub fn rule(&self) -> Option<&str> {
        match self {
            Self::Denied(rule)
            | Self::Unfilled { rule, .. }
            | Self::BadRole { rule, .. }
            | Self::TwoPolicies { second: rule, .. } => rule.named(),
            Self::OwnPolicy { rule, .. } => Some(rule),
            _ => None,
        }
    }

    /// Whether the pod's owner has written something that is wrong under any settings.
    pub fn is_own_fault(&self) -> bool {
        match self {
            Self::BadAnnotation { why, .. } => {
                !matches!(why, InvalidValue::Arn(InvalidArn::NoBase(_)))
            }
            Self::Misspelt { .. } | Self::TooManySessions(_) => true,
            _ => false,
        }
    }

    /// Whether a newer version of the namespace could lift it.
    pub fn rests_on_namespace(&self) -> bool {
        matches!(
            self,
            Self::Pending(Pending::Namespace(_))
                | Self::NoRule { .. }
                | Self::NotAllowed { .. }
                | Self::NoAccessRule { .. }
                | Self::Unfilled { .. }
        )
    }
}
