//! Pod events, missed events and relists, policy changes, STS faults and clock jumps, mixed at
//! random on paused time. Two promises are checked after every step, against a model:
//!
//! - never the wrong role: a pod gets what the objects last heard grant it, or nothing;
//! - an outage changes nothing until it must: a session is served until it expires, and no longer.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    Roster,
    tests::{FakeSource, roster},
};
use crate::{
    cluster::Change,
    model::{FailureKind, Few, Namespace, Pod, Session, Versioned},
    policy::{ALLOWED_ROLES, EXTERNAL_ID, ROLE},
    settings::tests::policy,
    support::clock::{self, Moment},
};

const ROLES: [&str; 3] = ["red", "green", "blue"];
const NAMESPACES: [&str; 2] = ["a", "b"];

#[derive(Clone, Default)]
struct Objects {
    pods: BTreeMap<String, Pod>,
    namespaces: BTreeMap<String, Namespace>,
}

impl Objects {
    /// The role, external ID and namespace of the session that a pod should have.
    fn grant(&self, pod: &Pod) -> Option<[String; 3]> {
        let role = pod.annotations.get(ROLE)?;
        let allowed =
            self.namespaces.get(&pod.namespace)?.annotations[ALLOWED_ROLES].contains(role);
        let external_id = pod.annotations.get(EXTERNAL_ID)?;
        allowed.then(|| [role, external_id, &pod.namespace].map(String::clone))
    }
}

/// Events arrive in order here, so one version serves for all.
fn versioned<T>(object: T) -> Versioned<T> {
    Versioned { object, version: 1 }
}

fn list<T: Clone>(objects: &BTreeMap<String, T>) -> Change<Versioned<T>> {
    let all = objects.values().cloned().map(versioned);
    Change::All(all.collect(), Moment::now(), 0)
}

struct Simulation {
    random: fastrand::Rng,
    roster: Arc<Roster>,
    sts: Arc<FakeSource>,
    truth: Objects,
    heard: Objects,
    watching: bool,
    version: u64,
    /// Until when each pod has been promised a session, and for which grant.
    promised: BTreeMap<String, ([String; 3], Timestamp)>,
    served: usize,
}

