//! Puts the node's static pods in the roster, on the node's own word.
//!
//! A mirror pod is anyone's to write, and does not exist while the API server is down. So the
//! container runtime says which pods are static, and what their annotations are.
//!
//! Until pods have been listed, its word also lets in those that are exempt: the way to the API server
//! may lead through a CNI that needs the node's role.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::{sync::Mutex, time::timeout};

use super::Roster;
use crate::{
    cluster::Watch,
    identity::{Callers, Kubelet, PodCgroup, runtime::Runtime},
    model::Pod,
    support::warning::Warning,
};

/// A static pod that never calls is listed, and one that has gone is forgotten, within this time.
const SURVEY_PERIOD: Duration = Duration::from_secs(2);

/// The node's knowledge of its static pods.
pub struct StaticPods {
    runtime: Arc<Runtime>,
    kubelet: Kubelet,
    node: String,
    callers: Arc<Callers>,
    roster: Arc<Roster>,
    /// What the runtime said of the pods that have a cgroup and no object, by UID. It never changes.
    described: Mutex<HashMap<String, Pod>>,
    has_surveyed: AtomicBool,
    /// Why a static pod is not fully known.
    pub warning: Warning,
}

impl StaticPods {
    pub fn new(
        runtime: Arc<Runtime>,
        kubelet: Kubelet,
        node: String,
        callers: Arc<Callers>,
        roster: Arc<Roster>,
    ) -> Self {
        Self {
            runtime,
            kubelet,
            node,
            callers,
            roster,
            described: Mutex::default(),
            has_surveyed: AtomicBool::new(false),
            warning: Warning::default(),
        }
    }

    /// Whether the roster has been told of static pods at least once.
    pub fn are_known(&self) -> bool {
        self.has_surveyed.load(Ordering::Acquire)
    }

    /// Surveys now and then, and whenever a mirror changes.
    pub(super) async fn follow(self: Arc<Self>, listing: Arc<Watch>) {
        loop {
            let _ = timeout(SURVEY_PERIOD, self.roster.mirrors_changed()).await;
            self.survey(&listing).await;
        }
    }

    /// Asks about each pod that runs here without an object, and gives the roster those that are static.
    pub(super) async fn survey(&self, listing: &Watch) {
        let mut described = self.described.lock().await;
        let has_object = |uid: &str| {
            self.roster
                .get(uid)
                .is_some_and(|entry| entry.pod.mirror_of.is_none())
        };
        let mut cgroups: Vec<_> = self
            .callers
            .pods()
            .into_iter()
            .map(|(cgroup, _)| cgroup)
            .collect();
        cgroups.retain(|cgroup| !has_object(&cgroup.uid));
        // Those that look static come first, in case the runtime stops answering.
        cgroups.sort_by_key(|cgroup| !cgroup.is_static());
        described.retain(|uid, _| cgroups.iter().any(|cgroup| cgroup.uid == *uid));

        let mut asking = Ok(());
        let mut warning = None;
        let mut pods = Vec::new();
        for cgroup in &cgroups {
            if asking.is_ok() && !described.contains_key(&cgroup.uid) {
                let answer = self.ask_runtime(&cgroup.uid).await;
                asking =
                    answer.map(|pod| described.extend(pod.map(|pod| (cgroup.uid.clone(), pod))));
            }
            match (described.get(&cgroup.uid), &asking) {
                (Some(pod), _) if pod.mirror_of.is_some() => {
                    pods.push(self.with_mirror(pod.clone()))
                }
                (Some(pod), _) if !listing.health().listed => self.admit_if_exempt(pod).await,
                (None, Err(error)) if cgroup.is_static() => {
                    pods.extend(self.without_runtime(cgroup));
                    warning = Some(format!(
                        "cannot ask the container runtime about static pods (set --runtime-socket): {error:#}"
                    ));
                }
                _ => {}
            }
        }
        self.roster.on_static_pods(pods).await;
        self.has_surveyed.store(true, Ordering::Release);
        self.warning.set(warning);
    }

    async fn ask_runtime(&self, uid: &str) -> Result<Option<Pod>> {
        let Some(sandbox) = self.runtime.sandbox(uid).await? else {
            return Ok(None);
        };
        let annotations = self
            .roster
            .policy
            .interest()
            .annotations(sandbox.annotations.into_iter().collect());
        let pod = Pod {
            // All of them, since it is read only once and later rules may name any.
            labels: sandbox.labels.into_iter().collect(),
            annotations: annotations.into_iter().collect(),
            host_network: sandbox.host_network,
            ..self.bare(uid, sandbox.namespace, sandbox.name)
        };
        if sandbox.is_static {
            return Ok(Some(pod));
        }
        Ok(Some(Pod {
            mirror_of: None,
            service_account: self.kubelet.service_account(uid).unwrap_or_default(),
            ..pod
        }))
    }

    /// The runtime does not say whether a pod brings credentials, so only the node's network gets a preset.
    async fn admit_if_exempt(&self, pod: &Pod) {
        let roster = &self.roster;
        let is_exempt = roster.with_facts(pod, |facts| {
            let matched = roster.policy.matched(facts);
            matched.exemption().is_some() && (pod.host_network || matched.is_exempt_in_any_case())
        });
        if is_exempt && roster.get(&pod.uid).is_none() {
            roster.on_unlisted_pod(pod.clone()).await;
        }
    }

    /// The mirror adds what grants nothing: the UID that Events need, the containers' IDs, and whether it needs a wire.
    fn with_mirror(&self, pod: Pod) -> Pod {
        match self.roster.mirror_of(&pod) {
            Some(Pod {
                uid,
                containers,
                bypasses,
                has_runtime_class,
                privileged,
                ..
            }) => Pod {
                uid,
                containers,
                bypasses,
                has_runtime_class,
                privileged,
                ..pod
            },
            None => pod,
        }
    }

    /// The UID's form shows that the pod is static, and the kubelet's log folder gives its name.
    fn without_runtime(&self, cgroup: &PodCgroup) -> Option<Pod> {
        let (namespace, name) = self.kubelet.logged_name(&cgroup.uid)?;
        let host_network = self.callers.is_on_host_network(cgroup);
        let pod = Pod {
            host_network,
            ..self.bare(&cgroup.uid, namespace, name)
        };
        match self.roster.mirror_of(&pod) {
            Some(mirror) => Some(Pod {
                host_network,
                ..mirror
            }),
            // Its annotations are unknown, so it can have only what does not rest on them.
            None => {
                let roster = &self.roster;
                let is_exempt = roster.with_facts(&pod, |facts| {
                    roster.policy.matched(facts).is_exempt_in_any_case()
                });
                is_exempt.then_some(pod)
            }
        }
    }

    fn bare(&self, uid: &str, namespace: String, name: String) -> Pod {
        Pod {
            uid: uid.into(),
            mirror_of: Some(uid.into()),
            namespace,
            name,
            node: self.node.clone(),
            // A static pod can name none, and this is what its mirror is read as.
            service_account: "default".into(),
            ..Pod::default()
        }
    }
}
