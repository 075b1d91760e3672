//! What one reading of the sources is to change: some of it at once, and the rest after a list.

use crate::{
    cluster::config_map::Reading,
    formats::revocation::Revocation,
    policy::{Edition, RuleSource, RulesConfigMap, RulesInForce, SourceRules},
};

/// The two stages of one reading, and what is wrong with it.
#[derive(Default)]
pub struct Update {
    /// Every valid denial, and the usable sources that read no new label.
    pub at_once: RulesInForce,
    /// The same with every usable source.
    pub whole: RulesInForce,
    /// The sources that `at_once` holds back, with their versions.
    pub waiting: Vec<(RuleSource, u64)>,
    /// One for each source that cannot be used.
    pub faults: Vec<String>,
    pub revocations: Vec<Revocation>,
}

impl Update {
    /// Works it out against the rules that are `in_force`.
    pub fn of(reading: &Reading, chart: &RulesConfigMap, in_force: &RulesInForce) -> Self {
        let mut update = Self::default();

        if !reading.found.contains_key(&chart.name) {
            update.refuse(chart, &chart.name, "it does not exist");
        }
        let editions = reading.found.iter().map(|(name, found)| Edition {
            source: chart.source_called(name),
            data: &found.object.data,
            version: found.version,
        });
        let editions = Vec::from_iter(editions);
        for (edition, verdict) in editions.iter().zip(in_force.judge(&editions)) {
            let name = chart.name_of(&edition.source);
            let rules = match verdict {
                Ok(usable) => {
                    let found = &reading.found[name].object;
                    update.revocations.extend(Revocation::of(
                        name,
                        &found.annotations,
                        found.created,
                    ));
                    SourceRules::of(usable, edition.version)
                }
                Err(why) => {
                    update.refuse(chart, name, why);
                    edition.denials()
                }
            };
            update.whole.sources.insert(edition.source.clone(), rules);
        }
        update.whole.complete_at = reading.version;

        update.at_once = update.whole.clone();
        // No role is given yet, and none must be before every denial can find its pods.
        let all_wait = !in_force.are_usable() && !update.whole.missing_labels(in_force).is_empty();
        for edition in &editions {
            let rules = &update.whole.sources[&edition.source];
            let alone = RulesInForce::of_one(edition.source.clone(), rules.clone());
            if rules.usable().is_some() && (all_wait || !alone.missing_labels(in_force).is_empty())
            {
                update
                    .at_once
                    .sources
                    .insert(edition.source.clone(), edition.denials());
                update
                    .waiting
                    .push((edition.source.clone(), edition.version));
            }
        }
        update
    }

    fn refuse(&mut self, chart: &RulesConfigMap, name: &str, why: impl std::fmt::Display) {
        let namespace = &chart.namespace;
        self.faults.push(format!(
            "the rules in the ConfigMap {namespace}/{name} cannot be used: {why}"
        ));
    }
}
