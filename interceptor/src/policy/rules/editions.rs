//! Which sources' newest rules can be used. Each fails alone, and of two that clash the later edit does.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::anyhow;

use super::{
    AccessRules, InvalidRules, RuleSource, RulesConfigMap, RulesInForce, SourceRules, clashes,
    salvage,
};
use crate::model::Texts;

/// What one source says now.
#[derive(Clone)]
pub struct Edition<'a> {
    pub source: RuleSource,
    /// Its ConfigMap's.
    pub data: &'a Texts,
    pub version: u64,
}

impl Edition<'_> {
    /// Its valid denials, under whatever key they stand.
    pub fn denials(&self) -> SourceRules {
        let mut all = SourceRules::default();
        for text in self.data.values() {
            all.merge(SourceRules::denials_in(&self.source, text, self.version));
        }
        all
    }

    /// Rules under another key are a mistake, since they would pass for being in force.
    fn text(&self) -> Result<&str, InvalidRules> {
        const KEY: &str = RulesConfigMap::KEY;
        let mut others = self.data.iter().filter(|(key, _)| *key != KEY);
        let stray = others.find(|(_, text)| salvage::has_rules(text));
        let text = match (stray, self.data.get(KEY)) {
            (Some((key, _)), _) => Err(anyhow!(
                "it has rules under the key {key}: move them to {KEY}"
            )),
            (None, None) => Err(anyhow!("it has no key {KEY}")),
            (None, Some(text)) => Ok(text.as_str()),
        };
        text.map_err(InvalidRules)
    }
}

/// Whether an edition can be used.
pub type Verdict = Result<Arc<AccessRules>, InvalidRules>;

type BySource<'a> = BTreeMap<&'a RuleSource, Arc<AccessRules>>;

impl RulesInForce {
    /// Parses `text`, unless it is that of the source's usable rules.
    pub fn read(&self, source: &RuleSource, text: &str) -> Verdict {
        match self.usable(source) {
            Some(same) if same.text == text => Ok(same.clone()),
            _ => AccessRules::parse_from(source, text).map(Arc::new),
        }
    }

    /// A verdict on each of the `editions`, which are those of all the sources there are.
    pub fn judge(&self, editions: &[Edition]) -> Vec<Verdict> {
        let read = |edition: &Edition| self.read(&edition.source, edition.text()?);
        let mut verdicts: Vec<_> = editions.iter().map(read).collect();
        let sources = editions.iter().map(|edition| &edition.source);
        let mut standing: BySource = sources
            .chain([&RuleSource::Chart])
            .filter_map(|source| Some((source, self.usable(source)?.clone())))
            .collect();

        let is_new = |source, rules| {
            standing
                .get(source)
                .is_none_or(|old| !Arc::ptr_eq(old, rules))
        };
        let mut new: Vec<_> = (editions.iter().zip(&verdicts).enumerate())
            .filter_map(|(place, (edition, verdict))| {
                Some((place, edition, verdict.as_ref().ok()?))
            })
            .filter(|(_, edition, rules)| is_new(&edition.source, rules))
            .map(|(place, edition, rules)| (place, edition, rules.clone()))
            .collect();
        let all_new = new
            .iter()
            .map(|(_, edition, rules)| (&edition.source, rules.clone()));
        if new.is_empty() || add(&standing, all_new).is_ok() {
            return verdicts;
        }

        // Without the chart's rules no pod has a role, so their first version yields to nothing.
        let is_needed =
            |edition: &Edition| edition.source == RuleSource::Chart && !self.are_usable();
        new.sort_by_key(|(_, edition, _)| (!is_needed(edition), edition.version));
        // One edit may make room for an earlier one, so each success starts again from the earliest.
        let mut next = 0;
        while let Some((place, edition, rules)) = new.get(next) {
            match add(&standing, [(&edition.source, rules.clone())]) {
                Ok(all) => {
                    standing = all;
                    verdicts[*place] = Ok(rules.clone());
                    new.remove(next);
                    next = 0;
                }
                Err(clash) => {
                    verdicts[*place] = Err(clash);
                    next += 1;
                }
            }
        }
        verdicts
    }
}

/// The `standing` rules with these in place of their sources' earlier ones, unless any two then clash.
fn add<'a>(
    standing: &BySource<'a>,
    new: impl IntoIterator<Item = (&'a RuleSource, Arc<AccessRules>)>,
) -> Result<BySource<'a>, InvalidRules> {
    let mut all = standing.clone();
    all.extend(new);
    let giving_roles: Vec<_> = all.values().filter(|rules| rules.give_roles()).collect();
    // Each source has been checked against itself.
    if giving_roles.len() > 1 {
        let rules = giving_roles.into_iter().flat_map(|rules| &rules.rules);
        clashes::check(rules.map(Arc::as_ref))?;
    }
    Ok(all)
}
