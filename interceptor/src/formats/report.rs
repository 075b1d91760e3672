//! What the commands report. With `-o json` these are the output.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use super::{
    Call, Cause, Finding,
    boot::{BootGap, MetadataOptions},
    readiness::Outstanding,
    revocation::Revocation,
};
use crate::model::Session;

/// One agent's state.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub node: String,
    pub version: String,
    pub mode: Mode,
    /// Every hook is attached, and a call through them was answered.
    pub hooks: bool,
    pub ready: bool,
    pub waiting_for: Outstanding,
    pub watches: Vec<WatchHealth>,
    pub pods: usize,
    /// Those that it keeps: its pods', and for a minute or two those that they were in.
    pub namespaces: usize,
    /// Pods that have a valid session.
    pub pods_served: usize,
    pub sessions: usize,
    pub lowest_lifetime_seconds: Option<u64>,
    /// Why fetches are failing.
    pub session_errors: Vec<String>,
    pub refused_pods: Vec<String>,
    pub imdsv1_pods: Vec<String>,
    pub node_role_pods: Vec<String>,
    /// Whether it refuses calls without a token now.
    pub refuses_imdsv1: Option<bool>,
    pub metadata_options: Option<MetadataOptions>,
    pub boot_gap: BootGap,
    /// Why an enforcing agent has left no boot guard, where there is a gap.
    pub boot_guard_fault: Option<String>,
    /// Pods that could reach the node's role before the guard was up, unless that is acknowledged.
    pub unguarded_pods: Vec<String>,
    pub listeners: usize,
    /// The pods that have a wire.
    pub wires: usize,
    /// The pods that should have one, and cannot.
    pub wires_missing: usize,
    /// A pod relies on the container runtime, which cannot be asked.
    pub runtime_unreachable: bool,
    pub kernel: Counters,
    /// The interfaces that have the guard.
    pub uplinks: Vec<String>,
    /// It only watches, and is not to take the node over.
    pub audit: bool,
    /// It gets its sessions from the server.
    pub uses_server: bool,
    /// The cgroups outside any pod whose calls the guard drops, or on a node in standby would drop.
    pub blocked_host_cgroups: Vec<String>,
    pub rules: RulesHealth,
    /// How often the agent has been started again within its container.
    pub crashes: u64,
    /// What the operator should mend, though it makes no agent unready.
    pub warnings: Vec<String>,
}

/// One daemon's access rules.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RulesHealth {
    /// How many rules are in force.
    pub count: usize,
    /// Why a source's newest rules are not in force, or may not be.
    pub error: Option<String>,
    /// Whether it follows other sources than the chart's.
    #[serde(rename = "otherSources")]
    pub other_sources: bool,
    /// The revocations that every pod has been decided by.
    pub revoked: Vec<Revocation>,
}

/// What one pod has been given, or holds ready.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Holder {
    pub namespace: String,
    pub pod: String,
    pub service_account: String,
    /// It has the node's role.
    pub exempt: bool,
    pub sessions: BTreeSet<SessionName>,
}

/// What IAM knows a session by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SessionName {
    pub role: String,
    pub name: String,
}

impl From<&Session> for SessionName {
    fn from(session: &Session) -> Self {
        Self {
            role: session.role.to_string(),
            name: session.name.clone(),
        }
    }
}

/// Why one pod does or does not get its role.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub pod: String,
    pub node: String,
    pub verdict: Diagnosis,
    pub code: Cause,
    pub cause: String,
    pub fix: Option<String>,
    pub trust_policy: Option<serde_json::Value>,
    pub steps: Vec<Step>,
    pub calls: Vec<Call>,
    /// What could not be looked at.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_known: Vec<String>,
    /// For a workload: the verdict on each of its other pods, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub other_pods: BTreeMap<String, Diagnosis>,
}

