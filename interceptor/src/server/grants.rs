//! The server's own decision about an agent's request.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use governor::Quota;
use tracing::warn;

use super::served::ServedPods;
use crate::{
    broker::{Entry, Roster},
    cluster::Api,
    model::{Delegation, Failure, FailureKind, Namespace, Pod, ServiceAccount, Session},
    policy::{Decision, Facts, NamespaceRules, Refusal},
    support::limiter::{self, KeyedLimiter},
};

/// One node cannot make the server flood the API server.
const LOOKUPS: Quota =
    Quota::per_second(NonZeroU32::new(10).unwrap()).allow_burst(NonZeroU32::new(300).unwrap());
/// A little longer than an agent holds a pod's call.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long the session of a looked-up pod is kept, for the watch to catch up and take it over.
const UNTIL_WATCHED: Duration = Duration::from_secs(60);

const DISAGREEMENT: &str =
    "the agent and the server see different annotations or rules, or their keys differ";

/// Applies the policy to what agents ask for.
pub struct Grants {
    roster: Arc<Roster>,
    pub served: Arc<ServedPods>,
    api: Arc<Api>,
    lookups: KeyedLimiter<String>,
}

impl Grants {
    pub fn new(api: Arc<Api>, roster: Arc<Roster>, served: Arc<ServedPods>) -> Self {
        Self {
            roster,
            served,
            api,
            lookups: limiter::keyed(LOOKUPS),
        }
    }

    /// `node` must come from the agent's token.
    pub async fn session(&self, node: &str, ask: &Delegation) -> Result<Arc<Session>, Failure> {
        if *ask == Delegation::of_no_pod() {
            return Err(Failure::new(FailureKind::Refused, "there is no such pod"));
        }
        let watched = self.roster.get(&ask.pod_uid).filter(|entry| {
            entry.pod.node == node
                && is_as_seen(entry, ask)
                && self
                    .roster
                    .with_facts(&entry.pod, |facts| self.is_complete(facts))
        });
        let entry = match watched {
            Some(entry) => entry,
            // Boxed, or every connection would hold room for this rare, large future.
            None => Box::pin(self.look_up(node, ask)).await?,
        };
        let assignment = entry
            .assignments()
            .find(|(container, _)| *container == ask.container.as_deref());
        let (_, assignment) = assignment
            .ok_or_else(|| Failure::unavailable("the server does not know that container yet"))?;
        // A kubelet may create a mirror pod with any annotations, in any namespace.
        if entry.pod.mirror_of.is_some() && matches!(assignment.decision, Decision::Granted(_)) {
            return Err(Failure::new(
                FailureKind::Refused,
                Refusal::StaticPod.to_string(),
            ));
        }
        let outcome = match entry.lease(assignment, &self.roster.cache, Duration::ZERO) {
            Ok(Some(lease)) => lease.wait(PATIENCE).await,
            Ok(None) => Err(Failure::new(
                FailureKind::NoRole,
                "the server finds no role for the pod",
            )),
            Err(refusal) => Err(Failure::new(FailureKind::Refused, refusal.to_string())),
        };
        if !outcome
            .as_ref()
            .is_err_and(|failure| failure.kind == FailureKind::Unavailable)
        {
            self.served
                .note(&ask.pod_uid, ask.container.as_deref(), outcome.is_ok());
        }
        outcome
    }

    fn is_complete(&self, facts: Facts) -> bool {
        let needs_account = self.roster.policy.web_identity && facts.pod.mirror_of.is_none();
        facts.namespace.is_some() && (facts.service_account.is_some() || !needs_account)
    }

    /// Reads the objects themselves, since the watch may be behind. They stay out of the roster,
    /// where they could outlive a deletion that the watch has already reported.
    async fn look_up(&self, node: &str, ask: &Delegation) -> Result<Arc<Entry>, Failure> {
        self.lookups.retain_recent();
        if self.lookups.check_key(&node.into()).is_err() {
            return Err(Failure::unavailable(
                "the node asks about too many pods that the server does not know",
            ));
        }
        let policy = &self.roster.policy;
        let interest = self.roster.policy.interest();
        let failed =
            |error| Failure::unavailable(format!("the server cannot look the pod up: {error:#}"));
        let namespace: Option<Namespace> = self
            .api
            .get(None, &ask.namespace, &interest)
            .await
            .map_err(failed)?;
        let within = namespace.as_ref().map(|namespace| namespace.name.as_str());
        let pod: Option<Pod> = match within {
            Some(_) => self
                .api
                .get(within, &ask.pod, &interest)
                .await
                .map_err(failed)?,
            None => None,
        };
        let Some(pod) = pod.filter(|pod| pod.uid == ask.pod_uid && pod.node == node) else {
            warn!(
                node,
                pod_uid = ask.pod_uid,
                "an agent asked about a pod that is not on its node"
            );
            return Err(Failure::new(
                FailureKind::Refused,
                format!("the pod is not on the node {node}"),
            ));
        };
        let account: Option<ServiceAccount> = match policy.web_identity {
            true => self
                .api
                .get(within, &pod.service_account, &interest)
                .await
                .map_err(failed)?,
            false => None,
        };
        let roster = self.roster.clone();
        // How long a decision takes is the tenant's choice.
        let decide = move || {
            let namespace = namespace
                .map(|namespace| NamespaceRules::new(namespace.annotations, namespace.labels));
            let (pod, rules) = (Arc::new(pod), roster.rules());
            let facts = Facts {
                pod: &pod,
                namespace: namespace.as_ref(),
                service_account: account.as_ref(),
                rules: &rules,
            };
            let before = roster.get(&pod.uid);
            Arc::new(Entry::decided(
                &roster.policy,
                pod.clone(),
                facts,
                before.as_deref(),
            ))
        };
        let entry = tokio::task::spawn_blocking(decide).await.ok();
        let entry = entry.filter(|entry| is_as_seen(entry, ask));
        let entry = entry.ok_or_else(|| Failure::unavailable(DISAGREEMENT))?;
        let kept = entry.clone();
        tokio::spawn(async move {
            tokio::time::sleep(UNTIL_WATCHED).await;
            drop(kept);
        });
        Ok(entry)
    }
}

/// Whether the agent has asked on the facts that the entry rests on. Otherwise it would keep the
/// answer for other ones.
fn is_as_seen(entry: &Entry, ask: &Delegation) -> bool {
    entry.annotations_digest == ask.annotations && entry.rules_digest == ask.rules
}
