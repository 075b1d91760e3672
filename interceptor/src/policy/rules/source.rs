//! One ConfigMap of rules: its last usable version, and the denials of every newer one.
//!
//! A denial only takes away, so it need not wait for the rules beside it. Only newer usable rules lift it.

use std::{collections::BTreeMap, sync::Arc};

use super::{AccessRule, AccessRules, salvage};
use crate::model::{Pod, Versioned};

/// The chart's ConfigMap of rules, which it calls `RELEASE-rules`.
#[derive(Clone, PartialEq, Debug)]
pub struct RulesConfigMap {
    pub namespace: String,
    pub name: String,
}

impl RulesConfigMap {
    /// The key of the rules in its data, and in that of every other source.
    pub const KEY: &str = "rules.yaml";
    /// With the release's name for its value, it makes a ConfigMap of this namespace a source.
    pub const LABEL: &str = "interceptor/rules";

    /// That of the release with this name.
    pub fn of_release(namespace: &str, release: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: format!("{release}-rules"),
        }
    }

    /// The name that the release's agents have.
    pub fn release(&self) -> &str {
        self.name.strip_suffix("-rules").unwrap_or(&self.name)
    }

    /// The label selector for all of the release's sources.
    pub fn selector(&self) -> String {
        format!("{}={}", Self::LABEL, self.release())
    }

    /// The source that the ConfigMap of this name is.
    pub fn source_called(&self, name: &str) -> RuleSource {
        if name == self.name {
            RuleSource::Chart
        } else {
            RuleSource::Other(name.into())
        }
    }

    /// The name of that source's ConfigMap.
    pub fn name_of<'a>(&'a self, source: &'a RuleSource) -> &'a str {
        match source {
            RuleSource::Chart => &self.name,
            RuleSource::Other(name) => name,
        }
    }

    /// Whether the pod is an agent or a server of this release.
    pub(super) fn is_own(&self, pod: &Pod) -> bool {
        let component = pod.service_account.strip_prefix(self.release());
        pod.namespace == self.namespace && matches!(component, Some("" | "-server"))
    }
}

/// Where named rules are written. They apply in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleSource {
    Chart,
    /// A team's, a tool's or a revocation, by its ConfigMap's name.
    Other(String),
}

impl RuleSource {
    /// What a rule of this source is called everywhere else. No name holds a slash.
    pub(super) fn qualify(&self, name: &str) -> String {
        match self {
            Self::Chart => name.into(),
            Self::Other(config_map) => format!("{config_map}/{name}"),
        }
    }
}

/// What is in force of one source. Versions are those of its ConfigMap.
#[derive(Clone, Default)]
pub struct SourceRules {
    usable: Option<Versioned<Arc<AccessRules>>>,
    /// By their text, which is a JSON list of that one rule.
    newer_denials: BTreeMap<String, Versioned<Arc<AccessRule>>>,
}

impl SourceRules {
    /// One usable version, whole.
    pub fn of(object: Arc<AccessRules>, version: u64) -> Self {
        Self {
            usable: Some(Versioned { object, version }),
            ..Self::default()
        }
    }

    /// Only the valid denials of one version, whatever else its `text` holds.
    pub fn denials_in(source: &RuleSource, text: &str, version: u64) -> Self {
        let versioned = |(text, rule)| {
            let object = Arc::new(rule);
            (text, Versioned { object, version })
        };
        Self {
            usable: None,
            newer_denials: salvage::denials(source, text)
                .into_iter()
                .map(versioned)
                .collect(),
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

    /// The version of [`Self::usable`].
    pub fn usable_version(&self) -> Option<u64> {
        Some(self.usable.as_ref()?.version)
    }

    /// The highest version of any part.
    pub(super) fn newest(&self) -> Option<u64> {
        let of_denials = self.newer_denials().map(|(_, version)| version);
        of_denials.max().max(self.usable_version())
    }

    pub(super) fn rewind(&mut self) {
        if let Some(usable) = &mut self.usable {
            usable.version = 0;
        }
        // They stay newer than the usable rules.
        for denial in self.newer_denials.values_mut() {
            denial.version = 1;
        }
    }

    /// All that it says, without its versions.
    pub(super) fn texts(&self) -> (Option<&String>, Vec<&String>) {
        let usable = self.usable.as_ref().map(|usable| &usable.object.text);
        (usable, self.newer_denials.keys().collect())
    }

    pub(super) fn denials(&self) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.newer_denials.values().map(|denial| &denial.object)
    }

    pub(super) fn usable_rules(&self) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.usable.iter().flat_map(|rules| &rules.object.rules)
    }
}
