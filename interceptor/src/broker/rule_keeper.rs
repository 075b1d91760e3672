//! Brings each version of the rules' ConfigMap into force: its denials at once, and the rest if it is usable.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};
use tracing::{info, warn};

use super::{Roster, rule_losses::RuleLosses};
use crate::{
    cluster::{
        Api, Events, Watch,
        config_map::{self, ConfigMap, Reading},
    },
    formats::{readiness::Outstanding, report::RulesHealth},
    model::Versioned,
    policy::{MissingLabels, RulesConfigMap, RulesInForce},
    support::{clock::Moment, metrics::Gauges},
};

/// What a keeper works with.
pub struct RuleKeeperParts {
    pub roster: Arc<Roster>,
    pub pods: Arc<Watch>,
    pub namespaces: Arc<Watch>,
    pub events: Events,
    /// The UID of this daemon's own pod, which gets the Events about the rules themselves.
    pub instance: String,
}

/// Follows the rules' ConfigMap. It does nothing if the daemon is to have no named rules.
pub struct RuleKeeper {
    roster: Arc<Roster>,
    pods: Arc<Watch>,
    namespaces: Arc<Watch>,
    instance: String,
    losses: RuleLosses,
    watch: OnceLock<Arc<Watch>>,
    /// The ConfigMap has been read and dealt with, and there are usable rules in force.
    has_settled: watch::Sender<bool>,
    newest: Mutex<Newest>,
    installed: Mutex<Option<Timestamp>>,
}

/// How the ConfigMap's newest version stands.
#[derive(Clone, PartialEq)]
enum Newest {
    InForce,
    /// It reads a new label, which only a list can bring.
    AwaitsList {
        version: u64,
    },
    Unusable {
        why: String,
    },
}

impl RuleKeeper {
    /// Follows the policy's rules' ConfigMap, on that `thread`.
    pub fn start(
        parts: RuleKeeperParts,
        api: &Arc<Api>,
        period: Duration,
        thread: &Handle,
    ) -> Arc<Self> {
        let config_map = parts.roster.policy.rules_config_map.clone();
        let keeper = Arc::new(Self {
            losses: RuleLosses::new(parts.roster.clone(), parts.events),
            roster: parts.roster,
            pods: parts.pods,
            namespaces: parts.namespaces,
            instance: parts.instance,
            watch: OnceLock::new(),
            has_settled: watch::Sender::new(config_map.is_none()),
            newest: Mutex::new(Newest::InForce),
            installed: Mutex::default(),
        });
        if let Some(config_map) = config_map {
            let _there = thread.enter();
            let (watch, readings) =
                config_map::follow(api, &config_map.namespace, &config_map.name, period);
            keeper.watch.get_or_init(|| watch);
            thread.spawn(keeper.clone().follow(config_map, readings));
        }
        keeper
    }

    /// The ConfigMap's watch.
    pub fn watch(&self) -> Option<Arc<Watch>> {
        self.watch.get().cloned()
    }

    /// Waits until the ConfigMap has been read, and there are usable rules in force.
    pub async fn settled(&self) {
        let mut has_settled = self.has_settled.subscribe();
        let _ = has_settled.wait_for(|&settled| settled).await;
    }

    /// Rules that are not in force keep a daemon from being ready only if it has no earlier ones.
    pub fn outstanding(&self) -> Outstanding {
        let fault = self.fault().filter(|_| !*self.has_settled.borrow());
        Outstanding::from_iter(fault.map(|fault| ("rules".into(), fault)))
    }

    /// When the release was installed, as the ConfigMap's age shows.
    pub fn installed(&self) -> Option<Timestamp> {
        *self.installed.lock()
    }

    /// For `status`, which is green only if the newest rules are known to be in force.
    pub fn health(&self) -> RulesHealth {
        let watch_error = self.watch.get().and_then(|watch| watch.health().error);
        let doubt =
            watch_error.map(|error| format!("a change of the rules would go unheard: {error}"));
        RulesHealth {
            count: self.roster.rules().all().count(),
            error: self.fault().or(doubt),
        }
    }

    /// Adds its metrics.
    pub fn measure(&self, gauges: &mut Gauges) {
        let count = self.roster.rules().all().count();
        gauges.one("rules", "Named access rules in force", count as u64);
        gauges.one(
            "rules_unusable",
            "1 if the ConfigMap's newest rules are not in force",
            self.fault().is_some().into(),
        );
        self.losses.measure(gauges);
    }

