//! What Kubernetes says of a daemon's pod.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

/// Whether the daemon serves, and if it should but does not, why.
pub enum PodState {
    Ready,
    /// It is to run, and this is why it is not ready.
    Unready(String),
    /// It is being deleted, or was evicted.
    Leaving,
}

impl PodState {
    /// In the words of the kubelet, or of the scheduler.
    pub fn of(pod: &Pod) -> Self {
        let status = pod.status.clone().unwrap_or_default();
        let has_ended = matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
        if has_ended || pod.metadata.deletion_timestamp.is_some() {
            return Self::Leaving;
        }
        match status.container_statuses.into_iter().flatten().next() {
            Some(container) if container.ready => Self::Ready,
            Some(container) => Self::Unready(why_unready(container)),
            None => {
                let mut conditions = status.conditions.into_iter().flatten();
                let message = conditions.find_map(|condition| condition.message);
                Self::Unready(message.unwrap_or("it has not started".into()))
            }
        }
    }
}

fn why_unready(container: ContainerStatus) -> String {
    let state = container.state.unwrap_or_default();
    let (reason, exit) = match (state.waiting, state.terminated) {
        (Some(waiting), _) => (
            waiting.reason,
            container.last_state.and_then(|last| last.terminated),
        ),
        (None, Some(exit)) => (exit.reason.clone(), Some(exit)),
        (None, None) => (None, None),
    };
    let reason = reason.unwrap_or("it is not ready".into());
    // The chart has the kubelet keep the end of a failed container's log.
    let log = exit.and_then(|exit| exit.message);
    match log.as_deref().and_then(last_error) {
        Some(error) => format!("{reason}: {error}"),
        None => reason,
    }
}

/// A usage error ends with a hint, so the last line is not always the cause.
fn last_error(log: &str) -> Option<&str> {
    let error = log.lines().rfind(|line| line.starts_with("error"));
    error.or(log.lines().next_back())
}
