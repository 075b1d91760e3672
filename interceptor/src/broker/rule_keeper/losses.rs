//! Tells the pods, the log and the metrics what a change of rules has done to running pods.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::{
    broker::{Entry, Roster},
    cluster::Events,
    policy::{Decision, Facts, OwnDecision, RulesInForce},
    support::metrics::Gauges,
};

/// How long a loss shows in the metrics. It is many scrapes, and time for an alert to be seen.
const MEMORY: Duration = Duration::from_mins(15);

/// The roles that changes of rules have lately taken.
pub struct RuleLosses {
    roster: Arc<Roster>,
    pub events: Events,
    /// When, and by which rule, for each pod.
    recent: Mutex<Vec<(Instant, String)>>,
}

impl RuleLosses {
    pub fn new(roster: Arc<Roster>, events: Events) -> Self {
        Self {
            roster,
            events,
            recent: Mutex::default(),
        }
    }

    /// Runs the `change`, and reports each role that it takes and each denial that it lifts.
    pub async fn caused_by(&self, change: impl Future<Output = ()>) {
        let before = self.roster.rules();
        let mut served = self.roster.running_here();
        served.retain(|entry| entry.is_served() || entry.exemption().is_some());
        change.await;
        if self.roster.rules().says_the_same_as(&before) {
            return;
        }
        for entry in served {
            if let Some(rule) = self.report_loss(&entry, &before) {
                self.recent().push((Instant::now(), rule));
            }
        }
        for entry in self.roster.running_here() {
            self.report_lifted_denial(&entry, &before);
        }
    }

    /// Adds its metric.
    pub fn measure(&self, gauges: &mut Gauges) {
        let recent = self.recent();
        let mut by_rule = BTreeMap::<&str, u64>::new();
        for (_, rule) in recent.iter() {
            *by_rule.entry(rule).or_default() += 1;
        }
        gauges.each(
            "rule_losses",
            "Running pods whose role a change of rules has lately taken",
            "rule",
            by_rule,
        );
    }

    fn recent(&self) -> parking_lot::MutexGuard<'_, Vec<(Instant, String)>> {
        let mut recent = self.recent.lock();
        recent.retain(|(at, _)| at.elapsed() < MEMORY);
        recent
    }

    /// An upgrade that forgets its values lifts every denial, and nothing else would show it.
    fn report_lifted_denial(&self, entry: &Entry, before: &RulesInForce) {
        let Self { roster, events, .. } = self;
        let lifted = roster.with_facts(&entry.pod, |facts| {
            let earlier = Facts {
                rules: before,
                ..facts
            };
            let rule = roster.policy.matched(earlier).denial()?;
            let is_still_denied = roster.policy.matched(facts).denial().is_some();
            (!is_still_denied).then(|| rule.to_string())
        });
        if let Some(rule) = lifted {
            let message = format!("the rules have changed, and {rule} no longer denies the pod");
            warn!(pod = entry.pod.title(), "{message}");
            events.warn(&entry.pod, "DenialLifted", &message);
        }
    }

    /// Returns the rule to blame, if the pod has lost a role that it had under the rules `before`.
    fn report_loss(&self, entry: &Entry, before: &RulesInForce) -> Option<String> {
        let roster = &self.roster;
        let (rule, what) = roster.with_facts(&entry.pod, |facts| {
            let earlier = roster.policy.own_decisions(Facts {
                rules: before,
                ..facts
            });
            let now = roster.policy.own_decisions(facts);
            let counterpart = |then: &OwnDecision| {
                now.iter()
                    .find(|now| now.container == then.container)
                    .or(now.first())
            };
            let (then, now) = earlier.iter().find_map(|then| {
                Some((then, counterpart(then).filter(|now| then.loses_role(now))?))
            })?;
            // A rule that is gone is the cause, and not the one that has come to light under it.
            let matched = roster.policy.matched(facts);
            let removed = then
                .rule
                .as_ref()
                .filter(|rule| !matched.names().any(|name| name == *rule));
            let (rule, what) = match &now.decision {
                Decision::Refused(refusal) => {
                    (now.rule.as_ref().or(then.rule.as_ref()), refusal.cause())
                }
                decision => (
                    removed.or(now.rule.as_ref()).or(then.rule.as_ref()),
                    format!("its role is now {decision}"),
                ),
            };
            Some((rule?.clone(), what))
        })?;
        let message = format!("a change to the rule {rule} has taken the pod's role: {what}");
        warn!(pod = entry.pod.title(), rule, "{message}");
        self.events.warn(&entry.pod, "RoleWithdrawn", &message);
        Some(rule)
    }
}
