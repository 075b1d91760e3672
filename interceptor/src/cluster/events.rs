//! Warning Events on pods, so that `kubectl describe pod` explains a refusal.

use std::{num::NonZeroU32, sync::Arc};

use serde::de::IgnoredAny;
use serde_json::json;

use super::{Api, Pod};
use crate::support::clock;

/// The node's allowance. Each pod has a smaller one of its own.
const QUOTA: governor::Quota =
    governor::Quota::per_minute(NonZeroU32::new(30).unwrap()).allow_burst(NonZeroU32::new(50).unwrap());
/// The API server's limit on a message.
const MESSAGE_BYTES: usize = 1024;

pub struct Events {
    api: Arc<Api>,
    node: String,
    allowance: governor::DefaultDirectRateLimiter,
}

impl Events {
    pub fn new(api: Arc<Api>, node: String) -> Self {
        Self { api, node, allowance: governor::RateLimiter::direct(QUOTA) }
    }

    /// Never waits, and drops the Event if the API server does not take it.
    pub fn warn(&self, pod: &Pod, reason: &str, message: &str) {
        if self.allowance.check().is_err() {
            return;
        }
        let now = format!("{:.0}", clock::now());
        let event = json!({
            "metadata": {"generateName": "interceptor-"},
            "involvedObject":
                {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
            "type": "Warning",
            "reason": reason,
            "message": &message[..message.floor_char_boundary(MESSAGE_BYTES)],
            "source": {"component": "interceptor", "host": self.node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let (api, path) = (self.api.clone(), format!("/api/v1/namespaces/{}/events", pod.namespace));
        tokio::spawn(async move {
            if let Err(error) = api.create::<IgnoredAny>(&path, &event).await {
                tracing::debug!(%error, "cannot record an Event");
            }
        });
    }
}
