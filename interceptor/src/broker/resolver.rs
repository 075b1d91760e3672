//! Finds the pod of a cgroup in the roster, and asks the API server when the watch is behind.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{Entry, Roster, StaticPods, own_namespaces::OwnNamespaces};
use crate::{
    cluster::{Api, Resource, Watch},
    identity::PodCgroup,
    model::Pod,
    policy::Pending,
    support::background::Threads,
};

/// The kubelet's watch and ours race, and ours is usually just behind.
const WATCH_LAG: Duration = Duration::from_millis(20);
/// How long the answer to one pod's question stands.
const MEMORY: Duration = Duration::from_secs(5);
/// The same for its namespace. A refused pod often keeps asking, and the watch will catch up.
const NAMESPACE_MEMORY: Duration = Duration::from_secs(60);

/// The roster of one node, and the watches that fill it.
pub struct PodResolver {
    pub roster: Arc<Roster>,
    pub pods: Arc<Watch>,
    pub namespaces: Arc<Watch>,
    own_namespaces: Arc<OwnNamespaces>,
    pub static_pods: Arc<StaticPods>,
    threads: Threads,
}

/// What was last asked on one pod's behalf. Its calls share each question.
#[derive(Default)]
pub struct Search {
    /// When the node's pods were listed, and whether that worked.
    listed: Mutex<Option<(Instant, bool)>>,
    /// It is locked while a read is under way.
    namespace_read: Arc<Mutex<Option<Instant>>>,
}

impl PodResolver {
    /// Starts the watches that fill the roster.
    pub fn start(
        roster: Arc<Roster>,
        api: Arc<Api>,
        node: &str,
        period: Duration,
        static_pods: StaticPods,
        threads: Threads,
    ) -> Arc<Self> {
        let pods = {
            let _there = threads.pods.enter();
            let own = Resource::with_field::<Pod>("spec.nodeName", node);
            roster.follow_pods(&api, own, period)
        };

        let (own_namespaces, namespaces) = {
            let _there = threads.namespaces.enter();
            OwnNamespaces::start(roster.clone(), &api, period, pods.clone())
        };
        let static_pods = Arc::new(static_pods);
        threads.pods.spawn(static_pods.clone().follow(pods.clone()));
        Arc::new(Self {
            roster,
            pods,
            namespaces,
            own_namespaces,
            static_pods,
            threads,
        })
    }

    /// The pod as the roster has it now.
    pub fn find(&self, cgroup: &PodCgroup) -> Option<Arc<Entry>> {
        self.roster.get(&cgroup.uid)
    }

    /// Returns once the roster has every static pod that runs now.
    pub async fn survey_static_pods(&self) {
        let (static_pods, listing) = (self.static_pods.clone(), self.pods.clone());
        let _ = self
            .threads
            .pods
            .spawn(async move { static_pods.survey(&listing).await })
            .await;
    }

    /// Returns when the pod has been decided about, or the API server has neither it nor its namespace.
    pub async fn wait_for_decision(&self, cgroup: &PodCgroup, search: &Search) {
        if self.search(cgroup, search).await.is_none() {
            return;
        }
        // Any other fact is on its way from the agent's start.
        let can_ask =
            |entry: &Arc<Entry>| matches!(entry.pending(), None | Some(Pending::Namespace(_)));
        let entry = self.until(cgroup, can_ask).await;
        tokio::select! {
            biased;
            _ = self.until(cgroup, |entry| entry.pending().is_none()) => {}
            () = self.reread_namespace(&entry.pod.namespace, search) => {}
        }
    }

    /// Waits for the pod. Returns `None` only when the API server says that there is no such pod.
    async fn search(&self, cgroup: &PodCgroup, search: &Search) -> Option<Arc<Entry>> {
        let absent = async {
            let mut listed = search.listed.lock().await;
            if listed.is_none_or(|(at, _)| at.elapsed() > MEMORY) {
                if !cgroup.is_static() {
                    sleep(WATCH_LAG).await;
                }
                *listed = Some((Instant::now(), false));
                let (worked, ()) = tokio::join!(self.pods.relist(), self.survey_static_pods());
                *listed = Some((Instant::now(), worked));
            }
            // If the runtime cannot be asked, a static pod is known only once its mirror is made.
            listed.is_some_and(|(_, worked)| worked) && !cgroup.is_static()
        };
        tokio::select! {
            biased;
            entry = self.until(cgroup, |_| true) => Some(entry),
            true = absent => self.find(cgroup),
        }
    }

    /// Waits until the pod's entry is as wanted.
    pub async fn until(
        &self,
        cgroup: &PodCgroup,
        wanted: impl Fn(&Arc<Entry>) -> bool,
    ) -> Arc<Entry> {
        let look = || self.find(cgroup).filter(&wanted);
        self.roster.until(look).await
    }

    /// Reads a namespace that refuses a pod, in case it is not known yet or the watch has missed a new permission.
    pub async fn reread_namespace(&self, name: &str, search: &Search) {
        let mut read = search.namespace_read.clone().lock_owned().await;
        if read.is_none_or(|at| at.elapsed() > NAMESPACE_MEMORY) {
            *read = Some(Instant::now());
            let namespaces = self.own_namespaces.clone();
            let name = name.to_owned();
            // A call may stop waiting, and the pod's next one must then wait for this same read.
            let reread = async move {
                let _under_way = read;
                namespaces.read(name).await
            };
            let _ = self.threads.namespaces.spawn(reread).await;
        }
    }
}
