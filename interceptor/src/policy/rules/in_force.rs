//! The named rules that a daemon applies: the last usable version, and the denials of every newer one.
//!
//! A denial only takes away, so it need not wait for the rules beside it. Only newer usable rules lift it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use super::{
    AccessRule, AccessRules,
    parse::{self, InvalidRules},
};
use crate::model::Versioned;

/// Versions are those of the ConfigMap. The default has no usable rules, and so gives no role.
#[derive(Clone, Default)]
pub struct RulesInForce {
    usable: Option<Versioned<Arc<AccessRules>>>,
    /// By their text, which is a JSON list of that one rule.
    newer_denials: BTreeMap<String, Versioned<Arc<AccessRule>>>,
}

/// The keys that new rules read, and that objects may lack until they are listed again.
pub struct MissingLabels {
    pub pods: BTreeSet<String>,
    pub namespaces: BTreeSet<String>,
}

impl RulesInForce {
    /// For a daemon or a command that is given no named rules.
    pub fn none() -> &'static Self {
        static NONE: LazyLock<RulesInForce> = LazyLock::new(|| RulesInForce::of(Arc::default(), 0));
        &NONE
    }

    /// One usable version, whole.
    pub fn of(rules: Arc<AccessRules>, version: u64) -> Self {
        Self {
            usable: Some(Versioned {
                object: rules,
                version,
            }),
            ..Self::default()
        }
    }

    /// Only the valid denials of one version, whatever else its `text` holds.
    pub fn denials_in(text: &str, version: u64) -> Self {
        let versioned = |(text, rule)| {
            let object = Arc::new(rule);
            (text, Versioned { object, version })
        };
        Self {
            usable: None,
            newer_denials: parse::denials(text).into_iter().map(versioned).collect(),
        }
    }

    /// Parses `text`, unless it is that of the usable rules.
    pub fn read(&self, text: &str) -> Result<Arc<AccessRules>, InvalidRules> {
        match &self.usable {
            Some(same) if same.object.text == text => Ok(same.object.clone()),
            _ => AccessRules::parse(text).map(Arc::new),
        }
    }

    /// The last version that could be used whole.
    pub fn usable(&self) -> Option<&Versioned<Arc<AccessRules>>> {
        self.usable.as_ref()
    }

    /// A text from which [`Self::denials_in`] reads each again, with its version.
    pub fn newer_denials(&self) -> impl Iterator<Item = (&String, u64)> {
        let denials = self.newer_denials.iter();
        denials.map(|(text, denial)| (text, denial.version))
    }

    /// The highest version of any part.
    pub fn newest(&self) -> Option<u64> {
        let of_denials = self.newer_denials().map(|(_, version)| version);
        of_denials.max().max(self.usable_version())
    }

    /// Takes what is newer in `other`. The order in which versions arrive makes no difference.
    pub fn merge(&mut self, other: Self) {
        if other.usable_version() >= self.usable_version() {
            self.usable = other.usable;
        }
        for (text, denial) in other.newer_denials {
            let kept = self.newer_denials.entry(text).or_insert(denial.clone());
            kept.version = kept.version.max(denial.version);
        }
        let usable = self.usable_version();
        self.newer_denials
            .retain(|_, denial| Some(denial.version) > usable);
    }

    /// Keeps the same rules, as older than any to come. Versions go back when etcd is restored.
    pub fn rewind(&mut self) {
        if let Some(usable) = &mut self.usable {
            usable.version = 0;
        }
        // They stay newer than the usable rules.
        for denial in self.newer_denials.values_mut() {
            denial.version = 1;
        }
    }

    /// Whether both say the same of every pod, whatever their versions.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        self.usable_text() == other.usable_text()
            && self.newer_denials.keys().eq(other.newer_denials.keys())
    }

    /// Only the labels that rules read are kept, so objects are sure to have just those that the
    /// usable rules `before` read.
    pub fn missing_labels(&self, before: &Self) -> MissingLabels {
        let missing = |keys_of: fn(&AccessRule) -> Vec<&str>| {
            let kept: BTreeSet<_> = before.usable_rules().flat_map(keys_of).collect();
            let read = self.all().flat_map(keys_of);
            read.filter(|key| !kept.contains(key))
                .map(String::from)
                .collect()
        };
        MissingLabels {
            pods: missing(AccessRule::pod_label_keys),
            namespaces: missing(AccessRule::namespace_label_keys),
        }
    }

    /// Every rule, in no order that matters.
    pub fn all(&self) -> impl Iterator<Item = &AccessRule> {
        self.denials().map(Arc::as_ref).chain(self.usable_rules())
    }

    /// Those that could match a pod of this namespace, in order.
    pub(super) fn for_namespace(&self, name: &str) -> impl Iterator<Item = &Arc<AccessRule>> {
        let usable = self.usable.iter();
        let usable = usable.flat_map(move |rules| rules.object.for_namespace(name));
        self.denials().chain(usable)
    }

    fn denials(&self) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.newer_denials.values().map(|denial| &denial.object)
    }

    fn usable_rules(&self) -> impl Iterator<Item = &AccessRule> {
        let rules = self.usable.iter().flat_map(|rules| &rules.object.rules);
        rules.map(Arc::as_ref)
    }

    fn usable_version(&self) -> Option<u64> {
        Some(self.usable.as_ref()?.version)
    }

    fn usable_text(&self) -> Option<&str> {
        Some(&self.usable.as_ref()?.object.text)
    }
}
