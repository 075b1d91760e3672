//! The annotation keys that a decision reads, and their near misses.
//!
//! A key that [`Keys::new`] does not list never reaches a decision.

use std::collections::BTreeSet;

use parking_lot::RwLock;
use rapidfuzz::distance::osa::BatchComparator;

use super::{AccessRule, RulesInForce, annotation::LONGEST_VALUE};
use crate::{
    cluster::Interest,
    model::{Few, Pod, Texts},
};

/// On a pod: the role that it asks for. A flag can rename it.
pub const ROLE: &str = "iam.amazonaws.com/role";
/// On a pod: sent to STS with the request. A flag can rename it.
pub const EXTERNAL_ID: &str = "iam.amazonaws.com/external-id";
/// On a namespace: a list of the roles that it allows. A flag can rename it.
pub const ALLOWED_ROLES: &str = "iam.amazonaws.com/allowed-roles";
/// On a namespace: an expression for the roles that it allows.
pub const PERMITTED: &str = "iam.amazonaws.com/permitted";
/// On a pod: a part of its session's name.
pub const SESSION_NAME: &str = "iam.amazonaws.com/session-name";
/// On a pod: a policy that narrows its role.
pub const SESSION_POLICY: &str = "iam.amazonaws.com/session-policy";
/// On a pod: managed policies that narrow its role.
pub const POLICY_ARNS: &str = "iam.amazonaws.com/policy-arns";
/// On a pod: a role to go on to from its first.
pub const TARGET_ROLE: &str = "iam.amazonaws.com/target-role";
/// On a pod: a role, or none, for each container.
pub const CONTAINER_ROLES: &str = "iam.amazonaws.com/container-roles";
/// On a service account: the role for web identity.
pub const IRSA_ROLE: &str = "eks.amazonaws.com/role-arn";
/// On a service account: the audience of its tokens.
pub const IRSA_AUDIENCE: &str = "eks.amazonaws.com/audience";

/// Without one of these a pod gets more than it asked for, so a near miss must not pass for nothing.
pub const NARROWING: [&str; 4] = [SESSION_POLICY, POLICY_ARNS, TARGET_ROLE, CONTAINER_ROLES];
/// Enough for `role-arn` to be taken for `role`.
const MOST_SLIPS: usize = 4;

/// What is read of pods and namespaces. Everything else is dropped as it arrives.
pub struct Keys {
    annotations: Vec<KnownKey>,
    /// Access rules add to these two while the process runs.
    pod_labels: RwLock<BTreeSet<String>>,
    namespace_labels: RwLock<BTreeSet<String>>,
}

/// An annotation's key, ready to be compared with the thousands that a pod can have.
struct KnownKey {
    key: String,
    whole: BatchComparator<u8>,
    /// In lower case, with its slash.
    domain: String,
    /// What follows the domain.
    name: BatchComparator<u8>,
}

impl KnownKey {
    fn new(key: &str) -> Self {
        let lower = key.to_ascii_lowercase();
        let (domain, name) = lower.split_at(lower.find('/').map_or(0, |slash| slash + 1));
        Self {
            key: key.into(),
            whole: BatchComparator::new(lower.bytes()),
            domain: domain.into(),
            name: BatchComparator::new(name.bytes()),
        }
    }

    /// How many slips of the hand lie between it and `other`, which is in lower case.
    fn slips_to(&self, other: &str) -> usize {
        match other.strip_prefix(&self.domain) {
            Some(name) => self.name.distance(name.bytes()),
            None => self.whole.distance(other.bytes()),
        }
    }
}

impl Keys {
    /// Ours, with the three annotations that flags can rename, and the labels that exemptions name.
    pub fn new(renamable: [&str; 3], labels: Vec<String>) -> Self {
        let fixed = [PERMITTED, SESSION_NAME, IRSA_ROLE, IRSA_AUDIENCE];
        let all = renamable.into_iter().chain(NARROWING).chain(fixed);
        let annotations = all.map(KnownKey::new).collect();
        Self {
            annotations,
            pod_labels: BTreeSet::from_iter(labels).into(),
            namespace_labels: RwLock::default(),
        }
    }

