//! Access rules: the administrator's word on who gets what.
//!
//! Those with a name come from ConfigMaps, their `source`s, by way of `parse`. Flags such as `--exempt` and
//! `--default-role` become rules too. `matched` says what the rules that fit one pod add up to.

mod clashes;
mod editions;
mod in_force;
mod matched;
mod overlap;
mod parse;
mod salvage;
mod selector;
mod source;
mod template;
#[cfg(test)]
mod tests;
mod widening;
mod witness;

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use self::template::RuleTemplate;
pub use self::{
    editions::Edition,
    in_force::{MissingLabels, RulesInForce},
    matched::{Matched, MetadataAccess, SessionTerms},
    parse::InvalidRules,
    selector::{Selector, TextPattern},
    source::{RuleSource, RulesConfigMap, SourceRules},
    template::Unfilled,
    widening::widenings,
    witness::Witness,
};
use super::AllowList;
use crate::model::Narrowing;

/// What the pods that it matches get, or are denied.
#[derive(Default)]
pub struct AccessRule {
    pub name: RuleName,
    selector: Selector,
    deny: bool,
    exempt: bool,
    /// It is for an add-on, and yields to every other source of credentials.
    is_last_resort: bool,
    /// For a pod that names none.
    role: Option<RuleTemplate>,
    /// What a pod may name.
    allow: Vec<RuleTemplate>,
    metadata: Option<AllowList>,
    session: SessionRule,
}

#[derive(Default)]
struct SessionRule {
    duration: Option<Duration>,
    tags: Vec<(String, RuleTemplate)>,
    transitive_tags: Option<Vec<String>>,
    narrowing: Option<Narrowing>,
}

/// Where a rule comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuleName {
    Named(String),
    /// As it was typed.
    Flag(String),
}

impl Default for RuleName {
    fn default() -> Self {
        Self::Flag(String::new())
    }
}

impl RuleName {
    /// The ConfigMap of a rule that is not the chart's.
    pub fn other_source(&self) -> Option<&str> {
        Some(self.named()?.split_once('/')?.0)
    }

    /// `None` for a flag.
    pub fn named(&self) -> Option<&str> {
        match self {
            Self::Named(name) => Some(name),
            Self::Flag(_) => None,
        }
    }
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "the rule {name}"),
            Self::Flag(flag) => f.write_str(flag),
        }
    }
}

impl AccessRule {
    /// For a flag that exempts these pods.
    pub fn exempting(flag: String, selector: Selector) -> Arc<Self> {
        Arc::new(Self {
            name: RuleName::Flag(flag),
            selector,
            exempt: true,
            ..Self::default()
        })
    }

    /// For a preset, which exempts those of these pods that would otherwise have no credentials.
    pub fn last_resort(name: RuleName, selector: Selector) -> Arc<Self> {
        Arc::new(Self {
            name,
            selector,
            exempt: true,
            is_last_resort: true,
            ..Self::default()
        })
    }

    /// For the `flag` that gives a role to every pod that names none.
    pub fn default_role(flag: &str, role: &str) -> Arc<Self> {
        let role = Some(RuleTemplate::text(role));
        Arc::new(Self {
            name: RuleName::Flag(flag.into()),
            role,
            ..Self::default()
        })
    }

    /// For the flags that open metadata to every pod.
    pub fn metadata_for_all(list: AllowList) -> Arc<Self> {
        Self::opening(
            RuleName::Flag("--allow-metadata".into()),
            Selector::default(),
            list,
        )
    }

    /// For a flag that opens metadata to these pods.
    pub fn opening(name: RuleName, selector: Selector, list: AllowList) -> Arc<Self> {
        Arc::new(Self {
            name,
            selector,
            metadata: Some(list),
            ..Self::default()
        })
    }

    /// Whether a pod of any namespace may name any role by it.
    pub fn allows_any_role_everywhere(&self) -> bool {
        let Selector {
            namespace,
            namespace_labels,
            ..
        } = &self.selector;
        namespace
            .as_ref()
            .is_some_and(TextPattern::matches_anything)
            && namespace_labels.is_empty()
            && self.allow.iter().any(RuleTemplate::is_only_wildcard)
    }

    /// The keys of the pod labels that it reads.
    pub fn pod_label_keys(&self) -> Vec<&str> {
        self.selector.pod_label_keys().collect()
    }

    /// The keys of the namespace labels that it reads.
    pub fn namespace_label_keys(&self) -> Vec<&str> {
        let matched = self.selector.namespace_labels.iter();
        let filled_in = self.templates().flat_map(RuleTemplate::label_keys);
        matched
            .map(|(key, _)| key.as_str())
            .chain(filled_in)
            .collect()
    }

    fn templates(&self) -> impl Iterator<Item = &RuleTemplate> {
        let tags = self.session.tags.iter().map(|(_, value)| value);
        self.role.iter().chain(&self.allow).chain(tags)
    }
}

/// One version of the named rules, in their order.
#[derive(Default)]
pub struct AccessRules {
    /// As it was read, for the checkpoint.
    pub text: String,
    rules: Vec<Arc<AccessRule>>,
    /// The places of the rules for one namespace, so that thousands of them cost a pod nothing.
    by_namespace: HashMap<String, Vec<usize>>,
    for_many: Vec<usize>,
}

impl AccessRules {
    fn new(text: String, rules: Vec<AccessRule>) -> Self {
        let mut all = Self {
            text,
            ..Self::default()
        };
        for (place, rule) in rules.into_iter().enumerate() {
            match rule.selector.one_namespace() {
                Some(name) => all.by_namespace.entry(name.into()).or_default().push(place),
                _ => all.for_many.push(place),
            }
            all.rules.push(Arc::new(rule));
        }
        all
    }

    fn give_roles(&self) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.role.is_some() || !rule.allow.is_empty())
    }

    /// Those that could match a pod of this namespace, in order.
    fn for_namespace(&self, name: &str) -> impl Iterator<Item = &Arc<AccessRule>> {
        let own = self.by_namespace.get(name).into_iter().flatten();
        let mut places: Vec<_> = own.chain(&self.for_many).copied().collect();
        places.sort_unstable();
        places.into_iter().map(|place| &self.rules[place])
    }
}
