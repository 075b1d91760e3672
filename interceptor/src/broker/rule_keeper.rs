//! Keeps the roster's access rules as the ConfigMap has them, or else as they last were good.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch, time::Instant};
use tracing::{info, warn};

use super::{Entry, Roster};
use crate::{
    cluster::{
        Api, Events, Watch,
        config_map::{self, ConfigMap},
    },
    formats::{readiness::Outstanding, report::RulesHealth},
    model::Texts,
    policy::{AccessRules, Facts, Holding, RuleBook, Stale, Standing},
    support::metrics::Gauges,
};

/// How long a loss shows in the metrics. It is many scrapes, and time for an alert to be seen.
const LOSS_MEMORY: Duration = Duration::from_mins(15);

/// What a keeper works with.
pub struct RuleKeeperParts {
    pub roster: Arc<Roster>,
    pub pods: Arc<Watch>,
    pub namespaces: Arc<Watch>,
    pub events: Events,
    /// The UID of this daemon's own pod, which gets the Events about the rules themselves.
    pub instance: String,
}

/// One for each daemon. It does nothing if the daemon is to have no named rules.
pub struct RuleKeeper {
    parts: RuleKeeperParts,
    watch: std::sync::OnceLock<Arc<Watch>>,
    /// The ConfigMap has been read and dealt with, and there are rules in force.
    has_settled: watch::Sender<bool>,
    /// Why the ConfigMap's rules are not the ones in force.
    fault: Mutex<Option<String>>,
    installed: Mutex<Option<Timestamp>>,
    /// When a change took roles away, by which rule, and from how many pods.
    losses: Mutex<Vec<(Instant, String, u64)>>,
}

impl RuleKeeper {
    /// Follows the policy's rule book, on that `thread`.
    pub fn start(
        parts: RuleKeeperParts,
        api: &Arc<Api>,
        period: Duration,
        thread: &Handle,
    ) -> Arc<Self> {
        let book = parts.roster.policy.rule_book.clone();
        let keeper = Arc::new(Self {
            parts,
            watch: std::sync::OnceLock::new(),
            has_settled: watch::Sender::new(book.is_none()),
            fault: Mutex::default(),
            installed: Mutex::default(),
            losses: Mutex::default(),
        });
        if let Some(book) = book {
            let _there = thread.enter();
            let (report, latest) = watch::channel(None);
            let report = move |object| drop(report.send_replace(object));
            keeper.watch.get_or_init(|| {
                config_map::follow(api, &book.namespace, &book.name, period, report)
            });
            thread.spawn(keeper.clone().follow(book, latest));
        }
        keeper
    }

    /// The ConfigMap's watch.
    pub fn watch(&self) -> Option<Arc<Watch>> {
        self.watch.get().cloned()
    }

    /// Waits until the ConfigMap has been read, and there are rules in force.
    pub async fn settled(&self) {
        let _ = self
            .has_settled
            .subscribe()
            .wait_for(|&settled| settled)
            .await;
    }

    /// Rules that cannot be used keep a daemon from being ready only if it has no earlier ones.
    pub fn outstanding(&self) -> Outstanding {
        let fault = self
            .fault
            .lock()
            .clone()
            .filter(|_| !*self.has_settled.borrow());
        fault
            .map(|fault| ("rules".into(), fault))
            .into_iter()
            .collect()
    }

    /// When the release was installed, as the ConfigMap's age shows.
    pub fn installed(&self) -> Option<Timestamp> {
        *self.installed.lock()
    }

    /// For `status`.
    pub fn health(&self) -> RulesHealth {
        let in_force = self.parts.roster.rules();
        RulesHealth {
            count: in_force.map_or(0, |rules| rules.names().len()),
            error: self.fault.lock().clone(),
        }
    }

    /// Adds its metrics.
    pub fn measure(&self, gauges: &mut Gauges) {
        let RulesHealth { count, error } = self.health();
        gauges.one("rules", "Named access rules in force", count as u64);
        gauges.one(
            "rules_unusable",
            "1 if the ConfigMap's rules cannot be used",
            error.is_some().into(),
        );
        let mut losses = self.losses.lock();
        losses.retain(|(at, ..)| at.elapsed() < LOSS_MEMORY);
        let mut by_rule = BTreeMap::<&str, u64>::new();
        for (_, rule, pods) in losses.iter() {
            *by_rule.entry(rule).or_default() += pods;
        }
        gauges.each(
            "rule_losses",
            "Running pods whose role a change of rules has lately taken",
            "rule",
            by_rule,
        );
    }