impl Explanation {
    /// With no calls. `pod` is `namespace/name`.
    pub fn new(pod: String, node: String, finding: Finding, steps: Vec<Step>) -> Self {
        let finding = match finding.cause {
            Cause::StsDenied if finding.trust_policy.is_some() => {
                finding.fixed_by("check that the role exists, and give it this trust policy")
            }
            _ => finding,
        };
        Self {
            pod,
            node,
            verdict: finding.cause.verdict(),
            code: finding.cause,
            cause: finding.detail,
            fix: finding.fix,
            trust_policy: finding.trust_policy.map(|policy| *policy),
            steps,
            calls: Vec::new(),
            not_known: Vec::new(),
            other_pods: BTreeMap::new(),
        }
    }

    /// The one that most needs attention, with the verdicts of the rest.
    pub fn worst(mut all: Vec<Self>) -> Option<Self> {
        all.sort_by_key(|explanation| explanation.verdict);
        let worst = all.pop()?;
        let other_pods = all
            .into_iter()
            .map(|other| (other.pod, other.verdict))
            .collect();
        Some(Self {
            other_pods,
            ..worst
        })
    }
}

/// What a container is told of itself.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OwnExplanation {
    pub verdict: Diagnosis,
    pub code: Cause,
    pub cause: String,
    pub fix: Option<String>,
    pub role: Option<String>,
    pub blocked_paths: Vec<String>,
    pub calls: Vec<Call>,
}

/// What the hooks do on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Nothing is redirected or blocked.
    #[default]
    Standby,
    /// New calls are redirected, while connections to the previous tool finish.
    Draining,
    /// Calls are redirected, and the real service is guarded.
    Active,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What the hooks have done since they were first pinned.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counters {
    pub redirected: u64,
    pub held: u64,
    pub blocked: u64,
    pub wakes_lost: u64,
    /// Requests that went past without being recorded.
    #[serde(default)]
    pub unseen: u64,
}

/// How well one kind of object is being followed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatchHealth {
    pub resource: String,
    pub listed: bool,
    /// Since the API server last answered. A healthy watch stays below the watch period.
    pub age_seconds: u64,
    pub error: Option<String>,
    pub failures: u64,
    pub lists: u64,
}

/// In order of how much they need attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Diagnosis {
    NoRole,
    NotKnown,
    Fine,
    Exempt,
    NeverCalled,
    GaveUp,
    Blocked,
    NotIntercepted,
    Refused,
    StsRefused,
    #[serde(other)]
    Unavailable,
}

/// One thing that `explain` looked at.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub ok: bool,
    pub name: String,
    pub detail: String,
}

impl Step {
    /// `ok` is false for what deserves a look, even if it is not the cause.
    pub fn new(ok: bool, name: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            ok,
            name: name.into(),
            detail: detail.into(),
        }
    }
}

/// One line of `tail`.
#[derive(Serialize, Deserialize)]
pub struct Tailed {
    pub node: String,
    /// `namespace/name`, if the caller is a known pod.
    pub pod: Option<String>,
    #[serde(flatten)]
    pub call: Call,
}

/// What one daemon dropped.
#[derive(Serialize, Deserialize)]
pub struct Flushed {
    /// A node's name, or `server`.
    pub place: String,
    pub sessions: usize,
    /// Why a new one could not be fetched.
    #[serde(default)]
    pub failure: Option<String>,
}

/// What `detach` took off a node.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Removed {
    pub links: usize,
    pub rules: usize,
    pub uplinks: usize,
    #[serde(rename = "bootGuard")]
    pub boot_guard: bool,
}

/// One thing that `preflight` tried.
#[derive(Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
    pub fix: Option<String>,
}

/// What `plan` found for one workload, or with `*` for its names, for any pod.
#[derive(Default, Serialize, Deserialize)]
pub struct PlannedWorkload {
    pub namespace: String,
    pub workload: String,
    pub today: String,
    pub planned: String,
    pub differs: bool,
    /// The access rules that would match it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<String>,
    /// What else would change for it, besides its role.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
    /// Why the workload would be refused.
    pub reason: Option<String>,
    pub warnings: Vec<String>,
    /// How it would gain access.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub widens: Vec<String>,
    /// Why it would not get what it asks for, whether or not that is so today.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<String>,
}
