//! From the roster to a checkpoint, and back.

use std::{mem, sync::Arc};

use tracing::info;

use crate::{
    broker::{Lease, Roster, StoredFacts},
    formats::checkpoint::{Checkpoint, StoredRules, VERSION},
    model::{Request, Session},
    policy::{RuleSource, RulesInForce, SourceRules},
};

/// What has come of restoring a checkpoint.
pub struct Restored {
    /// Keep them until their pods can be decided about. A session survives only if it is still granted.
    pub sessions: Vec<Lease>,
    /// Whether it had a fact that the roster had not heard of.
    pub was_newer: bool,
}

/// Moves the checkpoint's facts and sessions into the roster. Today's policy decides anew.
pub async fn restore(checkpoint: &mut Checkpoint, roster: &Roster) -> Restored {
    let (pods, sessions) = (checkpoint.pods.len(), checkpoint.sessions.len());
    if pods > 0 {
        info!(pods, sessions, "read the checkpoint");
    }
    let sessions = checkpoint.sessions.drain(..).map(|(request, session)| {
        let request = Arc::new(request.into());
        roster.cache.restore(&request, session.into())
    });
    let sessions = sessions.collect();
    let facts = StoredFacts {
        rules: match roster.policy.rules_config_map {
            Some(_) => rules_of(checkpoint, &roster.rules()),
            None => RulesInForce::default(),
        },
        namespaces: converted(mem::take(&mut checkpoint.namespaces)),
        pods: converted(mem::take(&mut checkpoint.pods)),
    };
    Restored {
        sessions,
        was_newer: roster.on_checkpoint(facts).await,
    }
}

fn rules_of(checkpoint: &Checkpoint, in_force: &RulesInForce) -> RulesInForce {
    let others = checkpoint.sources.iter();
    let others = others.map(|(name, stored)| (RuleSource::Other(name.clone()), stored));
    let sources = others
        .chain([(RuleSource::Chart, &checkpoint.chart)])
        .map(|(source, stored)| {
            let rules = of_source(&source, stored, in_force);
            (source, rules)
        });
    RulesInForce {
        sources: sources.collect(),
        complete_at: checkpoint.sources_version,
    }
}

fn of_source(source: &RuleSource, stored: &StoredRules, in_force: &RulesInForce) -> SourceRules {
    let denials_in = |text, version| SourceRules::denials_in(source, text, version);
    let version = stored.rules_version;
    let mut rules = SourceRules::default();
    if let Some(text) = &stored.rules {
        rules = match in_force.read(source, text) {
            Ok(usable) => SourceRules::of(usable, version),
            // Another release may have taken what this one refuses.
            Err(_) => denials_in(text, version),
        };
        if version == 0
            && in_force
                .usable(source)
                .is_some_and(|ours| ours.text != *text)
        {
            // With no version they may be newer than ours, so their denials hold until a list tells.
            rules.merge(denials_in(text, u64::MAX));
        }
    }
    for (text, &version) in &stored.denials {
        rules.merge(denials_in(text, version));
    }
    rules
}

fn to_store(rules: &SourceRules) -> StoredRules {
    let denials = rules.newer_denials();
    StoredRules {
        rules: rules.usable().map(|usable| usable.object.text.clone()),
        rules_version: rules.usable_version().unwrap_or_default(),
        denials: denials
            .map(|(text, version)| (text.clone(), version))
            .collect(),
    }
}

/// The roster's part of a checkpoint.
pub fn snapshot(roster: &Roster) -> Checkpoint {
    let facts = roster.facts_to_store();
    let chart = facts.rules.sources.get(&RuleSource::Chart);
    let chart = chart.filter(|_| roster.policy.rules_config_map.is_some());
    let others = facts
        .rules
        .sources
        .iter()
        .filter_map(|(source, rules)| match source {
            RuleSource::Chart => None,
            RuleSource::Other(name) => Some((name.clone(), to_store(rules))),
        });
    let stored = |lease: Lease| {
        let session = Session::clone(&*lease.session()?);
        Some((Request::clone(lease.request()).into(), session.into()))
    };
    let leases = roster.cache.leases().into_iter();
    Checkpoint {
        version: VERSION,
        chart: chart.map(to_store).unwrap_or_default(),
        sources: others.collect(),
        sources_version: facts.rules.complete_at,
        namespaces: converted(facts.namespaces),
        pods: converted(facts.pods),
        sessions: leases.filter_map(stored).collect(),
        ..Checkpoint::default()
    }
}

fn converted<From: Into<To>, To>(all: Vec<From>) -> Vec<To> {
    all.into_iter().map(Into::into).collect()
}
