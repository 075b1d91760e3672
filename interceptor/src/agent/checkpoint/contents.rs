//! From the roster to a checkpoint, and back.

use std::{mem, sync::Arc};

use tracing::info;

use crate::{
    broker::{Lease, Roster, StoredFacts},
    formats::checkpoint::{Checkpoint, VERSION},
    model::{Request, Session},
    policy::RulesInForce,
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
    let version = checkpoint.rules_version;
    let of_text = |text: &String| match in_force.read(text) {
        Ok(usable) => RulesInForce::of(usable, version),
        // Another release may have taken what this one refuses.
        Err(_) => RulesInForce::denials_in(text, version),
    };
    let mut rules = checkpoint.rules.as_ref().map(of_text).unwrap_or_default();
    if version == 0
        && let (Some(stored), Some(ours)) = (&checkpoint.rules, in_force.usable())
        && ours.object.text != *stored
    {
        // With no version they may be newer than ours, so their denials hold until a list tells.
        rules.merge(RulesInForce::denials_in(stored, u64::MAX));
    }
    for (text, &version) in &checkpoint.denials {
        rules.merge(RulesInForce::denials_in(text, version));
    }
    rules
}

/// The roster's part of a checkpoint.
pub fn snapshot(roster: &Roster) -> Checkpoint {
    let facts = roster.facts_to_store();
    let usable = facts.rules.usable();
    let usable = usable.filter(|_| roster.policy.rules_config_map.is_some());
    let denials = facts.rules.newer_denials();
    let stored = |lease: Lease| {
        let session = Session::clone(&*lease.session()?);
        Some((Request::clone(lease.request()).into(), session.into()))
    };
    let leases = roster.cache.leases().into_iter();
    Checkpoint {
        version: VERSION,
        rules: usable.map(|rules| rules.object.text.clone()),
        rules_version: usable.map_or(0, |rules| rules.version),
        denials: denials
            .map(|(text, version)| (text.clone(), version))
            .collect(),
        namespaces: converted(facts.namespaces),
        pods: converted(facts.pods),
        sessions: leases.filter_map(stored).collect(),
        ..Checkpoint::default()
    }
}

fn converted<From: Into<To>, To>(all: Vec<From>) -> Vec<To> {
    all.into_iter().map(Into::into).collect()
}
