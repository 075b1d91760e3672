//! Which pods a rule is for.

use std::{collections::BTreeSet, sync::Arc};

use wildmatch::WildMatchPattern;

use crate::model::{Pod, Texts};

/// `*` is the only wildcard.
pub type Glob = WildMatchPattern<'*', '\0'>;

/// What a name or a label's value must be.
#[derive(Clone, Debug)]
pub enum TextPattern {
    Exact(String),
    Glob(Glob),
}

impl TextPattern {
    /// In a named rule, `*` matches anything.
    pub(super) fn typed(text: &str) -> Self {
        if text.contains('*') {
            Self::Glob(Glob::new(text))
        } else {
            Self::Exact(text.into())
        }
    }

    /// Whether it is nothing but `*`.
    pub(super) fn matches_anything(&self) -> bool {
        matches!(self, Self::Glob(glob) if glob.matches(""))
    }

    /// As it was typed.
    pub(super) fn text(&self) -> String {
        match self {
            Self::Exact(text) => text.clone(),
            Self::Glob(glob) => glob.to_string(),
        }
    }

    fn covers(&self, other: &Self) -> bool {
        match other {
            Self::Exact(text) => self.matches(text),
            Self::Glob(glob) => matches!(self, Self::Glob(own) if own.matches(&glob.to_string())),
        }
    }

    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exact(wanted) => wanted == text,
            Self::Glob(glob) => glob.matches(text),
        }
    }
}

/// Every term must fit. With none, it is for all pods.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub namespace: Option<TextPattern>,
    pub namespace_labels: Vec<(String, TextPattern)>,
    pub service_account: Option<TextPattern>,
    pub pod_labels: Vec<(String, TextPattern)>,
    /// These four come only from flags.
    pub cgroup_uids: Option<Arc<BTreeSet<String>>>,
    pub static_pods: bool,
    pub host_network: bool,
    pub names_no_role: bool,
}

impl Selector {
    /// The keys of the pod labels that it reads.
    pub fn pod_label_keys(&self) -> impl Iterator<Item = &str> {
        self.pod_labels.iter().map(|(key, _)| key.as_str())
    }

    /// The one namespace that it is for, if there is just one.
    pub(super) fn one_namespace(&self) -> Option<&str> {
        match &self.namespace {
            Some(TextPattern::Exact(name)) => Some(name),
            _ => None,
        }
    }

    /// Whether it rests on something that a tenant chooses.
    pub(super) fn is_steerable(&self) -> bool {
        self.service_account.is_some() || !self.pod_labels.is_empty()
    }

    /// Whether each of its terms follows from one of `other`, so that it fits every pod which that does.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let name_follows = |own: &Option<TextPattern>, theirs: &Option<TextPattern>| {
            own.as_ref().is_none_or(|own| {
                theirs
                    .as_ref()
                    .map_or(own.matches_anything(), |theirs| own.covers(theirs))
            })
        };
        let labels_follow = |own: &[(String, TextPattern)], theirs: &[(String, TextPattern)]| {
            own.iter().all(|(key, value)| {
                theirs
                    .iter()
                    .any(|(their_key, their_value)| key == their_key && value.covers(their_value))
            })
        };
        name_follows(&self.namespace, &other.namespace)
            && name_follows(&self.service_account, &other.service_account)
            && labels_follow(&self.namespace_labels, &other.namespace_labels)
            && labels_follow(&self.pod_labels, &other.pod_labels)
            && (self.cgroup_uids.is_none() || self.cgroup_uids == other.cgroup_uids)
            && (!self.static_pods || other.static_pods)
            && (!self.host_network || other.host_network)
            && (!self.names_no_role || other.names_no_role)
    }

    /// False only if their names show that no pod fits both.
    pub(super) fn may_overlap(&self, other: &Self) -> bool {
        let may_both_fit =
            |own: &Option<TextPattern>, theirs: &Option<TextPattern>| match (own, theirs) {
                (Some(TextPattern::Exact(name)), Some(pattern))
                | (Some(pattern), Some(TextPattern::Exact(name))) => pattern.matches(name),
                _ => true,
            };
        may_both_fit(&self.namespace, &other.namespace)
            && may_both_fit(&self.service_account, &other.service_account)
    }

    /// By every term but the namespace's labels.
    pub(super) fn fits_pod(&self, pod: &Pod, names_a_role: impl FnOnce() -> bool) -> bool {
        let fits = |pattern: &Option<TextPattern>, text: &str| {
            pattern.as_ref().is_none_or(|pattern| pattern.matches(text))
        };
        fits(&self.namespace, &pod.namespace)
            && fits(&self.service_account, &pod.service_account)
            && has_labels(&self.pod_labels, |key| pod.labels.get(key))
            && (self.cgroup_uids.as_ref()).is_none_or(|uids| uids.contains(pod.cgroup_uid()))
            && (!self.static_pods || pod.mirror_of.is_some())
            && (!self.host_network || pod.host_network)
            && !(self.names_no_role && names_a_role())
    }

    /// `None` if that rests on labels which are not known.
    pub(super) fn fits_namespace(&self, labels: Option<&Texts>) -> Option<bool> {
        if self.namespace_labels.is_empty() {
            return Some(true);
        }
        labels.map(|labels| has_labels(&self.namespace_labels, |key| labels.get(key)))
    }
}

fn has_labels<'a>(
    wanted: &[(String, TextPattern)],
    label: impl Fn(&str) -> Option<&'a String>,
) -> bool {
    wanted
        .iter()
        .all(|(key, pattern)| label(key).is_some_and(|value| pattern.matches(value)))
}
