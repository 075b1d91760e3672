//! One connection of one caller: who it is, what it may use, and the record of what it did.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Broker, Denial, Entry, PodRecord, audit, limits::USUAL_BYTES};
use crate::{
    formats::{Call, Cause, Route, history::History, inventory::Called},
    identity::Caller,
    kernel::wire::Origin,
    model::{Pod, quote},
    policy::{MetadataPath, Refusal, RuleName},
    support::{clock, fair_share::Place, metrics},
};

/// It holds a place in the node's budget of connections until it is dropped.
pub struct Visit {
    pub caller: Arc<Caller>,
    pub(super) broker: Arc<Broker>,
    pub(super) record: Arc<PodRecord>,
    evicted: CancellationToken,
    _place: Place<u64>,
}

impl Visit {
    /// Admits the connection to the node's budget, without waiting.
    pub(super) fn new(broker: Arc<Broker>, record: Arc<PodRecord>, caller: Arc<Caller>) -> Self {
        let evicted = CancellationToken::new();
        let _place = broker.limits.admit(&record.limits, evicted.clone());
        Self {
            caller,
            broker,
            record,
            evicted,
            _place,
        }
    }

    /// Runs `serve`, unless the connection has to make way for another first.
    pub async fn while_welcome(&self, serve: impl Future<Output = ()>) {
        if self.evicted.run_until_cancelled(serve).await.is_none() {
            metrics().dropped_connection();
        }
    }

    /// Returns a callback for the number of bytes that the connection has sent. One that sends many needs a scarcer place too.
    pub fn size_watcher(&self) -> impl FnMut(usize) {
        let mut place = None;
        move |bytes| {
            if bytes > USUAL_BYTES {
                place.get_or_insert_with(|| {
                    self.broker
                        .limits
                        .admit_bulky(&self.record.limits, self.evicted.clone())
                });
            }
        }
    }

    /// Refuses a call that the pod only passes on.
    pub fn check_origin(&self) -> Result<(), Denial> {
        let Some(Origin::Outside(interface)) = &self.caller.wire else {
            return Ok(());
        };
        let refusal = Refusal::FromOutside(quote(interface));
        Err(Denial::new(Cause::FromOutside, refusal.to_string()))
    }

    /// The rule by which this call goes to the real service. No call on the wire does.
    pub fn exemption<'a>(&self, entry: &'a Entry) -> Option<&'a RuleName> {
        entry.exemption().filter(|_| self.caller.wire.is_none())
    }

    /// Why this call gets no role, if that is for its coming by the wire.
    pub fn refusal_on_wire<'a>(&self, entry: &'a Entry) -> Option<&'a Refusal> {
        entry
            .refusal_on_wire
            .as_ref()
            .filter(|_| self.caller.wire.is_some())
    }

    /// Counts a request against the pod's rate.
    pub fn count_request(&self) -> Result<(), Denial> {
        if self.record.limits.may_request() {
            return Ok(());
        }
        let rate = self.broker.records.requests_per_second;
        Err(Denial::new(
            Cause::RateLimited,
            format!("the pod makes more than {rate} requests a second"),
        ))
    }

    /// Counts a request for metadata that is not cached, and tells whether it may go.
    pub fn may_read_upstream(&self) -> bool {
        self.broker.limits.may_read(&self.record.limits)
    }

    /// Counts an exempt pod's request to the real service.
    pub fn count_relay(&self) -> Result<(), Denial> {
        if self.broker.limits.may_relay(&self.record.limits) {
            return Ok(());
        }
        Err(Denial::new(
            Cause::RateLimited,
            "the pod sends too many requests to the real metadata service",
        ))
    }

    /// The caller's pod. One that is not known or decided about yet is waited for, up to `patience`.
    pub async fn entry(&self, patience: Duration) -> Option<Arc<Entry>> {
        let resolver = &self.broker.resolver;
        let cgroup = self.caller.pod.as_ref()?;
        if let Some(entry) = resolver
            .find(cgroup)
            .filter(|entry| entry.pending().is_none())
        {
            return Some(entry);
        }
        // The rare paths are boxed, here and elsewhere, so that the common one's future stays small.
        let decided = Box::pin(resolver.wait_for_decision(cgroup, &self.record.search));
        let _ = timeout(patience, decided).await;
        resolver.find(cgroup)
    }

    /// Enters a call in the node's inventory.
    pub fn note_usage(&self, entry: &Entry, path: &MetadataPath, has_token: bool) {
        let called = Called {
            last: clock::now(),
            imdsv1: !has_token,
            real_service: self.exemption(entry).is_some(),
        };
        self.broker.usage.note(entry, path, called);
        self.record.name_after(&entry.pod);
    }

    /// Audits what an exempt pod has read: once for each access key, and once for each other path.
    pub fn audit_relay(&self, pod: &Arc<Pod>, exemption: &str, path: &str, body: &[u8]) {
        let key = audit::RelayedKey::of(path, body);
        if self
            .record
            .is_unaudited(key.access_key_id.as_deref().unwrap_or(path))
            && let Some(given) = audit::relayed(pod, exemption, path, key)
        {
            let _ = self.broker.given.send(given.into());
        }
    }

    /// Records an answered request: for `explain`, for `tail`, and if it failed for the pod's Events.
    pub fn record(&self, call: Call, failed: Option<Denial>) {
        if let Some((pod, failed)) = self.caller.pod.as_ref().zip(failed.as_ref()) {
            self.broker
                .tell(pod, &self.record, call.outcome, &failed.finding);
        }
        if self.broker.tail.receiver_count() > 0 {
            let _ = self.broker.tail.send((self.caller.clone(), call.clone()));
        }
        self.record.cannot_listen.lock().take();
        let mut history = self.record.history.lock();
        history.used_wire |= self.caller.wire == Some(Origin::Inside);
        if history.record(call, failed, &|| self.container_name()) {
            self.broker.records.changed.send_replace(());
        }
    }

    /// As far as it is known without asking.
    fn container_name(&self) -> Option<String> {
        let cgroup = self.caller.pod.as_ref()?;
        let id = cgroup.container.as_deref()?;
        let reported = || {
            let entry = self.broker.resolver.find(cgroup)?;
            let mut containers = entry.pod.containers.iter();
            containers
                .find(|(_, known)| known.as_deref() == Some(id))
                .map(|(name, _)| name.clone())
        };
        self.record.containers.get(id).or_else(reported)
    }

    /// For a token that was taken only to ask why, which must not change the answer.
    pub fn forget_last_token(&self) {
        let calls = &mut self.record.history.lock().calls;
        let last = calls
            .iter()
            .rposition(|call| call.cgroup == self.caller.cgroup);
        if let Some(index) = last.filter(|&index| calls[index].route == Route::Token) {
            calls.remove(index);
        }
    }

    /// What the caller's own container has done, and no other.
    pub fn own_history(&self) -> History {
        self.record
            .history
            .lock()
            .clone()
            .of_cgroup(self.caller.cgroup)
    }
}