    /// For a reader who does not know the agent's flags.
    pub fn by_default() -> Self {
        Self::new([ROLE, EXTERNAL_ID, ALLOWED_ROLES], Vec::new())
    }

    /// Keeps the labels that these rules read, of the objects that arrive from here on.
    pub fn learn(&self, rules: &RulesInForce) {
        self.keep_pod_labels(rules.all().flat_map(AccessRule::pod_label_keys));
        let of_namespaces = rules.all().flat_map(AccessRule::namespace_label_keys);
        self.namespace_labels
            .write()
            .extend(of_namespaces.map(String::from));
    }

    /// Keeps these labels too, of the pods that arrive from here on.
    pub fn keep_pod_labels<'a>(&self, keys: impl Iterator<Item = &'a str>) {
        self.pod_labels.write().extend(keys.map(String::from));
    }

    /// Whether a decision reads this very annotation.
    pub fn is_read(&self, key: &str) -> bool {
        self.annotations.iter().any(|known| known.key == key)
    }

    /// The key that `key` was probably meant to be.
    pub fn misspelling(&self, key: &str) -> Option<&str> {
        if self.is_read(key) {
            return None;
        }
        let lower = key.to_ascii_lowercase();
        let could_be_meant = |known: &str| {
            // EKS has many keys of its own that differ from ours only in the first word.
            let same_family = || {
                known.starts_with("eks") == lower.starts_with("eks") || NARROWING.contains(&known)
            };
            known.len().abs_diff(key.len()) <= MOST_SLIPS && same_family()
        };
        let candidates = self
            .annotations
            .iter()
            .filter(|known| could_be_meant(&known.key));
        let slips = candidates.map(|known| (known.slips_to(&lower), known.key.as_str()));
        slips
            .filter(|&(slips, _)| slips <= MOST_SLIPS)
            .min_by_key(|&(slips, _)| slips)
            .map(|(_, known)| known)
            .or_else(|| self.under_another_domain(&lower))
    }

    /// The role's key, for one such as `iam.aws.amazon.com/role`. Vault and others have a `role` of their own.
    fn under_another_domain(&self, key: &str) -> Option<&str> {
        let mut parts = key.strip_suffix("/role")?.split('.');
        let is_of_aws =
            parts.any(|part| part == "iam" || part == "aws" || part.starts_with("amazon"));
        let role = self.annotations.first()?;
        is_of_aws.then_some(&role.key)
    }

    /// The first of the pod's annotations that was meant to narrow the role, and what it should be.
    pub fn misspelt_narrowing<'a>(&'a self, pod: &'a Pod) -> Option<(&'a str, &'a str)> {
        let mut misspelt = pod
            .annotations
            .keys()
            .filter_map(|key| Some((key.as_str(), self.misspelling(key)?)));
        misspelt.find(|(_, meant)| NARROWING.contains(meant))
    }
}

impl Interest for Keys {
    /// Keeps the keys that are read, and for each the name of one near miss.
    fn annotations(&self, all: Few<String>) -> Texts {
        let mut kept = Texts::new();
        let mut missed = Vec::new();
        for (key, value) in all {
            if self.is_read(&key) {
                // One character past the limit is refused as any longer value would be.
                kept.insert(
                    key,
                    value[..value.ceil_char_boundary(LONGEST_VALUE + 1)].into(),
                );
            } else if let Some(meant) = self
                .misspelling(&key)
                .filter(|meant| !missed.contains(meant))
            {
                missed.push(meant);
                kept.insert(key, String::new());
            }
        }
        kept
    }

    fn pod_labels(&self, mut all: Texts) -> Texts {
        let kept = self.pod_labels.read();
        all.retain(|key, _| kept.contains(key));
        all
    }

    fn namespace_labels(&self, mut all: Texts) -> Texts {
        let kept = self.namespace_labels.read();
        all.retain(|key, _| kept.contains(key));
        all
    }
}
