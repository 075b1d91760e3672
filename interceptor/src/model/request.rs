//! What to ask a credential source for. A request is the cache's key, so it holds every input.

use std::collections::{BTreeMap, BTreeSet};

use super::RoleArn;

/// Pods with equal requests share a session.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    AssumeRole(AssumeRole),
    WebIdentity(WebIdentity),
    Delegated(Delegation),
}

impl Request {
    /// Only the server knows the role of a delegated request.
    pub fn role(&self) -> Option<&RoleArn> {
        match self {
            Self::AssumeRole(request) => Some(&request.role),
            Self::WebIdentity(request) => Some(&request.role),
            Self::Delegated(_) => None,
        }
    }

    /// What sets it apart from a plain `AssumeRole`: a name for each thing, and words. None is a secret.
    pub fn terms(&self) -> Vec<(String, String)> {
        let mut terms = Vec::new();
        let mut add = |name: &str, detail: String| terms.push((name.into(), detail));
        let narrowing = match self {
            Self::Delegated(_) => return terms,
            Self::WebIdentity(request) => {
                let account = &request.service_account;
                add(
                    "web identity",
                    format!(
                        "{} is assumed with a token of the service account {account}",
                        request.role
                    ),
                );
                &request.narrowing
            }
            Self::AssumeRole(request) => {
                if let Some(via) = &request.via {
                    add(
                        "chain",
                        format!("{via} is assumed first, and with it {}", request.role),
                    );
                }
                if request.external_id.is_some() {
                    add("external ID", "one is sent".into());
                }
                if !request.tags.is_empty() {
                    add(
                        "tags",
                        Vec::from_iter(request.tags.keys().cloned()).join(", "),
                    );
                }
                &request.narrowing
            }
        };
        if narrowing.policy.is_some() {
            add(
                "session policy",
                "it narrows the role, which can cause an AccessDenied".into(),
            );
        }
        if !narrowing.arns.is_empty() {
            add(
                "policy ARNs",
                format!("{} narrow the role", narrowing.arns.join(", ")),
            );
        }
        terms
    }
}

/// The parameters of `sts:AssumeRole`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AssumeRole {
    pub role: RoleArn,
    /// A role to assume first, and then to assume `role` with.
    pub via: Option<RoleArn>,
    pub session_name: String,
    pub seconds: u64,
    pub external_id: Option<String>,
    pub tags: BTreeMap<String, String>,
    /// The keys of those tags that do not pass down a chain of roles.
    pub intransitive_tags: BTreeSet<String>,
    pub source_identity: Option<String>,
    pub narrowing: Narrowing,
}

/// The parameters of `sts:AssumeRoleWithWebIdentity`, and of the token that it is called with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WebIdentity {
    pub role: RoleArn,
    pub session_name: String,
    pub seconds: u64,
    pub narrowing: Narrowing,
    pub audience: String,
    pub namespace: String,
    pub service_account: String,
    pub pod: String,
    pub pod_uid: String,
}

/// Whatever the server grants to this pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Delegation {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: Option<String>,
    /// A digest of the annotations as the agent sees them, so that a change is a new request.
    pub annotations: String,
    /// The same for what access rules say of the pod. It is empty if they say nothing.
    pub rules: String,
}

impl Delegation {
    /// Asks about a pod that cannot exist, to see whether a server answers.
    pub fn of_no_pod() -> Self {
        Self {
            namespace: "default".into(),
            pod: "preflight".into(),
            pod_uid: String::new(),
            container: None,
            annotations: String::new(),
            rules: String::new(),
        }
    }
}

/// Session policies, which can only take permissions away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Narrowing {
    pub policy: Option<String>,
    pub arns: Vec<String>,
}