impl Simulation {
    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.random.usize(..among.len())].clone()
    }

    async fn put_pod(&mut self, uid: String, namespace: String) {
        let mut annotations =
            Few::from_iter([(EXTERNAL_ID.into(), self.pick(&["one", "two"]).into())]);
        annotations
            .extend((self.random.u8(..5) > 0).then(|| (ROLE.into(), self.pick(&ROLES).into())));
        // Every pod has the same name, which must not matter.
        let pod = Pod {
            uid: uid.clone(),
            namespace,
            name: "app".into(),
            annotations,
            ..Pod::default()
        };
        self.truth.pods.insert(uid.clone(), pod.clone());
        if self.watching {
            self.heard.pods.insert(uid, pod.clone());
            self.roster.on_pods(Change::Put(versioned(pod))).await;
        }
    }

    async fn step(&mut self) {
        self.version += 1;
        let some_pod = self
            .truth
            .pods
            .values()
            .nth(self.random.usize(..8))
            .cloned();
        let name = self.pick(&NAMESPACES).to_owned();
        match (self.random.u8(..12), some_pod) {
            (0..=2, None) => self.put_pod(self.version.to_string(), name).await,
            (0 | 1, Some(pod)) => self.put_pod(pod.uid, pod.namespace).await,
            (2, Some(pod)) => {
                self.truth.pods.remove(&pod.uid);
                if self.watching {
                    self.heard.pods.remove(&pod.uid);
                    self.roster.on_pods(Change::Gone(versioned(pod))).await;
                }
            }
            (3, _) => {
                let allowed: Vec<_> = ROLES
                    .into_iter()
                    .filter(|_| self.random.u8(..4) > 0)
                    .collect();
                let annotations = [(ALLOWED_ROLES.into(), format!("{allowed:?}"))].into();
                let namespace = Namespace {
                    labels: [].into(),
                    name: name.clone(),
                    annotations,
                };
                self.truth
                    .namespaces
                    .insert(name.clone(), namespace.clone());
                if self.watching {
                    self.heard.namespaces.insert(name, namespace.clone());
                    self.roster
                        .on_namespaces(Change::Put(versioned(namespace)))
                        .await;
                }
            }
            (4, _) => self.watching = false,
            (5 | 6, _) => {
                self.heard.pods = self.truth.pods.clone();
                self.roster.on_pods(list(&self.truth.pods)).await;
                self.check();
                self.heard.namespaces = self.truth.namespaces.clone();
                self.roster
                    .on_namespaces(list(&self.truth.namespaces))
                    .await;
                self.watching = true;
            }
            (7, _) => {
                *self.sts.fault.lock() = self.pick(&[
                    None,
                    None,
                    Some(FailureKind::Unavailable),
                    Some(FailureKind::Denied),
                ])
            }
            (8, _) => clock::jump(SignedDuration::from_mins(
                self.pick(&[0, 0, -90, -10, 10, 90]),
            )),
            _ => tokio::time::sleep(Duration::from_secs(self.pick(&[1, 30, 600, 1500]))).await,
        }
        // Slower than the limit on a pod's changes of role.
        tokio::time::sleep(Duration::from_secs(20)).await;
    }

    fn session(&self, uid: &str) -> Option<Arc<Session>> {
        self.roster
            .get(uid)?
            .assignments()
            .next()?
            .1
            .leased()?
            .session()
    }

    fn check(&mut self) {
        let mut promised = BTreeMap::new();
        for (uid, pod) in &self.heard.pods {
            let grant = self.heard.grant(pod);
            let session = self.session(uid);
            let Some(grant) = grant else {
                assert!(session.is_none(), "pod {uid} has a session without a grant");
                continue;
            };
            match (
                session,
                self.promised
                    .remove(uid)
                    .filter(|(earlier, _)| *earlier == grant),
            ) {
                (Some(session), _) => {
                    let [role, external_id, namespace] = &grant;
                    let asked = session.token.expose();
                    assert_eq!(session.role.name(), role, "pod {uid} has the wrong role");
                    assert!(
                        asked.contains(&format!("external_id: Some({external_id:?})"))
                            && asked.contains(&format!("\"{namespace}@")),
                        "pod {uid} has {asked}"
                    );
                    assert!(
                        session.expires > clock::true_time(),
                        "pod {uid} has an expired session"
                    );
                    promised.insert(uid.clone(), (grant, session.expires));
                    self.served += 1;
                }
                // A clock that runs fast ends a session early, and one that ran fast may have.
                (None, Some((_, expires))) => {
                    let latest =
                        clock::true_time().max(clock::now()) + SignedDuration::from_mins(11);
                    assert!(
                        expires < latest,
                        "pod {uid} lost a session that lasts until {expires}"
                    );
                }
                (None, None) => {}
            }
        }
        self.promised = promised;
        let wanted: BTreeSet<_> = self
            .heard
            .pods
            .values()
            .filter_map(|pod| self.heard.grant(pod))
            .collect();
        assert_eq!(
            self.roster.cache.leases().len(),
            wanted.len(),
            "one session for each distinct grant"
        );
        assert_eq!(self.roster.select(|_| true).len(), self.heard.pods.len());
    }
}

#[tokio::test(start_paused = true)]
async fn promises_hold_through_any_mix_of_faults() {
    for seed in 0..40 {
        println!("seed {seed}");
        fastrand::seed(seed);
        clock::jump(SignedDuration::ZERO);
        let sts = FakeSource::new();
        let mut simulation = Simulation {
            random: fastrand::Rng::with_seed(seed),
            roster: roster(policy(&[]), sts.clone()),
            sts,
            truth: Objects::default(),
            heard: Objects::default(),
            watching: true,
            version: 0,
            promised: BTreeMap::new(),
            served: 0,
        };
        for _ in 0..300 {
            simulation.step().await;
            simulation.check();
        }
        assert!(
            simulation.served > 50,
            "the run served too little to prove anything"
        );

        // Once the faults end, every granted pod is served again.
        clock::jump(SignedDuration::ZERO);
        simulation.sts.set_down(false);
        tokio::time::sleep(Duration::from_secs(601)).await;
        for (uid, pod) in &simulation.heard.pods {
            assert_eq!(
                simulation.session(uid).is_some(),
                simulation.heard.grant(pod).is_some(),
                "pod {uid}"
            );
        }
    }
}
