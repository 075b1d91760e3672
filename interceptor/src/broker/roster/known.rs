//! The roster's facts, and the pure step by which news changes them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::news::{News, Origin, Stamp, StoredFacts};
use crate::{
    broker::Entry,
    cluster::Change,
    model::{Namespace, Pod, ServiceAccount, Versioned},
    policy::{MissingLabels, NamespaceRules, RulesInForce},
    support::clock::Moment,
};

/// Only the writer changes it.
#[derive(Default)]
pub(super) struct Known {
    /// By the UID in their cgroup's name.
    pub pods: HashMap<String, KnownPod>,
    /// Objects that claim to mirror a static pod, by their own UID. A claim earns no entry.
    pub mirrors: HashMap<String, (Stamp, Pod)>,
    pub namespaces: HashMap<String, (Stamp, Arc<NamespaceRules>)>,
    /// By namespace and name.
    pub accounts: HashMap<(String, String), Arc<ServiceAccount>>,
    pub rules: Arc<RulesInForce>,
    /// When rules last came from a checkpoint.
    pub rules_restored: Moment,
    /// The highest version that any pod's object has had. An unknown pod that is older has been deleted.
    pub newest_pod: u64,
}

pub(super) struct KnownPod {
    pub stamp: Stamp,
    pub pod: Arc<Pod>,
    /// The last decision. `None` until the first is made.
    pub entry: Option<Arc<Entry>>,
    /// The widest change that the entry has yet to follow.
    pub changed: Option<Changed>,
}

/// What has changed about a pod, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Changed {
    Itself,
    /// Its namespace, its service account or the policy.
    Surroundings,
    Rules,
}

/// What the writer has to do after a step.
#[derive(Default)]
pub(super) struct Effects {
    /// The pods to decide about anew.
    pub stale: Vec<String>,
    /// They may have been running for long, so their sessions are in no hurry.
    pub came_in_bulk: bool,
    pub gone: Vec<KnownPod>,
    /// An administrator may have said no, which must be stored before any pod feels it.
    pub must_store: bool,
    pub mirrors_changed: bool,
    /// A fact was newer than the roster's own.
    pub was_newer: bool,
}

/// One step under way.
struct Step<'a> {
    known: &'a mut Known,
    now: Moment,
    effects: Effects,
}

impl Known {
    /// Stores the facts, and marks the pods whose entries rest on older ones. It decides nothing.
    pub fn step(&mut self, news: News, now: Moment) -> Effects {
        let mut step = Step {
            known: self,
            now,
            effects: Effects::default(),
        };
        step.take(news);
        step.effects
    }

    pub fn namespaces_of_pods(&self) -> HashSet<&String> {
        let pods = self.pods.values();
        pods.map(|known| &known.pod.namespace).collect()
    }
}

