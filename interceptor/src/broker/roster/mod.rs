//! Every known pod, with the decision about it and a lease on its session.
//!
//! Decisions are made when an object changes, so a call only looks one up. A lease is taken only
//! for a granted request, so nothing is fetched or read from the cache before it is authorised.
//!
//! Any thread reads the roster, by the methods here. A change goes as `news` to the one `writer`,
//! which applies it to what is `known` by a pure `step`, and then decides.

mod known;
mod news;
mod step;
mod telling;
#[cfg(test)]
mod tests;
mod writer;

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock};
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc, watch},
};

pub use self::news::StoredFacts;
use self::{
    known::Known,
    writer::{Message, Writer},
};
use super::{Cache, Entry};
use crate::{
    model::{Namespace, Pod, Versioned},
    policy::{Facts, Policy, RulesInForce},
};

/// When sessions are fetched.
#[derive(Clone, Copy)]
pub enum Fetch {
    /// When the pod appears. Those of the pods that run already are spread over this long.
    Ahead { spread: Duration },
    /// When somebody asks.
    OnDemand,
}

/// One daemon's pods, by the UID in their cgroup's name.
pub struct Roster {
    pub policy: Policy,
    pub cache: Arc<Cache>,
    fetch: Fetch,
    /// Never held while deciding, since every call reads it.
    known: RwLock<Known>,
    /// Each sender waits for its message to be dealt with, so few are ever queued.
    inbox: mpsc::UnboundedSender<Message>,
    store: Mutex<Option<Box<dyn Fn() + Send>>>,
    changed: watch::Sender<()>,
    mirrors_changed: Notify,
    host_exemptions_changed: Notify,
}

/// While it lives, the roster's facts are stored before a new "no" takes effect.
pub struct Storing(Arc<Roster>);

impl Drop for Storing {
    fn drop(&mut self) {
        self.0.store.lock().take();
    }
}

impl Roster {
    /// It has no pods yet. Its writer runs on that `thread`.
    pub fn start(policy: Policy, cache: Arc<Cache>, fetch: Fetch, thread: &Handle) -> Arc<Self> {
        let mut known = Known::default();
        if policy.rules_config_map.is_none() {
            known.rules = Arc::new(RulesInForce::none().clone());
        }
        let (inbox, messages) = mpsc::unbounded_channel();
        let roster = Arc::new(Self {
            policy,
            cache,
            fetch,
            known: known.into(),
            inbox,
            store: Mutex::default(),
            changed: watch::Sender::new(()),
            mirrors_changed: Notify::new(),
            host_exemptions_changed: Notify::new(),
        });
        thread.spawn(Writer::default().run(Arc::downgrade(&roster), messages));
        roster
    }

    /// The writer calls `store`, and waits for it, whenever an administrator may have said no.
    pub fn store_with(self: &Arc<Self>, store: impl Fn() + Send + 'static) -> Storing {
        *self.store.lock() = Some(Box::new(store));
        Storing(self.clone())
    }

    /// The entry of the pod whose cgroup has this UID in its name.
    pub fn get(&self, uid: &str) -> Option<Arc<Entry>> {
        self.known.read().pods.get(uid)?.entry.clone()
    }

    /// The entries of the `wanted` pods, in no order.
    pub fn select(&self, wanted: impl Fn(&Pod) -> bool) -> Vec<Arc<Entry>> {
        let known = self.known.read();
        let entries = known.pods.values().flat_map(|known| &known.entry);
        entries
            .filter(|entry| wanted(&entry.pod))
            .cloned()
            .collect()
    }

    /// The pods that run on this daemon's node. A server has none of its own.
    pub(super) fn running_here(&self) -> Vec<Arc<Entry>> {
        self.select(|pod| matches!(self.fetch, Fetch::Ahead { .. }) && !pod.finished)
    }

    /// The named access rules that pods are decided by.
    pub fn rules(&self) -> Arc<RulesInForce> {
        self.known.read().rules.clone()
    }

    /// The names of all the namespaces that it has.
    pub fn known_namespaces(&self) -> HashSet<String> {
        self.known.read().namespaces.keys().cloned().collect()
    }

    /// The names of the namespaces that its pods are in.
    pub fn namespaces_of_pods(&self) -> HashSet<String> {
        let known = self.known.read();
        known.namespaces_of_pods().into_iter().cloned().collect()
    }

    /// Calls `read` with the pod's namespace and account, and the rules, as they are known now.
    pub fn with_facts<T>(&self, pod: &Pod, read: impl FnOnce(Facts) -> T) -> T {
        let known = self.known.read();
        let namespace = known.namespaces.get(&pod.namespace);
        let namespace = namespace.map(|(_, rules)| rules.clone());
        let account = (pod.namespace.clone(), pod.service_account.clone());
        let account = known.accounts.get(&account).cloned();
        let rules = known.rules.clone();
        drop(known);
        read(Facts {
            pod,
            rules: &rules,
            namespace: namespace.as_deref(),
            service_account: account.as_deref(),
        })
    }

    /// The newest facts, even those that no entry has followed yet.
    pub fn facts_to_store(&self) -> StoredFacts {
        let known = self.known.read();
        let mut names = Vec::from_iter(known.namespaces_of_pods());
        names.sort();
        let namespace = |name: &String| {
            let (stamp, rules) = known.namespaces.get(name)?;
            let object = Namespace {
                name: name.clone(),
                annotations: rules.annotations.clone(),
                labels: rules.labels.clone(),
            };
            let version = stamp.version;
            Some(Versioned { object, version })
        };
        // A static pod with no mirror is no object, and the runtime names it again.
        let objects = known.pods.values();
        let objects = objects.filter(|known| known.pod.mirror_of.as_ref() != Some(&known.pod.uid));
        let pods = objects.map(|known| Versioned {
            object: Pod::clone(&known.pod),
            version: known.stamp.version,
        });
        StoredFacts {
            rules: RulesInForce::clone(&known.rules),
            namespaces: names.into_iter().filter_map(namespace).collect(),
            pods: pods.collect(),
        }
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

    /// The object that claims to mirror this static pod, under the pod's own name.
    pub(super) fn mirror_of(&self, pod: &Pod) -> Option<Pod> {
        let claims_it = |mirror: &&Pod| {
            mirror.mirror_of == pod.mirror_of
                && mirror.namespace == pod.namespace
                && mirror.name == pod.name
        };
        let known = self.known.read();
        let mut mirrors = known.mirrors.values().map(|(_, mirror)| mirror);
        mirrors.find(claims_it).cloned()
    }

    /// Ends when a hostNetwork pod has become exempt, or has ceased to be.
    pub async fn host_exemptions_changed(&self) {
        self.host_exemptions_changed.notified().await;
    }

    /// Ends when a mirror pod has come or changed.
    pub(super) async fn mirrors_changed(&self) {
        self.mirrors_changed.notified().await;
    }
}
