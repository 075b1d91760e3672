//! Sends news to the roster's writer. Each future ends when every pod has been decided about anew.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::{
    Roster,
    news::{News, Origin, StoredFacts},
};
use crate::{
    cluster::{Api, Change, Resource, Watch},
    model::{Namespace, Pod, ServiceAccount, Versioned},
    policy::{Discovered, RulesInForce},
    support::clock::Moment,
};

/// Calls wait while the writer takes one message, and a server's list has every pod of the cluster.
const PODS_IN_A_MESSAGE: usize = 500;

impl Roster {
    /// Starts a watch of these pods, on the current thread.
    pub fn follow_pods(
        self: &Arc<Self>,
        api: &Arc<Api>,
        pods: Resource,
        period: Duration,
    ) -> Arc<Watch> {
        let roster = self.clone();
        Watch::start(api, pods, period, self.policy.interest(), move |change| {
            let roster = roster.clone();
            async move { roster.on_pods(change).await }
        })
    }

    /// The same for all namespaces.
    pub fn follow_namespaces(self: &Arc<Self>, api: &Arc<Api>, period: Duration) -> Arc<Watch> {
        let (roster, all) = (self.clone(), Resource::all::<Namespace>());
        Watch::start(api, all, period, self.policy.interest(), move |change| {
            roster.on_namespaces(change)
        })
    }

    /// The same for one namespace's service accounts, or for all.
    pub fn follow_service_accounts(
        self: &Arc<Self>,
        api: &Arc<Api>,
        namespace: Option<&'static str>,
        period: Duration,
    ) -> Arc<Watch> {
        let accounts = Resource {
            namespace: namespace.map(Into::into),
            ..Resource::all::<ServiceAccount>()
        };
        let roster = self.clone();
        let report = move |change| roster.tell(News::Accounts(namespace, change)).map(drop);
        Watch::start(api, accounts, period, self.policy.interest(), report)
    }

    /// Takes what the API server says of pods.
    pub async fn on_pods(&self, change: Change<Versioned<Pod>>) {
        let last = match change {
            Change::All(all, asked, _) => {
                let mut all = all.into_iter();
                while all.len() > 0 {
                    let some = all.by_ref().take(PODS_IN_A_MESSAGE).collect();
                    self.tell(News::Pods(some, Origin::List(asked))).await;
                }
                News::EndOfPods(asked)
            }
            Change::Put(pod) => News::Pods(vec![pod], Origin::Event),
            Change::Gone(Versioned { object, version }) => News::PodGone(Versioned {
                object: object.uid,
                version,
            }),
        };
        self.tell(last).await;
    }

    /// Takes what the API server says of namespaces.
    pub fn on_namespaces(
        &self,
        change: Change<Versioned<Namespace>>,
    ) -> impl Future<Output = ()> + use<> {
        self.tell(News::Namespaces(change)).map(drop)
    }

    /// Takes rules from the ConfigMap, which was last `asked` for then.
    pub async fn on_rules(&self, rules: RulesInForce, asked: Moment) {
        self.tell(News::Rules(rules, asked)).await;
    }

    /// Takes whatever is newer in a checkpoint, and tells whether anything was.
    pub async fn on_checkpoint(&self, stored: StoredFacts) -> bool {
        self.policy.keys.learn(&stored.rules);
        self.tell(News::Checkpoint(stored)).await
    }

    /// Completes the policy, or corrects it.
    pub async fn on_discovery(&self, discovered: Discovered) {
        if self.policy.discovered.set(discovered) {
            self.tell(News::Discovery).await;
        }
    }

    /// Takes every static pod that the node has proven.
    pub(in crate::broker) async fn on_static_pods(&self, pods: Vec<Pod>) {
        self.tell(News::StaticPods(pods)).await;
    }

    /// Takes a pod on the runtime's word, unless the API server has told of any.
    pub(in crate::broker) async fn on_unlisted_pod(&self, pod: Pod) {
        let pods = vec![Versioned::unknown(pod)];
        self.tell(News::Pods(pods, Origin::Node)).await;
    }

    /// Drops these, unless a pod has come into them meanwhile.
    pub(in crate::broker) async fn forget_namespaces(&self, idle: HashSet<String>) {
        self.tell(News::IdleNamespaces(idle)).await;
    }

    /// The news is sent even if the future is dropped.
    fn tell(&self, news: News) -> impl Future<Output = bool> + use<> {
        let (done, outcome) = oneshot::channel();
        let _ = self.inbox.send((news, done));
        outcome.map(Result::unwrap_or_default)
    }
}
