//! Finds the pods that are served now, and that this daemon would not serve.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Gate, digest};
use crate::{
    broker::{Assignment, Cache, Entry, Lease, Roster},
    formats::serving::{Served, Serving},
    model::{Failure, Request, Source},
    policy::{Decision, Refusal},
};

/// For a session that is being fetched, or a namespace that is being read.
const PATIENCE: Duration = Duration::from_secs(5);
/// Few enough that each is fetched within its patience, and enough for a whole node at once.
const PODS_AT_ONCE: usize = 256;

/// A pod, or a container, that the change would take something from.
pub struct Loss {
    pub served: Served,
    pub entry: Arc<Entry>,
    pub(super) cause: String,
    /// A rule denies it, or its owner has written something invalid, which an earlier release let pass.
    pub(super) is_tolerated: bool,
}

impl Loss {
    /// A loss that the settings cause for a whole pod.
    pub fn of_pod(entry: Arc<Entry>, cause: impl Into<String>) -> Self {
        Self {
            served: Served {
                uid: entry.pod.cgroup_uid().into(),
                ..Served::default()
            },
            entry,
            cause: cause.into(),
            is_tolerated: false,
        }
    }

    /// Whether the pod is still there, and is decided about as it was.
    pub(super) fn still_applies(&self, roster: &Roster) -> bool {
        roster.get(&self.served.uid).is_some_and(|now| {
            let is_same = decisions(&now).eq(decisions(&self.entry));
            // That its namespace has been read since is no change in the pod, and proves nothing.
            (is_same || self.entry.pending().is_some()) && !now.pod.finished
        })
    }
}

fn decisions(entry: &Entry) -> impl Iterator<Item = &Decision> {
    entry
        .assignments()
        .map(|(_, assignment)| &assignment.decision)
}

/// Why one assignment would get nothing.
struct Cause {
    text: String,
    is_tolerated: bool,
}

impl<T: Into<String>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self {
            text: text.into(),
            is_tolerated: false,
        }
    }
}

/// How this daemon's source of sessions compares with its predecessor's.
enum SourceIs {
    Same,
    Other,
    /// It works, and the predecessor has not named its own.
    Unknown,
    Failing(Failure),
}

impl Gate {
    /// Those of the predecessor's pods that would get nothing here. A pod that this daemon does not
    /// know has gone, or was let in by a claim that is no longer believed.
    pub async fn losses(&self, predecessor: &Serving) -> Vec<Loss> {
        if predecessor.pods.is_empty() {
            return Vec::new();
        }
        let source = match (
            self.roster.cache.source().principal().await,
            &predecessor.principal,
        ) {
            (Err(failure), _) => SourceIs::Failing(failure),
            (Ok(ours), Some(theirs)) if ours == *theirs => SourceIs::Same,
            (Ok(_), Some(_)) => SourceIs::Other,
            (Ok(_), None) => SourceIs::Unknown,
        };
        let checks = stream::iter(&predecessor.pods).map(|served| self.loss(served, &source));
        checks
            .buffer_unordered(PODS_AT_ONCE)
            .filter_map(std::future::ready)
            .collect()
            .await
    }

    /// Those of the predecessor's pods that a daemon with no wire would not reach.
    pub fn losses_without_wire(&self, predecessor: &Serving) -> Vec<Loss> {
        let wired = predecessor.pods.iter().filter(|served| served.wired);
        wired
            .filter_map(|served| self.roster.get(&served.uid))
            .map(|entry| Loss::of_pod(entry, "it is served by the wire, which would be off"))
            .collect()
    }

    /// A new pod's namespace is read just after the pod, so it is waited for.
    async fn entry(&self, uid: &str) -> Option<Arc<Entry>> {
        let read = self.roster.until(|| match self.roster.get(uid) {
            Some(entry) if entry.pending().is_some() => None,
            _ => Some(()),
        });
        let _ = timeout(PATIENCE, read).await;
        self.roster.get(uid)
    }

