//! Brings each version of each source of rules into force: its denials at once, and the rest if it is usable.

mod losses;
mod update;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};
use tracing::{info, warn};

use self::{losses::RuleLosses, update::Update};
use super::Roster;
use crate::{
    cluster::{
        Api, Events, Watch,
        config_map::{self, Reading},
    },
    formats::{readiness::Outstanding, report::RulesHealth, revocation::Revocation},
    policy::{MissingLabels, RuleSource, RulesConfigMap, RulesInForce, SourceRules},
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
    /// Follow every source, and not only the chart's.
    pub other_sources: bool,
}

/// Follows the sources of rules. It does nothing if the daemon is to have no named rules.
pub struct RuleKeeper {
    roster: Arc<Roster>,
    pods: Arc<Watch>,
    namespaces: Arc<Watch>,
    instance: String,
    other_sources: bool,
    losses: RuleLosses,
    watch: OnceLock<Arc<Watch>>,
    /// The sources have been read and dealt with, and there are usable rules in force.
    has_settled: watch::Sender<bool>,
    newest: Mutex<Newest>,
}

/// How the last reading stands.
#[derive(Default)]
struct Newest {
    /// The sources that read a new label, which only a list can bring, with their versions.
    waiting: Vec<(RuleSource, u64)>,
    faults: Vec<String>,
    revocations: Vec<Revocation>,
    installed: Option<Timestamp>,
}

impl RuleKeeper {
    /// Follows the policy's sources, on that `thread`.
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
            other_sources: parts.other_sources,
            watch: OnceLock::new(),
            has_settled: watch::Sender::new(config_map.is_none()),
            newest: Mutex::default(),
        });
        if let Some(config_map) = config_map {
            let _there = thread.enter();
            let wanted = if keeper.other_sources {
                config_map::labelled(&config_map.namespace, config_map.selector())
            } else {
                config_map::named(&config_map.namespace, &config_map.name)
            };
            let (watch, readings) = config_map::follow(api, wanted, period);
            keeper.watch.get_or_init(|| watch);
            thread.spawn(keeper.clone().follow(config_map, readings));
        }
        keeper
    }

    /// The sources' watch.
    pub fn watch(&self) -> Option<Arc<Watch>> {
        self.watch.get().cloned()
    }

    /// Waits until the sources have been read, and there are usable rules in force.
    pub async fn settled(&self) {
        let mut has_settled = self.has_settled.subscribe();
        let _ = has_settled.wait_for(|&settled| settled).await;
    }

    /// Rules that are not in force keep a daemon from being ready only if it has no earlier ones.
    pub fn outstanding(&self) -> Outstanding {
        let fault = self.fault().filter(|_| !*self.has_settled.borrow());
        Outstanding::from_iter(fault.map(|fault| ("rules".into(), fault)))
    }

    /// When the release was installed, as the age of the chart's ConfigMap shows.
    pub fn installed(&self) -> Option<Timestamp> {
        self.newest.lock().installed
    }

    /// For `status`, which is green only if the newest rules are known to be in force.
    pub fn health(&self) -> RulesHealth {
        let watch_error = self.watch.get().and_then(|watch| watch.health().error);
        let doubt =
            watch_error.map(|error| format!("a change of the rules would go unheard: {error}"));
        let revoked = self.newest.lock().revocations.clone();
        RulesHealth {
            other_sources: self.other_sources,
            revoked,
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
            "1 if a source's newest rules are not in force",
            self.fault().is_some().into(),
        );
        self.losses.measure(gauges);
    }

    /// Why a source's newest rules are not the ones in force.
    fn fault(&self) -> Option<String> {
        let (rules, newest) = (self.roster.rules(), self.newest.lock());
        // A checkpoint may have brought them meanwhile.
        let is_behind = |(source, version): &(RuleSource, u64)| {
            rules
                .sources
                .get(source)
                .and_then(SourceRules::usable_version)
                < Some(*version)
        };
        let waiting = newest.waiting.iter().any(is_behind);
        let waiting = waiting.then_some(
            "the newest rules read a new label, and wait for a list from the API server",
        );
        let faults = Vec::from_iter(newest.faults.iter().map(String::as_str).chain(waiting));
        (!faults.is_empty()).then(|| faults.join("; "))
    }

    async fn follow(
        self: Arc<Self>,
        chart: RulesConfigMap,
        mut readings: watch::Receiver<Reading>,
    ) {
        while readings.changed().await.is_ok() {
            let reading = readings.borrow_and_update().clone();
            let update = Update::of(&reading, &chart, &self.roster.rules());
            let installed = reading
                .found
                .get(&chart.name)
                .and_then(|found| found.object.created);
            self.newest.lock().installed = installed;
            self.apply(update, reading.asked, readings.clone()).await;
        }
    }

    /// Gives up waiting as soon as there are `later` readings.
    async fn apply(
        self: &Arc<Self>,
        update: Update,
        asked: Moment,
        mut later: watch::Receiver<Reading>,
    ) {
        let lists: Vec<_> = self.lists_for(&update.whole).collect();
        let must_wait = !update.waiting.is_empty();
        self.newest.lock().waiting = update.waiting;
        self.put_in_force(update.at_once, asked).await;
        self.newest.lock().revocations = update.revocations;
        self.note_faults(update.faults);
        if must_wait {
            let list = async |watch: &Watch| while !watch.relist().await {};
            tokio::select! {
                _ = futures::future::join_all(lists.into_iter().map(list)) => {}
                _ = later.changed() => return,
            }
            self.put_in_force(update.whole, asked).await;
        } else {
            // A denial beside an invalid rule may read a new label.
            lists.into_iter().for_each(Watch::ask_for_list);
        }
        self.has_settled
            .send_replace(self.roster.rules().are_usable());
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

    fn note_faults(self: &Arc<Self>, faults: Vec<String>) {
        let before = std::mem::replace(&mut self.newest.lock().faults, faults.clone());
        for why in faults.into_iter().filter(|why| !before.contains(why)) {
            warn!("{why}; its valid denials apply, beside its last good rules");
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
