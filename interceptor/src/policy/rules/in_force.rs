//! The named rules that a daemon applies, from all of their sources.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use super::{AccessRule, AccessRules, RuleSource, SourceRules};

/// The default has no usable rules, and so gives no role.
#[derive(Clone, Default)]
pub struct RulesInForce {
    pub sources: BTreeMap<RuleSource, SourceRules>,
    /// The cluster's version at which there was no other source. Zero if it is not known.
    pub complete_at: u64,
}

/// The keys that new rules read, and that objects may lack until they are listed again.
pub struct MissingLabels {
    pub pods: BTreeSet<String>,
    pub namespaces: BTreeSet<String>,
}

impl MissingLabels {
    /// Whether the rules can apply at once.
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.namespaces.is_empty()
    }
}

impl RulesInForce {
    /// For a daemon or a command that is given no named rules.
    pub fn none() -> &'static Self {
        static NONE: LazyLock<RulesInForce> = LazyLock::new(|| RulesInForce::of(Arc::default(), 0));
        &NONE
    }

    /// One usable version of the chart's.
    pub fn of(rules: Arc<AccessRules>, version: u64) -> Self {
        Self::of_one(RuleSource::Chart, SourceRules::of(rules, version))
    }

    /// It says nothing of other sources.
    pub fn of_one(source: RuleSource, rules: SourceRules) -> Self {
        Self {
            sources: [(source, rules)].into(),
            complete_at: 0,
        }
    }

    /// Whether roles can be given, which needs a usable version of the chart's rules.
    pub fn are_usable(&self) -> bool {
        self.usable(&RuleSource::Chart).is_some()
    }

    /// The last version of that source that could be used whole.
    pub fn usable(&self, source: &RuleSource) -> Option<&Arc<AccessRules>> {
        Some(&self.sources.get(source)?.usable()?.object)
    }

    /// The highest version of any part.
    pub fn newest(&self) -> Option<u64> {
        let of_sources = self.sources.values().filter_map(SourceRules::newest);
        of_sources
            .max()
            .max(Some(self.complete_at).filter(|&version| version > 0))
    }

    /// Takes what is newer in `other`. The later of the two says which sources there are.
    pub fn merge(&mut self, mut other: Self) {
        let (later, earlier) = if other.complete_at >= self.complete_at {
            (&other.sources, &mut self.sources)
        } else {
            (&self.sources, &mut other.sources)
        };
        // The chart's rules outlast their ConfigMap, since without them no pod would have a role.
        earlier.retain(|source, _| *source == RuleSource::Chart || later.contains_key(source));
        for (source, rules) in other.sources {
            self.sources.entry(source).or_default().merge(rules);
        }
        self.complete_at = self.complete_at.max(other.complete_at);
    }

    /// Keeps the same rules, as older than any to come. Versions go back when etcd is restored.
    pub fn rewind(&mut self) {
        self.sources.values_mut().for_each(SourceRules::rewind);
        self.complete_at = 0;
    }

    /// Whether both say the same of every pod, whatever their versions.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        self.texts().eq(other.texts())
    }

    /// Only the labels that rules read are kept, so objects are sure to have just those that the
    /// usable rules `before` read.
    pub fn missing_labels(&self, before: &Self) -> MissingLabels {
        let missing = |keys_of: fn(&AccessRule) -> Vec<&str>| {
            let usable = before.sources.values().flat_map(SourceRules::usable_rules);
            let kept: BTreeSet<_> = usable.flat_map(|rule| keys_of(rule)).collect();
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

    /// Every rule, source by source.
    pub fn all(&self) -> impl Iterator<Item = &AccessRule> {
        let sources = self.sources.values();
        let all = sources.flat_map(|rules| rules.denials().chain(rules.usable_rules()));
        all.map(Arc::as_ref)
    }

    /// Those that could match a pod of this namespace, in order.
    pub(super) fn for_namespace(&self, name: &str) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.sources.values().flat_map(move |rules| {
            let usable = rules.usable().into_iter();
            rules
                .denials()
                .chain(usable.flat_map(move |usable| usable.object.for_namespace(name)))
        })
    }

    fn texts(&self) -> impl Iterator<Item = impl PartialEq> {
        self.sources
            .iter()
            .map(|(source, rules)| (source, rules.texts()))
    }
}
