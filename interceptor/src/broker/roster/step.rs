//! The pure step by which news changes the roster's facts. It decides nothing.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use super::{
    known::{Known, KnownPod},
    news::{News, Origin, Stamp, StoredFacts},
};
use crate::{
    cluster::Change,
    model::{Namespace, Pod, ServiceAccount, Texts, Versioned},
    policy::{NamespaceRules, RulesInForce},
    support::clock::Moment,
};

/// What has changed about a pod, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Changed {
    Itself,
    /// Its namespace, its service account or the policy.
    OtherFacts,
    Rules,
}

/// Picks pods out. Calls wait for a step, so the writer searches for them afterwards.
pub(super) type Among = Box<dyn Fn(&Pod) -> bool + Send>;

/// What the writer has to do after a step.
#[derive(Default)]
pub(super) struct Effects {
    /// The UIDs of the pods that are new or have changed themselves.
    pub changed_pods: Vec<String>,
    /// The pods whose other facts have changed.
    pub affected: Vec<(Changed, Among)>,
    /// Those pods may have been running for long, so their sessions are in no hurry.
    pub came_in_bulk: bool,
    pub gone: Vec<KnownPod>,
    pub rules_changed: bool,
    /// A namespace that was known says something else now.
    pub namespace_edited: bool,
    pub mirrors_changed: bool,
    /// A fact was newer than the roster's own.
    pub was_newer: bool,
}

/// Stores the facts that the news brings.
pub(super) fn step(known: &mut Known, news: News, now: Moment) -> Effects {
    let effects = Effects::default();
    let mut step = Step {
        known,
        now,
        effects,
    };
    step.take(news);
    step.effects
}

struct Step<'a> {
    known: &'a mut Known,
    now: Moment,
    effects: Effects,
}