    async fn follow(
        self: Arc<Self>,
        book: RuleBook,
        mut latest: watch::Receiver<Option<ConfigMap>>,
    ) {
        while latest.changed().await.is_ok() {
            let object = latest.borrow_and_update().clone();
            *self.installed.lock() = object.as_ref().and_then(|object| object.created);
            let fault = match self.read(object.map(|object| object.data)) {
                Ok(Some(rules)) => {
                    self.apply(rules).await;
                    None
                }
                Ok(None) => None,
                Err(why) => Some(format!(
                    "the rules in the ConfigMap {}/{} cannot be used: {why:#}",
                    book.namespace, book.name
                )),
            };
            self.report(fault);
            self.has_settled
                .send_replace(self.parts.roster.rules().is_some());
        }
    }

    /// `None` if they are the ones in force.
    fn read(&self, data: Option<Texts>) -> anyhow::Result<Option<AccessRules>> {
        use anyhow::Context;
        let text = data.context("it does not exist")?.remove(RuleBook::KEY);
        let text = text.with_context(|| format!("it has no key {}", RuleBook::KEY))?;
        if self
            .parts
            .roster
            .rules()
            .is_some_and(|in_force| in_force.text == text)
        {
            return Ok(None);
        }
        Ok(Some(AccessRules::parse(&text)?))
    }

    fn report(self: &Arc<Self>, fault: Option<String>) {
        let before = std::mem::replace(&mut *self.fault.lock(), fault.clone());
        let Some(fault) = fault.filter(|fault| before.as_ref() != Some(fault)) else {
            return;
        };
        warn!("{fault}; the last good ones, if any, stay in force");
        let keeper = self.clone();
        tokio::spawn(async move {
            let RuleKeeperParts {
                roster,
                pods,
                events,
                instance,
                ..
            } = &keeper.parts;
            Watch::all_listed(std::slice::from_ref(pods)).await;
            if let Some(own) = roster.get(instance) {
                events.warn(&own.pod, "RulesUnusable", &fault);
            }
        });
    }

    async fn apply(&self, rules: AccessRules) {
        let RuleKeeperParts {
            roster,
            pods,
            namespaces,
            ..
        } = &self.parts;
        // Only the labels that rules read are kept, so a new one must be fetched before they apply.
        let Stale {
            pods: lacks_pod_labels,
            namespaces: lacks_namespace_labels,
        } = roster.policy.keys.learn(&rules);
        let refresh =
            async |watch: &Watch, is_stale: bool| while is_stale && !watch.relist().await {};
        tokio::join!(
            refresh(pods, lacks_pod_labels),
            refresh(namespaces, lacks_namespace_labels)
        );

        let mut served = roster.running_here();
        served.retain(|entry| entry.is_served() || entry.exemption().is_some());
        let count = rules.names().len();
        let before = roster.set_rules(Arc::new(rules));
        info!(count, "the access rules are in force");
        let mut losses = BTreeMap::<_, u64>::new();
        for entry in served {
            if let Some(rule) = self.report_loss(&entry, before.as_deref()) {
                *losses.entry(rule).or_default() += 1;
            }
        }
        for entry in roster.running_here() {
            self.report_lifted_denial(&entry, before.as_deref());
        }
        self.losses.lock().extend(
            losses
                .into_iter()
                .map(|(rule, pods)| (Instant::now(), rule, pods)),
        );
    }

    /// An upgrade that forgets its values lifts every denial, and nothing else would show it.
    fn report_lifted_denial(&self, entry: &Entry, before: Option<&AccessRules>) {
        let RuleKeeperParts { roster, events, .. } = &self.parts;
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
    fn report_loss(&self, entry: &Entry, before: Option<&AccessRules>) -> Option<String> {
        let roster = &self.parts.roster;
        let (rule, what) = roster.with_facts(&entry.pod, |facts| {
            let earlier = roster.policy.standings(Facts {
                rules: before,
                ..facts
            });
            let now = roster.policy.standings(facts);
            let counterpart = |then: &Standing| {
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
            let (rule, what) = match &now.holding {
                Holding::Refusal(refusal) => {
                    (now.rule.as_ref().or(then.rule.as_ref()), refusal.cause())
                }
                holding => (
                    removed.or(now.rule.as_ref()).or(then.rule.as_ref()),
                    format!("its role is now {holding}"),
                ),
            };
            Some((rule?.clone(), what))
        })?;
        let message = format!("a change to the rule {rule} has taken the pod's role: {what}");
        warn!(pod = entry.pod.title(), rule, "{message}");
        self.parts
            .events
            .warn(&entry.pod, "RoleWithdrawn", &message);
        Some(rule)
    }
}