impl Step<'_> {
    fn take(&mut self, news: News) {
        match news {
            News::Pods(pods, origin) => {
                self.effects.came_in_bulk = matches!(origin, Origin::List(_));
                pods.into_iter().for_each(|pod| self.pod(pod, origin));
            }
            News::PodGone(Versioned { object, version }) => {
                self.known.newest_pod = self.known.newest_pod.max(version);
                self.known.mirrors.remove(&object.uid);
                self.effects
                    .gone
                    .extend(self.known.pods.remove(&object.uid));
            }
            News::EndOfPods(asked) => self.end_of_pods(asked),
            News::StaticPods(pods) => self.static_pods(pods),
            News::Namespaces(change) => self.namespaces(change),
            News::IdleNamespaces(mut idle) => {
                let in_use = self.known.namespaces_of_pods();
                idle.retain(|name| !in_use.contains(name));
                self.known.namespaces.retain(|name, _| !idle.contains(name));
            }
            News::Accounts(watched, change) => self.accounts(watched, change),
            News::Rules(rules, since) => self.rules(rules, Origin::List(since)),
            News::Checkpoint(stored) => self.checkpoint(stored),
            News::Discovery => {
                self.effects.came_in_bulk = true;
                self.mark(Changed::Surroundings, |_| true);
            }
        }
    }

    fn stamp(&mut self, version: u64) -> Stamp {
        self.effects.was_newer = true;
        Stamp {
            version,
            heard: self.now,
        }
    }

    fn mark(&mut self, changed: Changed, is_affected: impl Fn(&Pod) -> bool) {
        for (uid, known) in &mut self.known.pods {
            if is_affected(&known.pod) {
                known.changed = known.changed.max(Some(changed));
                self.effects.stale.push(uid.clone());
            }
        }
    }

    fn pod(&mut self, Versioned { object, version }: Versioned<Pod>, origin: Origin) {
        let Known { pods, mirrors, .. } = &self.known;
        let own = match object.mirror_of {
            Some(_) => mirrors.get(&object.uid).map(|(stamp, _)| *stamp),
            None => pods.get(&object.uid).map(|known| known.stamp),
        };
        let is_newer = match (own, origin) {
            (Some(own), _) => own.yields_to(version, origin),
            (None, Origin::Checkpoint) => version >= self.known.newest_pod,
            (None, _) => true,
        };
        if !matches!(origin, Origin::Checkpoint) {
            self.known.newest_pod = self.known.newest_pod.max(version);
        }
        if !is_newer {
            return;
        }
        let stamp = self.stamp(version);
        if object.mirror_of.is_some() {
            self.known
                .mirrors
                .insert(object.uid.clone(), (stamp, object));
            self.effects.mirrors_changed = true;
        } else {
            self.put_pod(stamp, object);
        }
    }

    fn put_pod(&mut self, stamp: Stamp, pod: Pod) {
        let uid = pod.cgroup_uid().to_owned();
        match self.known.pods.get_mut(&uid) {
            Some(known) if *known.pod == pod => return known.stamp = stamp,
            Some(known) => {
                known.stamp = stamp;
                known.pod = Arc::new(pod);
                known.changed.get_or_insert(Changed::Itself);
            }
            None => {
                let known = KnownPod {
                    stamp,
                    pod: Arc::new(pod),
                    entry: None,
                    changed: Some(Changed::Itself),
                };
                self.known.pods.insert(uid.clone(), known);
            }
        }
        self.effects.stale.push(uid);
    }

    fn remove_pods(&mut self, is_gone: impl Fn(&KnownPod) -> bool) {
        let gone = self.known.pods.extract_if(|_, known| is_gone(known));
        self.effects.gone.extend(gone.map(|(_, known)| known));
    }

    fn end_of_pods(&mut self, asked: Moment) {
        let mirrors = &mut self.known.mirrors;
        mirrors.retain(|_, (stamp, _)| !stamp.is_missing_from_list(asked));
        self.effects.mirrors_changed = true;
        self.remove_pods(|known| {
            known.pod.mirror_of.is_none() && known.stamp.is_missing_from_list(asked)
        });
    }

    fn static_pods(&mut self, pods: Vec<Pod>) {
        self.remove_pods(|known| {
            let is_same = |pod: &Pod| pod.mirror_of == known.pod.mirror_of;
            known.pod.mirror_of.is_some() && !pods.iter().any(is_same)
        });
        for pod in pods {
            self.put_pod(Stamp::default(), pod);
        }
    }

    fn namespaces(&mut self, change: Change<Versioned<Namespace>>) {
        let mut changed = HashSet::new();
        match change {
            Change::All(all, asked) => {
                self.effects.came_in_bulk = true;
                for namespace in all {
                    changed.extend(self.namespace(namespace, Origin::List(asked)));
                }
                let namespaces = &mut self.known.namespaces;
                let gone = namespaces.extract_if(|_, (stamp, _)| stamp.is_missing_from_list(asked));
                changed.extend(gone.map(|(name, _)| name));
            }
            Change::Put(namespace) => changed.extend(self.namespace(namespace, Origin::Event)),
            Change::Gone(old) => {
                let gone = self.known.namespaces.remove_entry(&old.object.name);
                changed.extend(gone.map(|(name, _)| name));
            }
        }
        self.mark_pods_in(&changed);
    }

    fn mark_pods_in(&mut self, namespaces: &HashSet<String>) {
        if !namespaces.is_empty() {
            self.mark(Changed::Surroundings, |pod| {
                namespaces.contains(&pod.namespace)
            });
        }
    }

    /// Returns its name if what it says has changed. Otherwise it stays compiled.
    fn namespace(&mut self, new: Versioned<Namespace>, origin: Origin) -> Option<String> {
        let Namespace {
            name,
            annotations,
            labels,
        } = new.object;
        let own = self.known.namespaces.get(&name).cloned();
        if own
            .as_ref()
            .is_some_and(|(own, _)| !own.yields_to(new.version, origin))
        {
            return None;
        }
        let stamp = self.stamp(new.version);
        let (rules, has_changed) = match own {
            Some((_, same)) if same.annotations == annotations && same.labels == labels => {
                (same, false)
            }
            earlier => {
                self.effects.must_store |= earlier.is_some();
                (Arc::new(NamespaceRules::new(annotations, labels)), true)
            }
        };
        self.known.namespaces.insert(name.clone(), (stamp, rules));
        has_changed.then_some(name)
    }

    fn accounts(&mut self, watched: Option<&str>, change: Change<ServiceAccount>) {
        let key = |account: &ServiceAccount| (account.namespace.clone(), account.name.clone());
        let accounts = &mut self.known.accounts;
        let (namespace, name) = match change {
            Change::All(all, _) => {
                let is_watched = |name: &str| watched.is_none_or(|watched| watched == name);
                accounts.retain(|(namespace, _), _| !is_watched(namespace));
                accounts.extend(all.into_iter().map(|new| (key(&new), Arc::new(new))));
                return self.mark(Changed::Surroundings, |pod| is_watched(&pod.namespace));
            }
            Change::Put(new) => {
                let old = accounts.insert(key(&new), Arc::new(new.clone()));
                if old.is_some_and(|old| *old == new) {
                    return;
                }
                key(&new)
            }
            Change::Gone(old) => {
                accounts.remove(&key(&old));
                key(&old)
            }
        };
        self.mark(Changed::Surroundings, |pod| {
            pod.namespace == namespace && pod.service_account == name
        });
    }

    fn rules(&mut self, new: RulesInForce, origin: Origin) {
        let before = self.known.rules.clone();
        let mut rules = RulesInForce::clone(&before);
        let is_last_word =
            matches!(origin, Origin::List(since) if since > self.known.rules_restored);
        if is_last_word && new.newest().is_some() && new.newest() < before.newest() {
            rules.rewind();
        }
        rules.merge(new);
        self.effects.was_newer |= rules.newest() > before.newest();
        if !rules.says_the_same_as(&before) {
            self.effects.must_store = true;
            self.effects.came_in_bulk = before.usable().is_none();
            self.mark(Changed::Rules, |_| true);
        }
        self.known.rules = Arc::new(rules);
    }

    fn checkpoint(&mut self, stored: StoredFacts) {
        let missing = stored.rules.missing_labels(&self.known.rules);
        self.borrow_labels(&stored, missing);
        self.rules(stored.rules, Origin::Checkpoint);
        self.known.rules_restored = self.now;
        let namespaces = stored.namespaces.into_iter();
        let changed = namespaces.filter_map(|new| self.namespace(new, Origin::Checkpoint));
        let changed = changed.collect();
        self.mark_pods_in(&changed);
        for pod in stored.pods {
            self.pod(pod, Origin::Checkpoint);
        }
        self.effects.came_in_bulk = true;
    }

    /// Our copies may be the newer ones, and yet lack the labels that the checkpoint's rules read.
    fn borrow_labels(&mut self, stored: &StoredFacts, missing: MissingLabels) {
        for theirs in stored.pods.iter().filter(|_| missing.pods) {
            if let Some(own) = self.known.pods.get(&theirs.object.uid) {
                let mut pod = Pod::clone(&own.pod);
                pod.labels = theirs.object.labels.clone();
                pod.labels.extend(own.pod.labels.clone());
                self.put_pod(own.stamp, pod);
            }
        }
        let mut changed = HashSet::new();
        for theirs in stored.namespaces.iter().filter(|_| missing.namespaces) {
            if let Some((_, own)) = self.known.namespaces.get_mut(&theirs.object.name) {
                let mut labels = theirs.object.labels.clone();
                labels.extend(own.labels.clone());
                *own = Arc::new(NamespaceRules::new(own.annotations.clone(), labels));
                changed.insert(theirs.object.name.clone());
            }
        }
        self.mark_pods_in(&changed);
    }
}
