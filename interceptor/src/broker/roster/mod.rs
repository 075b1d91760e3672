//! Every known pod, with the decision about it and a lease on its session.
//!
//! Decisions are made when an object changes, so a call only looks one up. A lease is taken only
//! for a granted request, so nothing is fetched or read from the cache before it is authorised.

mod namespaces;
mod service_accounts;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::{FairMutex, RwLock};
use tokio::sync::{Notify, watch};
use tracing::warn;

use super::{Cache, Entry};
use crate::{
    cluster::{Api, Change, Object, Resource, Watch},
    model::{Pod, ServiceAccount},
    policy::{AccessRules, Discovered, Facts, NamespaceRules, Policy},
};

/// When sessions are fetched.
#[derive(Clone, Copy)]
pub enum Fetch {
    /// When the pod appears. Those of the pods that run already are spread over this long.
    Ahead { spread: Duration },
    /// When somebody asks.
    OnDemand,
}

/// The pods, by the UID in their cgroup's name. Any thread may read or change it.
pub struct Roster {
    pub policy: Policy,
    pub cache: Arc<Cache>,
    fetch: Fetch,
    /// Never held while deciding, since every call reads it.
    known: RwLock<Known>,
    /// Held while one pod is decided about, so that a newer fact cannot be overtaken by an older.
    turn: FairMutex<()>,
    changed: watch::Sender<()>,
    mirrors_changed: Notify,
}

#[derive(Default)]
struct Known {
    pods: HashMap<String, Arc<Entry>>,
    /// Objects that claim to mirror a static pod, by their own UID. A claim earns no entry.
    mirrors: HashMap<String, Pod>,
    namespaces: HashMap<String, KnownNamespace>,
    service_accounts: HashMap<(String, String), Arc<ServiceAccount>>,
    /// `None` until they have been read.
    rules: Option<Arc<AccessRules>>,
}

struct KnownNamespace {
    version: u64,
    rules: Arc<NamespaceRules>,
}

/// Whether a pod came in a list, and so may have been running for long.
#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    Listed,
    Alone,
}

impl Roster {
    /// With no pods yet.
    pub fn new(policy: Policy, cache: Arc<Cache>, fetch: Fetch) -> Arc<Self> {
        let rules = policy.rule_book.is_none().then(Arc::default);
        Arc::new(Self {
            policy,
            cache,
            fetch,
            known: Known {
                rules,
                ..Known::default()
            }
            .into(),
            turn: FairMutex::default(),
            changed: watch::Sender::new(()),
            mirrors_changed: Notify::new(),
        })
    }

    /// By the UID in its cgroup's name.
    pub fn get(&self, uid: &str) -> Option<Arc<Entry>> {
        self.known.read().pods.get(uid).cloned()
    }

    /// In no order.
    pub fn select(&self, wanted: impl Fn(&Pod) -> bool) -> Vec<Arc<Entry>> {
        self.known
            .read()
            .pods
            .values()
            .filter(|entry| wanted(&entry.pod))
            .cloned()
            .collect()
    }

    /// The pods that run on this daemon's node. A server has none of its own.
    pub(super) fn running_here(&self) -> Vec<Arc<Entry>> {
        self.select(|pod| matches!(self.fetch, Fetch::Ahead { .. }) && !pod.finished)
    }

    /// The access rules in force.
    pub fn rules(&self) -> Option<Arc<AccessRules>> {
        self.known.read().rules.clone()
    }

    /// Decides anew about every pod, and returns the rules from before. Objects must have the labels that these read.
    pub fn set_rules(&self, rules: Arc<AccessRules>) -> Option<Arc<AccessRules>> {
        let turn = self.turn.lock();
        let before = self.known.write().rules.replace(rules);
        drop(turn);
        self.changed.send_replace(());
        // The first rules are those of a start, at which running pods' fetches are spread.
        self.reconsider(
            |_| true,
            if before.is_none() {
                Arrival::Listed
            } else {
                Arrival::Alone
            },
        );
        before
    }

    /// Completes the policy, and decides anew about every pod.
    pub fn on_discovery(&self, discovered: Discovered) {
        let turn = self.turn.lock();
        self.policy.discovered.get_or_init(|| discovered);
        drop(turn);
        self.reconsider(|_| true, Arrival::Listed);
    }

    /// Calls `read` with the pod's namespace and account as they are known now.
    pub fn with_facts<T>(&self, pod: &Pod, read: impl FnOnce(Facts) -> T) -> T {
        let known = self.known.read();
        let namespace = known
            .namespaces
            .get(&pod.namespace)
            .map(|namespace| namespace.rules.clone());
        let account = known
            .service_accounts
            .get(&(pod.namespace.clone(), pod.service_account.clone()))
            .cloned();
        let rules = known.rules.clone();
        drop(known);
        read(Facts {
            pod,
            rules: rules.as_deref(),
            namespace: namespace.as_deref(),
            service_account: account.as_deref(),
        })
    }

    /// Starts a watch on the current thread, whose changes go to `take`.
    pub fn follow<T: Object>(
        self: &Arc<Self>,
        api: &Arc<Api>,
        resource: Resource,
        period: Duration,
        take: impl Fn(&Self, Change<T>) + Send + Sync + 'static,
    ) -> Arc<Watch> {
        let roster = self.clone();
        Watch::start(
            api,
            resource,
            period,
            self.policy.interest(),
            move |change| take(&roster, change),
        )
    }

