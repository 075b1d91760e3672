//! Puts the node's static pods in the roster, on the node's own word.
//!
//! A mirror pod is anyone's to write, and does not exist while the API server is down. So the
//! container runtime says which pods are static, and what their annotations are.

use std::{collections::HashMap, fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{sync::Mutex, time::timeout};
use tracing::warn;

use super::Roster;
use crate::{
    identity::{Callers, PodCgroup, runtime::Runtime},
    model::Pod,
};

/// A static pod that never calls is listed, and one that has gone is forgotten, within this time.
const SURVEY_PERIOD: Duration = Duration::from_secs(2);

/// What the runtime said of a pod. It never changes.
enum Origin {
    ApiServer,
    Static(Box<Pod>),
}

/// The node's knowledge of its static pods.
pub struct StaticPods {
    runtime: Arc<Runtime>,
    log_folders: PathBuf,
    node: String,
    callers: Arc<Callers>,
    roster: Arc<Roster>,
    /// By UID, for the pods that have a cgroup and no object.
    origins: Mutex<HashMap<String, Origin>>,
    warning: parking_lot::Mutex<Option<String>>,
}

impl StaticPods {
    /// `log_folders` is the kubelet's, which is read only when the runtime cannot be asked.
    pub fn new(
        runtime: Arc<Runtime>,
        log_folders: PathBuf,
        node: String,
        callers: Arc<Callers>,
        roster: Arc<Roster>,
    ) -> Self {
        Self {
            runtime,
            log_folders,
            node,
            callers,
            roster,
            origins: Mutex::default(),
            warning: None.into(),
        }
    }

    /// Why a static pod is not fully known.
    pub fn warning(&self) -> Option<String> {
        self.warning.lock().clone()
    }

    /// Surveys now and then, and whenever a mirror changes.
    pub(super) async fn follow(self: Arc<Self>) {
        loop {
            let _ = timeout(SURVEY_PERIOD, self.roster.mirrors_changed()).await;
            self.survey().await;
        }
    }

    /// Asks about each pod that runs here without an object, and gives the roster those that are static.
    pub(super) async fn survey(&self) {
        let mut origins = self.origins.lock().await;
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
        origins.retain(|uid, _| cgroups.iter().any(|cgroup| cgroup.uid == *uid));

        let mut asking = Ok(());
        let mut warning = None;
        let mut pods = Vec::new();
        for cgroup in &cgroups {
            if asking.is_ok() && !origins.contains_key(&cgroup.uid) {
                let origin = self.ask_runtime(&cgroup.uid).await;
                asking = origin.map(|origin| {
                    origins.extend(origin.map(|origin| (cgroup.uid.clone(), origin)))
                });
            }
            match (origins.get(&cgroup.uid), &asking) {
                (Some(Origin::Static(pod)), _) => pods.push(self.with_mirror(Pod::clone(pod))),
                (None, Err(error)) if cgroup.is_static() => {
                    pods.extend(self.without_runtime(cgroup));
                    warning = Some(format!(
                        "cannot ask the container runtime about static pods (set --runtime-socket): {error:#}"
                    ));
                }
                _ => {}
            }
        }
        self.roster.on_static_pods(pods);
        self.report(warning);
    }

    async fn ask_runtime(&self, uid: &str) -> Result<Option<Origin>> {
        let interest = self.roster.policy.interest();
        Ok(self.runtime.sandbox(uid).await?.map(|sandbox| {
            if !sandbox.is_static {
                return Origin::ApiServer;
            }
            Origin::Static(Box::new(Pod {
                // All of them, since it is read only once and later rules may name any.
                labels: sandbox.labels.into_iter().collect(),
                annotations: interest
                    .annotations(sandbox.annotations)
                    .into_iter()
                    .collect(),
                host_network: sandbox.host_network,
                ..self.bare(uid, sandbox.namespace, sandbox.name)
            }))
        }))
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
        let (namespace, name) = self.logged_name(&cgroup.uid)?;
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

    /// The kubelet keeps each pod's logs in `NAMESPACE_NAME_UID`, which no ordinary pod can write to.
    fn logged_name(&self, uid: &str) -> Option<(String, String)> {
        fs::read_dir(&self.log_folders)
            .ok()?
            .flatten()
            .find_map(|folder| {
                let folder = folder.file_name().into_string().ok()?;
                let (namespace, name) = folder
                    .strip_suffix(uid)?
                    .strip_suffix('_')?
                    .split_once('_')?;
                Some((namespace.into(), name.into()))
            })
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

    fn report(&self, warning: Option<String>) {
        let before = std::mem::replace(&mut *self.warning.lock(), warning.clone());
        if let Some(warning) = warning.filter(|_| before.is_none()) {
            warn!("{warning}");
        }
    }
}
