//! Finds the pod of a cgroup in the roster, and asks the API server when the watch is behind.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{Entry, Roster};
use crate::{
    caller::{Callers, PodCgroup},
    cluster::{Api, Change, Namespace, Pod, Resource, StaticPods, Watch},
    policy::{Decision, Ruling},
};

/// The kubelet's watch and ours race, and ours is usually just behind.
const WATCH_LAG: Duration = Duration::from_millis(20);
/// How long the answer to one pod's question stands.
const MEMORY: Duration = Duration::from_secs(5);

pub struct Finder {
    pub roster: Arc<Roster>,
    pub pods: Arc<Watch>,
    pub namespaces: Arc<Watch>,
    api: Arc<Api>,
    static_pods: StaticPods,
    callers: Arc<Callers>,
}

/// What was last asked on one pod's behalf. Its calls share each question.
#[derive(Default)]
pub struct Search {
    /// When the node's pods were listed, and whether that worked.
    listed: Mutex<Option<(Instant, bool)>>,
    namespace_read: Mutex<Option<Instant>>,
}

impl Finder {
    /// Starts the watches that fill the roster.
    pub fn start(
        roster: Arc<Roster>,
        api: Arc<Api>,
        node: &str,
        period: Duration,
        static_pods: StaticPods,
        callers: Arc<Callers>,
    ) -> Self {
        let (keep, for_pods, for_namespaces) = (roster.policy.keep(), roster.clone(), roster.clone());
        let here = Resource::with_field::<Pod>("spec.nodeName", node);
        let pods = Watch::start(&api, here, period, keep.clone(), move |change| for_pods.on_pods(change));
        let all = Resource::all::<Namespace>();
        let namespaces =
            Watch::start(&api, all, period, keep, move |change| for_namespaces.on_namespaces(change));
        Self { roster, pods, namespaces, api, static_pods, callers }
    }

    /// Asks nobody.
    pub fn find(&self, cgroup: &PodCgroup) -> Option<Arc<Entry>> {
        let uid = &cgroup.uid;
        if let Some(entry) = self.roster.get(uid) {
            return Some(entry).filter(|entry| entry.pod.mirror_of.is_none());
        }
        let mirrors = self.roster.select(|pod| pod.mirror_of.as_ref() == Some(uid));
        mirrors.into_iter().find(|mirror| self.static_pods.confirms(&mirror.pod, uid)).or_else(|| {
            // With no mirror its annotations are unknown, so an exemption is all that it can have.
            let pod = cgroup.is_static().then(|| self.static_pods.find(uid))??;
            let pod = Pod { host_network: self.callers.is_on_host_network(cgroup), ..pod };
            let ruling = Ruling::Pod(Decision::Exempt(self.roster.policy.exemption(&pod)?));
            Some(Arc::new(Entry::new(pod, ruling, None)))
        })
    }

    /// Waits for the pod. Returns `None` only when the API server says that there is no such pod.
    pub async fn search(&self, cgroup: &PodCgroup, search: &Search) -> Option<Arc<Entry>> {
        let absent = async {
            let mut listed = search.listed.lock().await;
            if listed.is_none_or(|(at, _)| at.elapsed() > MEMORY) {
                sleep(WATCH_LAG).await;
                *listed = Some((Instant::now(), false));
                *listed = Some((Instant::now(), self.pods.relist().await));
            }
            // A static pod starts before its mirror is made.
            listed.is_some_and(|(_, worked)| worked) && !cgroup.is_static()
        };
        tokio::select! {
            biased;
            entry = self.until(cgroup, |_| true) => Some(entry),
            true = absent => self.find(cgroup),
        }
    }

    /// Waits until the pod's entry is as wanted.
    pub async fn until(&self, cgroup: &PodCgroup, wanted: impl Fn(&Arc<Entry>) -> bool) -> Arc<Entry> {
        let mut changes = self.roster.changes();
        loop {
            if let Some(entry) = self.find(cgroup).filter(&wanted) {
                return entry;
            }
            let _ = changes.changed().await;
        }
    }

    /// Reads a namespace that refuses a pod, in case the watch has missed a new permission.
    pub async fn reread_namespace(&self, name: &str, search: &Search) {
        let mut read = search.namespace_read.lock().await;
        if read.is_none_or(|at| at.elapsed() > MEMORY * 12) {
            *read = Some(Instant::now());
            if let Ok(Some(namespace)) = self.api.get(None, name, &self.roster.policy.keep()).await {
                self.roster.on_namespaces(Change::Put(namespace));
            }
        }
    }
}
