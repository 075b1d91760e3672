//! Warning Events on pods, so that `kubectl describe pod` explains a refusal.

use std::{num::NonZeroU32, sync::Arc};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::{ObjectMeta, PostParams};

use super::Api;
use crate::{model::Pod, support::clock};

/// The node's allowance. Each pod has a smaller one of its own.
const QUOTA: governor::Quota = governor::Quota::per_minute(NonZeroU32::new(30).unwrap())
    .allow_burst(NonZeroU32::new(50).unwrap());
/// The API server's limit on a message.
const MESSAGE_BYTES: usize = 1024;

/// Records Events in the name of one node.
pub struct Events {
    api: Arc<Api>,
    node: String,
    allowance: governor::DefaultDirectRateLimiter,
}

impl Events {
    /// With a full allowance.
    pub fn new(api: Arc<Api>, node: String) -> Self {
        Self {
            api,
            node,
            allowance: governor::RateLimiter::direct(QUOTA),
        }
    }

    /// Never waits, and drops the Event if the API server does not take it.
    pub fn warn(&self, pod: &Pod, reason: &str, message: &str) {
        if self.allowance.check().is_ok() {
            tokio::spawn(self.record(pod, reason, message));
        }
    }

    /// The same for a caller that waits for it.
    pub fn record(
        &self,
        pod: &Pod,
        reason: &str,
        message: &str,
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
            message: Some(message[..message.floor_char_boundary(MESSAGE_BYTES)].into()),
            source: Some(EventSource {
                component: Some("interceptor".into()),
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
