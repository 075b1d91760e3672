//! What has become of a pod's calls. The checkpoint keeps it, so that it outlives the agent's process.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Call, Cause, Route, report::SessionName};
use crate::model::{Bypass, Failure, FailureKind};

/// A cause, with its particulars.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub cause: Cause,
    pub detail: String,
    /// It names nothing of other pods, so the pod itself may be told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust_policy: Option<Box<serde_json::Value>>,
}

impl Finding {
    /// With the cause's usual fix.
    pub fn new(cause: Cause, detail: impl Into<String>) -> Self {
        Self {
            cause,
            detail: detail.into(),
            fix: cause.usual_fix().map(Into::into),
            trust_policy: None,
        }
    }

    /// What the pod and its owner may be told. The words of STS and of the metadata service
    /// can name the node's role, its instance or other pods.
    pub fn discreet_detail(&self) -> &str {
        use Cause::*;
        match self.cause {
            StsDenied | NoSession | RenewalFailing | MetadataDown => self.cause.summary(),
            _ => &self.detail,
        }
    }

    /// With this fix instead.
    #[must_use]
    pub fn fixed_by(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }
}

impl From<Cause> for Finding {
    fn from(cause: Cause) -> Self {
        Self::new(cause, cause.summary())
    }
}

impl From<Failure> for Finding {
    fn from(failure: Failure) -> Self {
        let cause = match failure.kind {
            FailureKind::NoRole => Cause::NoRole,
            FailureKind::Refused => Cause::RefusedByServer,
            FailureKind::Denied => Cause::StsDenied,
            FailureKind::Unavailable => Cause::NoSession,
        };
        let finding = Self::new(cause, failure.message);
        match failure.trust_policy {
            Some(policy) => Self { trust_policy: Some(policy.into()), ..finding }
                .fixed_by("check that the role exists, and that its trust policy allows the call; an administrator's `interceptor explain` prints one that does"),
            None => finding,
        }
    }
}

impl Cause {
    /// Why an SDK with this in its environment would not call. A sandbox is no reason.
    pub fn of_bypass(bypass: &Bypass) -> Option<Self> {
        Some(match bypass {
            Bypass::StaticKeys => Self::StaticKeys,
            Bypass::WebIdentity => Self::Irsa,
            Bypass::ContainerCredentials => Self::PodIdentity,
            Bypass::MetadataDisabled => Self::MetadataDisabled,
            Bypass::HttpProxy => Self::HttpProxy,
            Bypass::Sandbox(_) => return None,
        })
    }
}

impl History {
    /// Without the calls that are known to be those of another container than `only`.
    #[must_use]
    pub fn of(mut self, only: Option<&str>) -> Self {
        let is_another = |group: &CallGroup| {
            only.zip(group.container.as_deref())
                .is_some_and(|(only, name)| only != name)
        };
        let others: Vec<_> = self
            .groups
            .extract_if(.., |group| is_another(group))
            .collect();
        self.calls
            .retain(|call| others.iter().all(|other| other.cgroup != call.cgroup));
        self
    }
}

/// One container's calls that ended alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallGroup {
    pub cgroup: u64,
    /// Its name, if that was known at the time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    pub route: Route,
    pub finding: Finding,
    /// What was blocked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    pub last: Timestamp,
    pub count: u64,
    /// A call of its kind has been served since.
    pub is_mended: bool,
    /// How often it has come back after that.
    pub relapses: u32,
}

impl CallGroup {
    /// Whether both are of one container. One that restarts keeps its name, but not its cgroup.
    pub fn shares_container(&self, other: &Self) -> bool {
        self.cgroup == other.cgroup || self.container.is_some() && self.container == other.container
    }
}

/// What one pod has asked for, and what came of it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct History {
    /// The UID in its cgroup's name.
    pub uid: String,
    /// These three are empty while the pod is not known.
    pub namespace: String,
    pub name: String,
    pub workload: String,
    /// When its cgroup went.
    pub ended: Option<Timestamp>,
    /// It ran while no agent kept this record, so it may have made more calls.
    pub is_partial: bool,
    /// The last few, oldest first.
    pub calls: VecDeque<Call>,
    #[serde(rename = "experiences")]
    pub groups: Vec<CallGroup>,
    pub used_imdsv1: bool,
    pub used_wire: bool,
    /// The last different sessions that it was given, which outlast a denial.
    pub given: VecDeque<SessionName>,
}

/// The histories of one node's pods.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Histories {
    /// They were written as the agent left the node, so no call is missing.
    pub is_final: bool,
    pub pods: Vec<History>,
}

impl Histories {
    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty()
    }
}