    async fn loss(&self, served: &Served, source: &SourceIs) -> Option<Loss> {
        let entry = self.entry(&served.uid).await?;
        let is_meant = |container: Option<&str>| {
            served.container.is_none() || served.container.as_deref() == container
        };
        let mut first_cause = None;
        for (_, assignment) in entry
            .assignments()
            .filter(|(container, _)| is_meant(*container))
        {
            let cause = self.check(served, &entry, assignment, source).await.err()?;
            first_cause.get_or_insert(cause);
        }
        let Cause { text, is_tolerated } = first_cause?;
        Some(Loss {
            served: served.clone(),
            entry,
            cause: text,
            is_tolerated,
        })
    }

    async fn check(
        &self,
        served: &Served,
        entry: &Entry,
        assignment: &Assignment,
        source: &SourceIs,
    ) -> Result<(), Cause> {
        match &assignment.decision {
            Decision::Exempt(_) => Ok(()),
            Decision::Refused(refusal) => Err(Cause {
                text: refusal.to_string(),
                // A change of rules is not gated, even if it comes with an upgrade.
                is_tolerated: refusal.is_own_fault() || matches!(refusal, Refusal::Denied(_)),
            }),
            // A default role is no substitute for the node's.
            _ if served.exempt && !self.roster.policy.names_a_role(&entry.pod) => {
                Err("it has the node's role, and would not be exempt".into())
            }
            Decision::NoRole => Err("it would have no role".into()),
            Decision::Granted(request) => {
                let outcome = self
                    .check_session(
                        served,
                        &entry.pod.namespace,
                        request,
                        assignment.leased(),
                        source,
                    )
                    .await;
                outcome.map_err(|failure| failure.message.into())
            }
        }
    }

    /// A session from the checkpoint shows nothing about the source, which must renew it.
    async fn check_session(
        &self,
        served: &Served,
        namespace: &str,
        request: &Arc<Request>,
        lease: Option<&Lease>,
        source: &SourceIs,
    ) -> Result<(), Failure> {
        let needs_principal = !matches!(**request, Request::WebIdentity(_));
        match (source, lease) {
            (SourceIs::Failing(failure), _) if needs_principal => Err(failure.clone()),
            (SourceIs::Same | SourceIs::Unknown, Some(lease)) => {
                lease.wait(PATIENCE).await.map(drop)
            }
            // The same call by the same caller has the same answer.
            (SourceIs::Same, None) if served.request == Some(digest(request)) => Ok(()),
            _ => self.test_fetches.run(request, namespace).await,
        }
    }
}

/// Fetches sessions only to see that they can be had, each once.
pub struct TestFetches {
    cache: Arc<Cache>,
    passed: Mutex<HashSet<Arc<Request>>>,
    /// These keep their leases, so that retries back off.
    failed: Mutex<HashMap<Arc<Request>, Lease>>,
}

impl TestFetches {
    pub fn new(source: Arc<dyn Source>) -> Self {
        Self {
            cache: Cache::new(source),
            passed: Mutex::default(),
            failed: Mutex::default(),
        }
    }

    /// Ends the retries, once the change has gone ahead.
    pub fn forget(&self) {
        *self.passed.lock() = HashSet::new();
        *self.failed.lock() = HashMap::new();
    }

    async fn run(&self, request: &Arc<Request>, namespace: &str) -> Result<(), Failure> {
        if self.passed.lock().contains(request) {
            return Ok(());
        }
        let lease = self.cache.lease(request, namespace, Duration::ZERO);
        let outcome = lease.wait(PATIENCE).await.map(drop);
        if outcome.is_ok() {
            self.failed.lock().remove(request);
            self.passed.lock().insert(request.clone());
        } else {
            self.failed.lock().insert(request.clone(), lease);
        }
        outcome
    }
}
