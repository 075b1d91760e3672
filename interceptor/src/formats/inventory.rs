//! Who calls the metadata address: as agents remember it, and as `inventory` reports it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{checkpoint::Pod, record::Coverage};
use crate::model::{self, Bypass};

/// A workload's calls, by what follows the version in their path.
pub type Calls = BTreeMap<String, Called>;

/// All of a workload's calls for one path.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Called {
    pub last: Timestamp,
    /// One of them had no token.
    pub imdsv1: bool,
    /// One of them was answered by the real service, and not by us or the previous tool.
    pub real_service: bool,
}

impl Called {
    /// Makes it stand for the `other` calls too.
    pub fn add(&mut self, other: Self) {
        self.last = self.last.max(other.last);
        self.imdsv1 |= other.imdsv1;
        self.real_service |= other.real_service;
    }
}

/// One workload in the checkpoint.
#[derive(Serialize, Deserialize)]
pub struct Remembered {
    /// The last that called, to decide about once it has gone.
    pub pod: Pod,
    pub calls: Calls,
}

/// One agent's answer, and with `-o json` the whole cluster's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Inventory {
    pub workloads: Vec<Workload>,
    /// As in `Status`.
    pub blocked_host_cgroups: BTreeSet<String>,
    /// Calls that came too fast to be recorded.
    pub unseen_calls: u64,
    /// The time that it covers, by node.
    pub coverage: BTreeMap<String, Coverage>,
    /// The rules that give roles only to workloads which have moved on. The command works them out.
    pub unused_rules: BTreeSet<String>,
    /// What goes before a role's name.
    pub base_role_arn: Option<String>,
}

/// The pods of one controller, or one pod that has none.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Workload {
    pub namespace: String,
    /// `Kind/name`
    pub workload: String,
    pub service_account: String,
    /// Under the account `default`: a label that tells it from others there.
    pub label: Option<(String, String)>,
    pub is_static: bool,
    pub nodes: BTreeSet<String>,
    /// Those that have not finished.
    pub pods: usize,
    /// What it gets today. On a node in standby, only what it was seen to fetch is known.
    pub roles_now: BTreeSet<String>,
    /// Where its pods get their credentials. In a rollout they can differ.
    pub sources: BTreeSet<CredentialSource>,
    /// A pod that has a source of its own has asked us for a role all the same.
    pub still_calls: bool,
    /// It may be an add-on that calls only at its start, and no pod of it has started since the record did.
    pub start_unseen: bool,
    /// The named rules that give or allow its roles.
    pub rules: BTreeSet<String>,
    /// What it gets on an active node.
    pub would_get: String,
    pub refusal: Option<String>,
    /// It names a role, or is given one.
    pub has_role: bool,
    pub uses_node_role: bool,
    /// An administrator has exempted it already.
    pub is_exempt: bool,
    /// A rule cuts it off.
    pub is_denied: bool,
    /// The worst that one of its running pods has had.
    pub sts_answer: Option<StsAnswer>,
    /// A role that it names and was seen to fetch, and that would not be allowed.
    pub lacks_role: Option<String>,
    pub calls: Calls,
    /// What it reads that flags do not open to every pod.
    pub metadata: BTreeSet<String>,
    pub node_secrets: BTreeSet<String>,
    /// Those of its calls that an active node would not answer.
    pub would_fail: BTreeSet<String>,
    pub last_call: Option<Timestamp>,
}

/// What STS last said to a request for a pod's role.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StsAnswer {
    Granted,
    Denied,
}

/// Where a pod's SDK finds credentials first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CredentialSource {
    /// `AWS_ACCESS_KEY_ID` in its spec.
    Keys,
    Irsa,
    PodIdentity,
    Interceptor,
    PreviousTool,
    /// The node's role.
    Node,
    #[serde(other)]
    None,
}

impl CredentialSource {
    /// The one that a pod brings with it, in the SDKs' order.
    pub fn own(pod: &model::Pod) -> Option<Self> {
        pod.bypasses.iter().find_map(|bypass| match bypass {
            Bypass::StaticKeys => Some(Self::Keys),
            Bypass::WebIdentity => Some(Self::Irsa),
            Bypass::ContainerCredentials => Some(Self::PodIdentity),
            _ => None,
        })
    }

    /// Whether it is one that `export` moves workloads to.
    pub fn is_successor(self) -> bool {
        matches!(self, Self::Irsa | Self::PodIdentity)
    }
}

impl fmt::Display for CredentialSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
