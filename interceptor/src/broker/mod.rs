//! Stands between every way in and the sessions, so that all of them share one set of rules.
//!
//! A connection becomes a [`Visit`], which finds the caller's pod, applies its limits, and grants
//! its role or says why not. The server has no pods of its own, and uses only the [`Roster`].
//!
//! May use: cluster, compat, identity, kernel, policy.

mod audit;
mod cache;
mod containers;
mod denial;
pub mod diagnosis;
mod entry;
mod failure_events;
mod grant;
mod history;
mod limits;
mod own_namespaces;
mod records;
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

use std::sync::Arc;

use tokio::sync::broadcast;

pub use self::{
    audit::Given,
    cache::{Cache, Lease},
    containers::ContainerNames,
    denial::Denial,
    entry::{Assignment, Entry},
    failure_events::FailureEvents,
    grant::Role,
    records::Records,
    resolver::PodResolver,
    roster::{Fetch, Roster, StoredFacts, Storing},
    rule_keeper::{RuleKeeper, RuleKeeperParts},
    static_pods::StaticPods,
    visit::Visit,
};
use self::{limits::NodeLimits, records::PodRecord};
use crate::{
    formats::{Call, Cause, Finding, Outcome},
    identity::{Caller, PodCgroup},
};

/// How many calls a slow `tail` may fall behind before it misses some.
const TAIL_BACKLOG: usize = 256;

/// The same for new keys and a slow disk: ten seconds at the most that STS is called.
const GIVEN_BACKLOG: usize = 2048;

/// All that an agent needs to answer a caller, whichever way it came in.
pub struct Broker {
    pub resolver: Arc<PodResolver>,
    pub usage: Arc<usage::Usage>,
    pub containers: Arc<ContainerNames>,
    pub records: Records,
    limits: NodeLimits,
    failure_events: FailureEvents,
    tail: broadcast::Sender<(Arc<Caller>, Call)>,
    given: broadcast::Sender<Arc<Given>>,
}

impl Broker {
    pub fn new(
        resolver: Arc<PodResolver>,
        containers: Arc<ContainerNames>,
        records: Records,
        failure_events: FailureEvents,
    ) -> Arc<Self> {
        Arc::new(Self {
            resolver,
            usage: Arc::default(),
            containers,
            records,
            limits: NodeLimits::default(),
            failure_events,
            tail: broadcast::Sender::new(TAIL_BACKLOG),
            given: broadcast::Sender::new(GIVEN_BACKLOG),
        })
    }

    /// Admits one connection. It always gets in, if need be in the place of a crowd's oldest.
    pub fn visit(self: &Arc<Self>, caller: Arc<Caller>) -> Visit {
        Visit::new(self.clone(), self.records.of(caller.uid()), caller)
    }

    /// Whether a pod with a network of its own has a role, and so is likely to call.
    pub fn expects(&self, pod: &PodCgroup) -> bool {
        let entry = self
            .resolver
            .find(pod)
            .filter(|entry| !entry.pod.host_network);
        entry.is_some_and(|entry| entry.leases().any(|lease| !lease.has_no_role()))
    }

    /// Begins the record of a pod whose container is about to start, and learns that container's name
    /// if its role rests on it.
    pub fn expect(self: &Arc<Self>, container: PodCgroup) {
        let record = self.records.of(&container.uid);
        let Some(entry) = self.resolver.find(&container) else {
            return;
        };
        record.name_after(&entry.pod);
        if entry.has_container_roles() {
            let broker = self.clone();
            tokio::spawn(async move { broker.containers.of(&container, &record.containers).await });
        }
    }

    /// Notes that a pod's calls are held with no listener, for its Events and for `explain`.
    pub fn cannot_listen(&self, pod: &PodCgroup, why: String) {
        let record = self.records.of(&pod.uid);
        self.tell(
            pod,
            &record,
            Outcome::Unavailable,
            &Finding::new(Cause::PortTaken, &why),
        );
        *record.cannot_listen.lock() = Some(why);
    }

    /// Tells a pod that it has no wire.
    pub fn cannot_wire(&self, pod: &PodCgroup, why: &str) {
        self.tell(
            pod,
            &self.records.of(&pod.uid),
            Outcome::Unavailable,
            &Finding::new(Cause::NoWire, why),
        );
    }

    /// Each key that a pod is given from here on, once.
    pub fn given(&self) -> broadcast::Receiver<Arc<Given>> {
        self.given.subscribe()
    }

    /// Every call from here on.
    pub fn tail(&self) -> broadcast::Receiver<(Arc<Caller>, Call)> {
        self.tail.subscribe()
    }

    fn tell(&self, cgroup: &PodCgroup, record: &PodRecord, outcome: Outcome, finding: &Finding) {
        let entry = self.resolver.find(cgroup);
        let pod = entry.as_ref().map(|entry| &*entry.pod);
        self.failure_events
            .tell(&cgroup.uid, pod, &record.told, outcome, finding);
    }
}
