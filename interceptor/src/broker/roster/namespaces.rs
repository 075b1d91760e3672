//! The roster's namespaces. A change to one has its pods decided about anew.

use std::{collections::HashSet, sync::Arc};

use super::{Arrival, KnownNamespace, Roster};
use crate::{cluster::Change, model::Namespace, policy::NamespaceRules};

impl Roster {
    /// As it was last heard of.
    pub fn namespace(&self, name: &str) -> Option<Namespace> {
        let known = self.known.read();
        let KnownNamespace { version, rules } = known.namespaces.get(name)?;
        Some(Namespace {
            name: name.into(),
            annotations: rules.annotations.clone(),
            labels: rules.labels.clone(),
            version: *version,
        })
    }

    /// The names of all that it has.
    pub fn known_namespaces(&self) -> HashSet<String> {
        self.known.read().namespaces.keys().cloned().collect()
    }

    /// The names of those that its pods are in.
    pub fn namespaces_of_pods(&self) -> HashSet<String> {
        let known = self.known.read();
        let names: HashSet<_> = known
            .pods
            .values()
            .map(|entry| &entry.pod.namespace)
            .collect();
        names.into_iter().cloned().collect()
    }

    /// Takes what the API server, or the checkpoint, says of namespaces.
    pub fn on_namespaces(&self, change: Change<Namespace>) {
        match change {
            Change::All(all) => self.on_namespaces_among(all, |_| true),
            Change::Put(new) => self.change_namespaces(Arrival::Alone, || {
                // A lookup and the watch can overtake each other.
                let is_stale = self
                    .known
                    .read()
                    .namespaces
                    .get(&new.name)
                    .is_some_and(|old| old.version > new.version);
                (!is_stale)
                    .then(|| self.put_namespace(new))
                    .flatten()
                    .into_iter()
                    .collect()
            }),
            Change::Gone(old) => self.change_namespaces(Arrival::Alone, || {
                self.known
                    .write()
                    .namespaces
                    .remove(&old.name)
                    .map(|_| old.name)
                    .into_iter()
                    .collect()
            }),
        }
    }

    /// Of the namespaces that were asked for, only those that were `found` exist.
    pub fn on_namespaces_among(&self, found: Vec<Namespace>, was_asked: impl Fn(&String) -> bool) {
        self.change_namespaces(Arrival::Listed, || {
            let listed: HashSet<_> = found.iter().map(|namespace| &namespace.name).collect();
            let mut known = self.known.write();
            let gone = known
                .namespaces
                .extract_if(|name, _| was_asked(name) && !listed.contains(name));
            let mut changed: HashSet<_> = gone.map(|(name, _)| name).collect();
            drop(known);
            changed.extend(
                found
                    .into_iter()
                    .filter_map(|namespace| self.put_namespace(namespace)),
            );
            changed
        });
    }

    /// Drops those that are unwanted, unless a pod has come into them meanwhile.
    pub fn forget_namespaces(&self, is_unwanted: impl Fn(&String) -> bool) {
        let _turn = self.turn.lock();
        let in_use = self.namespaces_of_pods();
        self.known
            .write()
            .namespaces
            .retain(|name, _| in_use.contains(name) || !is_unwanted(name));
    }

    /// `change` returns the names of those that it has changed.
    fn change_namespaces(&self, arrival: Arrival, change: impl FnOnce() -> HashSet<String>) {
        let turn = self.turn.lock();
        let changed = change();
        drop(turn);
        if !changed.is_empty() {
            self.reconsider(|pod| changed.contains(&pod.namespace), arrival);
        }
    }

    /// Returns its name if its rules have changed. Otherwise they stay compiled.
    fn put_namespace(
        &self,
        Namespace {
            name,
            annotations,
            labels,
            version,
        }: Namespace,
    ) -> Option<String> {
        let mut known = self.known.write();
        if let Some(same) = known
            .namespaces
            .get_mut(&name)
            .filter(|old| old.rules.annotations == annotations && old.rules.labels == labels)
        {
            same.version = version;
            return None;
        }
        let rules = Arc::new(NamespaceRules::new(annotations, labels));
        known
            .namespaces
            .insert(name.clone(), KnownNamespace { version, rules });
        Some(name)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        broker::{Cache, Fetch, tests::FakeSource},
        model::{Few, Pod},
        policy::{ALLOWED_ROLES, Policy, ROLE},
        settings::tests::policy,
    };

    fn shop(allowed: &str) -> Namespace {
        Namespace {
            name: "shop".into(),
            annotations: [(ALLOWED_ROLES.into(), allowed.into())].into(),
            ..Namespace::default()
        }
    }

    fn pod(role: &str, container_id: Option<&str>) -> Pod {
        Pod {
            uid: "uid".into(),
            namespace: "shop".into(),
            annotations: Few::from_iter([(ROLE.into(), role.into())]),
            containers: Few::from_iter([("app".into(), container_id.map(Into::into))]),
            ..Pod::default()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_that_changes_in_the_midst_of_an_edit_keeps_a_session_that_it_may_have() {
        for (allowed, role, keeps_it) in [
            ("app, other", "app", true),
            ("app, other", "other", false),
            ("other", "app", false),
        ] {
            let server = FakeSource::new();
            let policy = Policy {
                delegate: true,
                ..policy(&[])
            };
            let spread = Duration::ZERO;
            let roster = Roster::new(policy, Cache::new(server.clone()), Fetch::Ahead { spread });
            roster.on_namespaces(Change::Put(shop("app")));
            roster.on_pods(Change::Put(pod("app", None)));
            tokio::time::sleep(Duration::from_secs(1)).await;

            server.set_down(true);
            // The edit is known, and the namespace's pods have yet to be decided about anew.
            roster.put_namespace(shop(allowed));
            roster.on_pods(Change::Put(pod(role, Some("started"))));
            let is_served = roster.get("uid").unwrap().is_served();
            assert_eq!(is_served, keeps_it, "{role} among {allowed}");
        }
    }
}
