//! Warning Events on pods, so that `kubectl describe pod` explains a refusal.

use std::{num::NonZeroU32, sync::Arc};

use governor::Quota;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::{ObjectMeta, PostParams};

use super::Api;
use crate::{
    formats::{Cause, Finding},
    model::Pod,
    support::{
        clock,
        limiter::{self, KeyedLimiter, Limiter},
    },
};

/// For all that one [`Events`] records.
const SHARED: Quota =
    Quota::per_minute(NonZeroU32::new(30).unwrap()).allow_burst(NonZeroU32::new(50).unwrap());
/// What a namespace gets even when others have used that up.
pub const EVENTS_OF_NAMESPACE: Quota =
    Quota::per_minute(NonZeroU32::new(3).unwrap()).allow_burst(NonZeroU32::new(10).unwrap());
/// The API server's limit on a message.
const MESSAGE_BYTES: usize = 1024;

/// Between the fault and the fix, in a message.
pub const BEFORE_FIX: &str = ". Fix: ";
/// The `source.component` of ours.
pub const EVENT_SOURCE: &str = "interceptor";

/// Records Events in the name of one node.
pub struct Events {
    api: Arc<Api>,
    node: String,
    allowance: Allowance,
}

struct Allowance {
    shared: Limiter,
    assured: KeyedLimiter<String>,
}

impl Allowance {
    fn full() -> Self {
        Self {
            shared: limiter::direct(SHARED),
            assured: limiter::keyed(EVENTS_OF_NAMESPACE),
        }
    }

    fn take(&self, namespace: &String) -> bool {
        self.assured.retain_recent();
        self.assured.check_key(namespace).is_ok() || self.shared.check().is_ok()
    }
}

impl Events {
    pub fn new(api: Arc<Api>, node: String) -> Self {
        Self {
            api,
            node,
            allowance: Allowance::full(),
        }
    }

    /// Never waits, and drops the Event if the API server does not take it.
    pub fn warn(&self, pod: &Pod, reason: &str, message: &str) {
        if self.allowance.take(&pod.namespace) {
            tokio::spawn(self.record(pod, reason, message));
        }
    }

    /// The same with the fix, for which the fault is cut short if need be.
    pub fn warn_of(&self, pod: &Pod, reason: &str, finding: &Finding) {
        let fix = finding
            .fix
            .as_ref()
            .map(|fix| format!("{BEFORE_FIX}{fix}"))
            .unwrap_or_default();
        let room = MESSAGE_BYTES
            .saturating_sub(fix.len())
            .max(MESSAGE_BYTES / 4);
        let fault = finding.discreet_detail();
        let fault = &fault[..fault.floor_char_boundary(room)];
        if self.allowance.take(&pod.namespace) {
            tokio::spawn(self.create(pod, reason, &format!("{fault}{fix}"), Some(finding.cause)));
        }
    }

    /// Records an Event outside the allowance. The caller must wait for the future.
    pub fn record(
        &self,
        pod: &Pod,
        reason: &str,
        message: &str,
    ) -> impl Future<Output = ()> + use<> {
        self.create(pod, reason, message, None)
    }

    fn create(
        &self,
        pod: &Pod,
        reason: &str,
        message: &str,
        cause: Option<Cause>,
    ) -> impl Future<Output = ()> + use<> {
        let now = Time(clock::now());
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some("interceptor-".into()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(pod.namespace.clone()),
                name: Some(pod.name.clone()),
                uid: Some(pod.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            action: cause.map(|cause| cause.to_string()),
            message: Some(message[..message.floor_char_boundary(MESSAGE_BYTES)].into()),
            source: Some(EventSource {
                component: Some(EVENT_SOURCE.into()),
                host: Some(self.node.clone()),
            }),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            count: Some(1),
            ..Event::default()
        };
        let namespace = pod.namespace.clone();
        let create = async move |client| {
            kube::Api::namespaced(client, &namespace)
                .create(&PostParams::default(), &event)
                .await
        };
        let api = self.api.clone();
        async move {
            if let Err(error) = api.call(create).await {
                tracing::debug!(%error, "cannot record an Event");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_noisy_namespace_leaves_another_its_events() {
        let allowance = Allowance::full();
        let taken = |namespace: &str| {
            let tries = (0..1000).filter(|_| allowance.take(&namespace.into()));
            tries.count()
        };
        assert_eq!([taken("noisy"), taken("quiet")], [60, 10]);
    }
}
