//! Every known pod, with the decision about it and a lease on its session.
//!
//! Decisions are made when an object changes, so a call only looks one up. A lease is taken only
//! for a granted request, so nothing is fetched or read from the cache before it is authorised.

mod entry;
mod finder;
#[cfg(test)]
mod simulation;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio::sync::watch;

pub use self::{
    entry::{Entry, Seat},
    finder::{Finder, Search},
};
use crate::{
    cluster::{Change, Namespace, Pod, ServiceAccount},
    credentials::Cache,
    policy::{Facts, Policy},
};

/// When sessions are fetched.
#[derive(Clone, Copy)]
pub enum Fetch {
    /// When the pod appears. Those of the pods that run already are spread over this long.
    Ahead {
        spread: Duration,
    },
    OnDemand,
}

pub struct Roster {
    pub policy: Policy,
    pub cache: Arc<Cache>,
    fetch: Fetch,
    known: RwLock<Known>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Known {
    pods: HashMap<String, Arc<Entry>>,
    namespaces: HashMap<String, Namespace>,
    service_accounts: HashMap<(String, String), ServiceAccount>,
}

impl Known {
    fn facts<'a>(&'a self, pod: &'a Pod) -> Facts<'a> {
        let account = (pod.namespace.clone(), pod.service_account.clone());
        Facts {
            pod,
            namespace: self.namespaces.get(&pod.namespace),
            service_account: self.service_accounts.get(&account),
        }
    }
}

impl Roster {
    pub fn new(policy: Policy, cache: Arc<Cache>, fetch: Fetch) -> Arc<Self> {
        Arc::new(Self { policy, cache, fetch, known: RwLock::default(), changed: watch::Sender::new(()) })
    }

    /// By the UID of its API object.
    pub fn get(&self, uid: &str) -> Option<Arc<Entry>> {
        self.known.read().pods.get(uid).cloned()
    }

    pub fn select(&self, wanted: impl Fn(&Pod) -> bool) -> Vec<Arc<Entry>> {
        self.known.read().pods.values().filter(|entry| wanted(&entry.pod)).cloned().collect()
    }

    pub fn namespace(&self, name: &str) -> Option<Namespace> {
        self.known.read().namespaces.get(name).cloned()
    }

    pub fn with_facts<T>(&self, pod: &Pod, read: impl FnOnce(Facts) -> T) -> T {
        read(self.known.read().facts(pod))
    }

    /// Signals each change to a pod, or to a decision about one.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn on_pods(&self, change: Change<Pod>) {
        let mut known = self.known.write();
        let put = |pod: Pod, spread| match known.pods.get(&pod.uid) {
            Some(entry) if entry.pod == pod => (pod.uid, entry.clone()),
            _ => (pod.uid.clone(), self.entry(&known, pod, spread)),
        };
        match change {
            // The new entries take their leases before the old ones let go, so no session is lost.
            Change::All(pods) => known.pods = pods.into_iter().map(|pod| put(pod, true)).collect(),
            Change::Put(pod) => {
                let (uid, entry) = put(pod, false);
                if known.pods.insert(uid, entry.clone()).is_some_and(|old| Arc::ptr_eq(&old, &entry)) {
                    return;
                }
            }
            Change::Gone(pod) => drop(known.pods.remove(&pod.uid)),
        }
        self.changed.send_replace(());
    }

    pub fn on_namespaces(&self, change: Change<Namespace>) {
        let mut known = self.known.write();
        let name = match change {
            Change::All(all) => {
                known.namespaces = all.into_iter().map(|it| (it.name.clone(), it)).collect();
                None
            }
            Change::Put(new) => match known.namespaces.get_mut(&new.name) {
                Some(old) if old.version > new.version => return,
                Some(old) if old.annotations == new.annotations => return old.version = new.version,
                _ => Some(known.namespaces.entry(new.name.clone()).insert_entry(new).key().clone()),
            },
            Change::Gone(old) => {
                known.namespaces.remove(&old.name);
                Some(old.name)
            }
        };
        self.reconsider(&mut known, name);
    }

    pub fn on_service_accounts(&self, change: Change<ServiceAccount>) {
        let key = |account: &ServiceAccount| (account.namespace.clone(), account.name.clone());
        let mut known = self.known.write();
        let namespace = match change {
            Change::All(all) => {
                known.service_accounts = all.into_iter().map(|it| (key(&it), it)).collect();
                None
            }
            Change::Put(new) => {
                let old = known.service_accounts.insert(key(&new), new.clone());
                if old.unwrap_or_default().annotations == new.annotations {
                    return;
                }
                Some(new.namespace)
            }
            Change::Gone(old) => {
                known.service_accounts.remove(&key(&old));
                Some(old.namespace)
            }
        };
        self.reconsider(&mut known, namespace);
    }

    /// Decides anew about the pods of one namespace, or of all.
    fn reconsider(&self, known: &mut Known, namespace: Option<String>) {
        let affected =
            known.pods.values().filter(|it| namespace.as_ref().is_none_or(|name| *name == it.pod.namespace));
        let entries = affected
            .map(|old| (old.pod.uid.clone(), self.entry(known, old.pod.clone(), namespace.is_none())));
        let entries: Vec<_> = entries.collect();
        if !entries.is_empty() {
            known.pods.extend(entries);
            self.changed.send_replace(());
        }
    }

    fn entry(&self, known: &Known, pod: Pod, listed: bool) -> Arc<Entry> {
        let (ruling, before) = (self.policy.rule(known.facts(&pod)), known.pods.get(&pod.uid));
        let entry = Entry::new(pod, ruling, before.map(Arc::as_ref));
        if let Fetch::Ahead { spread } = self.fetch
            && !entry.pod.finished
        {
            // A pod that runs already has made its first call. One that is starting has not.
            let running = listed && entry.pod.containers.values().any(Option::is_some);
            let delay = if running { spread.mul_f64(fastrand::f64()) } else { Duration::ZERO };
            entry.seats().for_each(|(_, seat)| drop(entry.lease(seat, &self.cache, delay)));
        }
        Arc::new(entry)
    }
}
