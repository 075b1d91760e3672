//! Stands between every way in and the sessions, so that all of them share one set of rules.
//!
//! A connection becomes a [`Visit`], which finds the caller's pod, applies its limits, and grants
//! its role or says why not. The server has no pods of its own, and uses only the [`Roster`].
//!
//! May use: cluster, compat, identity, kernel, policy.

mod audit;
mod cache;
mod containers;
mod entry;
mod grant;
mod history;
mod limits;
mod resolver;
mod roster;
mod rule_keeper;
#[cfg(test)]
mod simulation;
mod static_pods;
#[cfg(test)]
pub mod tests;
pub mod usage;
mod visit;

use std::{collections::HashMap, num::NonZeroU32, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::broadcast;
use tracing::warn;

pub use self::{
    cache::{Cache, Lease},
    containers::ContainerNames,
    entry::{Assignment, Entry},
    grant::Role,
    history::CallHistory,
    resolver::PodResolver,
    roster::{Fetch, Roster},
    rule_keeper::{RuleKeeper, RuleKeeperParts},
    static_pods::StaticPods,
    visit::{Denial, Visit},
};
use self::{
    containers::Named,
    limits::{NodeLimits, PodLimits},
    resolver::Search,
};
use crate::{
    cluster::Events,
    compat::EventReasons,
    formats::{Call, Outcome},
    identity::{Caller, PodCgroup},
};

/// How many calls a slow `tail` may fall behind before it misses some.
const TAIL_BACKLOG: usize = 256;

/// One for the agent.
pub struct Broker {
    pub resolver: Arc<PodResolver>,
    pub usage: Arc<usage::Usage>,
    pub containers: Arc<ContainerNames>,
    limits: NodeLimits,
    requests_per_second: NonZeroU32,
    /// By pod UID. Callers outside pods share the empty one.
    records: Mutex<HashMap<String, Arc<PodRecord>>>,
    events: Events,
    reasons: EventReasons,
    tail: broadcast::Sender<(Arc<Caller>, Call)>,
}

/// What is kept about a pod that calls, for as long as its cgroup exists.
struct PodRecord {
    limits: PodLimits,
    search: Search,
    containers: Named,
    history: Mutex<CallHistory>,
}

impl Broker {
    /// Each pod may make `requests_per_second`.
    pub fn new(
        resolver: Arc<PodResolver>,
        usage: Arc<usage::Usage>,
        containers: Arc<ContainerNames>,
        requests_per_second: NonZeroU32,
        events: Events,
        reasons: EventReasons,
    ) -> Arc<Self> {
        Arc::new(Self {
            resolver,
            usage,
            containers,
            limits: NodeLimits::default(),
            requests_per_second,
            records: Mutex::default(),
            events,
            reasons,
            tail: broadcast::Sender::new(TAIL_BACKLOG),
        })
    }

    /// Admits one connection. It always gets in, if need be in the place of a crowd's oldest.
    pub fn visit(self: &Arc<Self>, caller: Arc<Caller>) -> Visit {
        Visit::new(self.clone(), self.record(caller.uid()), caller)
    }

    /// Whether a pod with a network of its own has a role, and so is likely to call.
    pub fn expects(&self, pod: &PodCgroup) -> bool {
        let entry = self
            .resolver
            .find(pod)
            .filter(|entry| !entry.pod.host_network);
        entry.is_some_and(|entry| entry.leases().any(|lease| !lease.has_no_role()))
    }

    /// Learns the name of a container that is about to start, if its role rests on that.
    pub fn expect(self: &Arc<Self>, container: PodCgroup) {
        if self
            .resolver
            .find(&container)
            .is_some_and(|entry| entry.has_container_roles())
        {
            let broker = self.clone();
            let record = self.record(&container.uid);
            tokio::spawn(async move { broker.containers.of(&container, &record.containers).await });
        }
    }

    /// Notes that a pod's calls cannot arrive, for its Events and for `explain`.
    pub fn unreachable_for(&self, pod: &PodCgroup, why: String) {
        let record = self.record(&pod.uid);
        self.warn(pod, &record, Outcome::Unavailable, &why);
        record.history.lock().cannot_listen = Some(why);
    }

    /// What the pod with this cgroup UID has done, if it has ever called this process.
    pub fn history(&self, uid: &str) -> Option<CallHistory> {
        self.records
            .lock()
            .get(uid)
            .map(|record| record.history.lock().clone())
    }

    /// Forgets the pods whose cgroups are gone.
    pub fn forget_unless(&self, exists: impl Fn(&str) -> bool) {
        self.records
            .lock()
            .retain(|uid, _| uid.is_empty() || exists(uid));
    }

    /// Every call from here on.
    pub fn tail(&self) -> broadcast::Receiver<(Arc<Caller>, Call)> {
        self.tail.subscribe()
    }

    fn record(&self, uid: &str) -> Arc<PodRecord> {
        let mut records = self.records.lock();
        if let Some(record) = records.get(uid) {
            return record.clone();
        }
        let limits = PodLimits::new(self.requests_per_second);
        let record = Arc::new(PodRecord {
            limits,
            search: Search::default(),
            containers: Named::default(),
            history: Mutex::default(),
        });
        records.insert(uid.into(), record.clone());
        record
    }

    /// Tells the log and the pod's Events, unless they have just been told.
    fn warn(&self, cgroup: &PodCgroup, record: &PodRecord, outcome: Outcome, why: &str) {
        let reason = match outcome {
            Outcome::Refused | Outcome::Limited => self.reasons.refused,
            Outcome::StsDenied | Outcome::Unavailable | Outcome::UnknownCaller => {
                self.reasons.no_credentials
            }
            _ => return,
        };
        if !record.history.lock().may_warn(outcome) {
            return;
        }
        let entry = self.resolver.find(cgroup);
        let pod = entry.as_ref().map(|entry| entry.pod.title());
        warn!(pod, pod_uid = cgroup.uid, %outcome, why, "a call failed");
        if let Some(entry) = entry {
            self.events.warn(&entry.pod, reason, why);
        }
    }
}