    /// Why the ConfigMap's rules are not the ones in force.
    fn fault(&self) -> Option<String> {
        let in_force = self.roster.rules().usable().map(|rules| rules.version);
        match self.newest.lock().clone() {
            Newest::AwaitsList { version } if in_force < Some(version) => Some(
                "the newest rules read a new label, and wait for a list from the API server".into(),
            ),
            Newest::Unusable { why } => Some(why),
            _ => None,
        }
    }

    async fn follow(
        self: Arc<Self>,
        config_map: RulesConfigMap,
        mut readings: watch::Receiver<Reading>,
    ) {
        while readings.changed().await.is_ok() {
            let Reading { found, asked } = readings.borrow_and_update().clone();
            *self.installed.lock() = found.as_ref().and_then(|found| found.object.created);
            let outcome = self.apply(found, asked, readings.clone()).await;
            self.note(outcome.unwrap_or_else(|why| Newest::Unusable {
                why: format!(
                    "the rules in the ConfigMap {}/{} cannot be used: {why:#}",
                    config_map.namespace, config_map.name
                ),
            }));
        }
    }

    /// Gives up waiting as soon as there are `later` readings.
    async fn apply(
        &self,
        found: Option<Versioned<ConfigMap>>,
        asked: Moment,
        mut later: watch::Receiver<Reading>,
    ) -> Result<Newest> {
        let Versioned { object, version } = found.context("it does not exist")?;
        let text = object.data.get(RulesConfigMap::KEY);
        let text = text.with_context(|| format!("it has no key {}", RulesConfigMap::KEY))?;
        let denials = || RulesInForce::denials_in(text, version);
        let rules = match self.roster.rules().read(text) {
            Ok(rules) => RulesInForce::of(rules, version),
            Err(why) => {
                let denials = denials();
                self.lists_for(&denials).for_each(Watch::ask_for_list);
                self.put_in_force(denials, asked).await;
                return Err(why.into());
            }
        };
        let lists: Vec<_> = self.lists_for(&rules).collect();
        if !lists.is_empty() {
            let waiting = Newest::AwaitsList { version };
            *self.newest.lock() = waiting.clone();
            self.put_in_force(denials(), asked).await;
            let list = async |watch: &Watch| while !watch.relist().await {};
            tokio::select! {
                _ = futures::future::join_all(lists.into_iter().map(list)) => {}
                _ = later.changed() => return Ok(waiting),
            }
        }
        self.put_in_force(rules, asked).await;
        Ok(Newest::InForce)
    }

    /// Has the labels that these rules read kept, and returns the watches whose objects lack some.
    fn lists_for(&self, rules: &RulesInForce) -> impl Iterator<Item = &Watch> + use<'_> {
        self.roster.policy.keys.learn(rules);
        let MissingLabels { pods, namespaces } = rules.missing_labels(&self.roster.rules());
        let lists = [(pods, &*self.pods), (namespaces, &*self.namespaces)].into_iter();
        lists.filter_map(|(missing, watch)| (!missing.is_empty()).then_some(watch))
    }

    async fn put_in_force(&self, rules: RulesInForce, asked: Moment) {
        let before = self.roster.rules();
        self.losses
            .caused_by(self.roster.on_rules(rules, asked))
            .await;
        let now = self.roster.rules();
        if !now.says_the_same_as(&before) {
            info!(count = now.all().count(), "the access rules are in force");
        }
    }

    fn note(self: &Arc<Self>, newest: Newest) {
        let before = std::mem::replace(&mut *self.newest.lock(), newest.clone());
        if !matches!(newest, Newest::AwaitsList { .. }) {
            let has_rules = self.roster.rules().usable().is_some();
            self.has_settled.send_replace(has_rules);
        }
        if newest != before
            && let Newest::Unusable { why } = newest
        {
            warn!("{why}; its valid denials apply, beside the last good rules");
            tokio::spawn(self.clone().tell_own_pod(why));
        }
    }

    async fn tell_own_pod(self: Arc<Self>, why: String) {
        Watch::all_listed(std::slice::from_ref(&self.pods)).await;
        if let Some(own) = self.roster.get(&self.instance) {
            self.losses.events.warn(&own.pod, "RulesUnusable", &why);
        }
    }
}