    /// Signals each change to a pod, or to a decision about one.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Looks now, and after each change, until something is found.
    pub async fn until<T>(&self, look: impl Fn() -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            if let Some(found) = look() {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    /// Takes what the API server, or the checkpoint, says of pods.
    pub fn on_pods(&self, change: Change<Pod>) {
        match change {
            Change::All(all) => {
                let (mirrors, pods): (Vec<_>, _) =
                    all.into_iter().partition(|pod| pod.mirror_of.is_some());
                self.known.write().mirrors = mirrors
                    .into_iter()
                    .map(|pod| (pod.uid.clone(), pod))
                    .collect();
                self.mirrors_changed.notify_one();
                self.replace(pods, |pod| pod.mirror_of.is_none(), Arrival::Listed);
            }
            Change::Put(pod) if pod.mirror_of.is_some() => {
                self.known.write().mirrors.insert(pod.uid.clone(), pod);
                self.mirrors_changed.notify_one();
            }
            Change::Put(pod) => self.put(pod, Arrival::Alone),
            Change::Gone(pod) => {
                let _turn = self.turn.lock();
                self.known.write().mirrors.remove(&pod.uid);
                let _dropped_unlocked = self.known.write().pods.remove(&pod.uid);
                self.changed.send_replace(());
            }
        }
    }

    /// Takes every static pod that the node has proven. This is their only way in.
    pub(super) fn on_static_pods(&self, pods: Vec<Pod>) {
        self.replace(pods, |pod| pod.mirror_of.is_some(), Arrival::Alone);
    }

    /// The object that claims to mirror this static pod, under the pod's own name.
    pub(super) fn mirror_of(&self, pod: &Pod) -> Option<Pod> {
        let claims_it = |mirror: &&Pod| {
            mirror.mirror_of == pod.mirror_of
                && mirror.namespace == pod.namespace
                && mirror.name == pod.name
        };
        self.known.read().mirrors.values().find(claims_it).cloned()
    }

    /// Ends when a mirror pod has come or changed.
    pub(super) async fn mirrors_changed(&self) {
        self.mirrors_changed.notified().await;
    }

    /// Makes `pods` the only ones of their kind.
    fn replace(&self, pods: Vec<Pod>, is_of_kind: impl Fn(&Pod) -> bool, arrival: Arrival) {
        let staying: HashSet<_> = pods.iter().map(Pod::cgroup_uid).collect();
        let is_gone = |uid: &String, entry: &mut Arc<Entry>| {
            is_of_kind(&entry.pod) && !staying.contains(uid.as_str())
        };
        let turn = self.turn.lock();
        // They keep their leases until the new pods have theirs, so that no session is lost.
        let gone: Vec<_> = self.known.write().pods.extract_if(is_gone).collect();
        drop(turn);
        if !gone.is_empty() {
            self.changed.send_replace(());
        }
        for pod in pods {
            self.put(pod, arrival);
        }
    }

    fn put(&self, pod: Pod, arrival: Arrival) {
        let _turn = self.turn.lock();
        match self.get(pod.cgroup_uid()) {
            Some(known) if known.pod == pod => return,
            // An edit of its namespace or the rules may not have reached it yet, and the server's
            // session is carried over such an edit only for a pod that has not changed.
            Some(known) if self.policy.delegate => {
                self.decide(known.pod.clone(), Some(&known), arrival);
            }
            _ => {}
        }
        let before = self.get(pod.cgroup_uid());
        self.decide(pod, before.as_deref(), arrival);
    }

    /// Decides anew about these pods, one turn each, so that other pods' changes get in between.
    fn reconsider(&self, is_affected: impl Fn(&Pod) -> bool, arrival: Arrival) {
        for affected in &self.select(is_affected) {
            let _turn = self.turn.lock();
            if let Some(now) = self.get(affected.pod.cgroup_uid()) {
                self.decide(now.pod.clone(), Some(&now), arrival);
            }
        }
    }

    /// The caller has the turn.
    fn decide(&self, pod: Pod, before: Option<&Entry>, arrival: Arrival) {
        let entry = self.with_facts(&pod, |facts| Entry::decided(&self.policy, facts, before));
        if let Some(before) = before.filter(|before| self.policy.delegate && before.pod == pod) {
            entry.carry_over(before, &self.cache);
        }
        if before.is_none_or(|before| before.exemption().is_none())
            && let Some(exemption) = entry.exemption()
            && let Some(warning) = self.policy.overridden_role(&pod, exemption)
        {
            warn!(pod = entry.pod.title(), "{warning}");
        }
        if let Fetch::Ahead { spread } = self.fetch {
            // A pod that runs already has made its first call. One that is starting has not.
            let is_running =
                arrival == Arrival::Listed && entry.pod.containers.values().any(Option::is_some);
            let delay = if is_running {
                spread.mul_f64(fastrand::f64())
            } else {
                Duration::ZERO
            };
            for (_, assignment) in entry.assignments() {
                // A refusal is given when the pod calls.
                let _ = entry.lease(assignment, &self.cache, delay);
            }
        }
        let uid = entry.pod.cgroup_uid().to_owned();
        let _dropped_unlocked = self.known.write().pods.insert(uid, Arc::new(entry));
        self.changed.send_replace(());
    }
}
