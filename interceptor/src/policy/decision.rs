//! What the policy gives a pod.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::{Refusal, RuleName};
use crate::model::{Request, RoleArn};

/// What one pod, or one container, gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Granted(Arc<Request>),
    /// It reaches the real metadata service, by this rule.
    Exempt(RuleName),
    NoRole,
    Refused(Refusal),
}

impl Decision {
    /// In words, for a pod that reaches the real metadata service.
    pub const NODE_ROLE: &str = "the node's role";

    /// The role that it grants, unless only the server knows that.
    pub fn role(&self) -> Option<&RoleArn> {
        match self {
            Self::Granted(request) => request.role(),
            _ => None,
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.role()) {
            (_, Some(role)) => role.fmt(f),
            (Self::Exempt(_), _) => f.write_str(Self::NODE_ROLE),
            _ => f.write_str("none"),
        }
    }
}

/// All the decisions about one pod.
#[derive(Debug, PartialEq, Eq)]
pub enum Decisions {
    Pod(Decision),
    /// One decision for each container, by name.
    Containers(BTreeMap<String, Decision>),
}

impl Decisions {
    /// Why the pod's calls by the wire get no role, whatever its other calls get.
    pub fn refusal_on_wire(&self) -> Option<Refusal> {
        match self {
            Self::Containers(_) => Some(Refusal::ContainersOnWire),
            Self::Pod(Decision::Exempt(rule)) => Some(Refusal::ExemptOnWire(rule.clone())),
            Self::Pod(_) => None,
        }
    }

    /// Each with its container's name, or the pod's one with none.
    pub fn into_list(self) -> Vec<(Option<String>, Decision)> {
        match self {
            Self::Pod(decision) => vec![(None, decision)],
            Self::Containers(all) => all
                .into_iter()
                .map(|(name, decision)| (Some(name), decision))
                .collect(),
        }
    }
}

impl From<Result<Option<Request>, Refusal>> for Decision {
    fn from(request: Result<Option<Request>, Refusal>) -> Self {
        match request {
            Ok(Some(request)) => Self::Granted(Arc::new(request)),
            Ok(None) => Self::NoRole,
            Err(refusal) => Self::Refused(refusal),
        }
    }
}