impl Step<'_> {
    fn take(&mut self, news: News) {
        match news {
            News::Pods(pods, origin) => {
                self.effects.came_in_bulk = matches!(origin, Origin::List(_));
                pods.into_iter().for_each(|pod| self.pod(pod, origin));
            }
            News::PodGone(Versioned {
                object: uid,
                version,
            }) => {
                self.known.newest_pod = self.known.newest_pod.max(version);
                self.known.mirrors.remove(&uid);
                self.effects.gone.extend(self.known.pods.remove(&uid));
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
                self.affect(Changed::OtherFacts, |_| true);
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

    fn affect(&mut self, changed: Changed, among: impl Fn(&Pod) -> bool + Send + 'static) {
        self.effects.affected.push((changed, Box::new(among)));
    }

    fn pod(&mut self, Versioned { object, version }: Versioned<Pod>, origin: Origin) {
        let Known { pods, mirrors, .. } = &self.known;
        let own = match object.mirror_of {
            Some(_) => mirrors.get(&object.uid).map(|(stamp, _)| *stamp),
            None => pods.get(&object.uid).map(|known| known.stamp),
        };
        let is_newer = match (own, origin) {
            (Some(own), _) => own.yields_to(version, origin),
            // If it is older than what the API server has told us, we have heard of its deletion.
            (None, Origin::Node) => version >= self.known.newest_pod,
            (None, _) => true,
        };
        if !matches!(origin, Origin::Node) {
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
                known.pod = compact(&pod);
            }
            None => {
                let known = KnownPod {
                    stamp,
                    pod: compact(&pod),
                    entry: None,
                };
                self.known.pods.insert(uid.clone(), known);
            }
        }
        self.effects.changed_pods.push(uid);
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
            Change::All(all, asked, _) => {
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
        self.affect_pods_in(changed);
    }

    fn affect_pods_in(&mut self, namespaces: HashSet<String>) {
        if !namespaces.is_empty() {
            self.affect(Changed::OtherFacts, move |pod| {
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
                self.effects.namespace_edited |= earlier.is_some();
                (Arc::new(NamespaceRules::new(annotations, labels)), true)
            }
        };
        self.known.namespaces.insert(name.clone(), (stamp, rules));
        has_changed.then_some(name)
    }

    fn accounts(&mut self, watched: Option<&'static str>, change: Change<ServiceAccount>) {
        let key = |account: &ServiceAccount| (account.namespace.clone(), account.name.clone());
        let accounts = &mut self.known.accounts;
        let (namespace, name) = match change {
            Change::All(all, ..) => {
                let is_watched = move |name: &str| watched.is_none_or(|watched| watched == name);
                accounts.retain(|(namespace, _), _| !is_watched(namespace));
                accounts.extend(all.into_iter().map(|new| (key(&new), Arc::new(new))));
                return self.affect(Changed::OtherFacts, move |pod| is_watched(&pod.namespace));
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
        self.affect(Changed::OtherFacts, move |pod| {
            pod.namespace == namespace && pod.service_account == name
        });
    }

    fn rules(&mut self, new: RulesInForce, origin: Origin) {
        let before = self.known.rules.clone();
        let mut rules = RulesInForce::clone(&before);
        let is_fresh = matches!(origin, Origin::List(asked) if asked > self.known.rules_restored);
        // A fresh answer with a lower version means that etcd has been restored.
        if is_fresh && new.newest().is_some() && new.newest() < before.newest() {
            rules.rewind();
        }
        rules.merge(new);
        self.effects.was_newer |= rules.newest() > before.newest();
        if !rules.says_the_same_as(&before) {
            self.effects.rules_changed = true;
            self.effects.was_newer = true;
            self.effects.came_in_bulk = !before.are_usable();
            self.affect(Changed::Rules, |_| true);
        }
        self.known.rules = Arc::new(rules);
    }

    fn checkpoint(&mut self, stored: StoredFacts) {
        // Each agent keeps only the labels that its own rules read, so even an older copy has some to give.
        let we_lack = stored.rules.missing_labels(&self.known.rules);
        let they_lack = self.known.rules.missing_labels(&stored.rules);
        self.rules(stored.rules, Origin::Node);
        self.known.rules_restored = self.now;

        let mut changed = HashSet::new();
        for mut theirs in stored.namespaces {
            let Namespace { name, labels, .. } = &mut theirs.object;
            if let Some((_, own)) = self.known.namespaces.get_mut(name) {
                let mut own_labels = own.labels.clone();
                own_labels.extend(lent(&*labels, &own.labels, &we_lack.namespaces));
                labels.extend(lent(&own.labels, &*labels, &they_lack.namespaces));
                if own_labels != own.labels {
                    *own = Arc::new(NamespaceRules::new(own.annotations.clone(), own_labels));
                    changed.insert(name.clone());
                }
            }
            changed.extend(self.namespace(theirs, Origin::Node));
        }
        self.effects.was_newer |= !changed.is_empty();
        self.affect_pods_in(changed);

        if self.known.newest_pod == 0 && !stored.pods.is_empty() {
            // All that we have is from an earlier checkpoint.
            let staying: HashSet<_> = stored.pods.iter().map(|pod| &pod.object.uid).collect();
            self.remove_pods(|own| own.pod.mirror_of.is_none() && !staying.contains(&own.pod.uid));
        }
        for mut theirs in stored.pods {
            let Pod { uid, labels, .. } = &mut theirs.object;
            if let Some(own) = self.known.pods.get(uid) {
                let mut pod = Pod::clone(&own.pod);
                pod.labels
                    .extend(lent(&*labels, &own.pod.labels, &we_lack.pods));
                labels.extend(lent(&own.pod.labels, &*labels, &they_lack.pods));
                self.put_pod(own.stamp, pod);
            }
            self.pod(theirs, Origin::Node);
        }
        self.effects.was_newer |= !self.effects.changed_pods.is_empty();
        self.effects.came_in_bulk = true;
    }
}

/// The original lies among the freed remains of its JSON, and would keep their pages in memory.
fn compact(pod: &Pod) -> Arc<Pod> {
    Arc::new(pod.clone())
}

/// The labels with these `keys` that the `lender` has, and the `borrower` lacks.
fn lent<'a, Labels: IntoIterator<Item = (&'a String, &'a String)>>(
    lender: Labels,
    borrower: Labels,
    keys: &BTreeSet<String>,
) -> Texts {
    let present: BTreeSet<_> = borrower.into_iter().map(|(key, _)| key).collect();
    let is_wanted = |(key, _): &(&String, _)| keys.contains(*key) && !present.contains(key);
    let wanted = lender.into_iter().filter(is_wanted);
    wanted
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}
