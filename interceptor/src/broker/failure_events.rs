//! Tells the log and a pod's Events of a failed call, and of its fix.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::{
    cluster::{Api, EVENTS_OF_NAMESPACE, Events},
    compat::EventReasons,
    formats::{Cause, Finding, Outcome},
    model::Pod,
    support::limiter::{self, KeyedLimiter},
};

/// Between two Events of a kind on one pod, and between two that have the same cause.
const GAP: Duration = Duration::from_secs(10);
const SAME_GAP: Duration = Duration::from_secs(300);

/// When one pod last had an Event of each kind, and for what.
#[derive(Default)]
pub struct Told {
    major: Option<(Instant, Cause)>,
    minor: Option<(Instant, Cause)>,
}

/// The Events about one node's failed calls.
pub struct FailureEvents {
    reasons: EventReasons,
    /// For a pod that gets no credentials.
    major: Events,
    /// For what a pod can cause at will. They have an allowance of their own, and so crowd no others out.
    minor: Events,
    minor_of_namespace: KeyedLimiter<String>,
}

impl FailureEvents {
    pub fn new(api: Arc<Api>, node: &str, reasons: EventReasons) -> Self {
        Self {
            reasons,
            major: Events::new(api.clone(), node.into()),
            minor: Events::new(api, node.into()),
            minor_of_namespace: limiter::keyed(EVENTS_OF_NAMESPACE),
        }
    }

    /// Does nothing if they have just been told. `pod` is `None` if it is not known.
    pub(super) fn tell(
        &self,
        uid: &str,
        pod: Option<&Pod>,
        told: &Mutex<Told>,
        outcome: Outcome,
        finding: &Finding,
    ) {
        let reason = match (outcome, finding.cause) {
            (Outcome::Refused | Outcome::Limited, _) => self.reasons.refused,
            (Outcome::StsDenied | Outcome::Unavailable | Outcome::UnknownCaller, _) => {
                self.reasons.no_credentials
            }
            (_, Cause::PathBlocked) => {
                return self.tell_minor(pod, told, "MetadataBlocked", finding);
            }
            (_, Cause::TokenRequired) => {
                return self.tell_minor(pod, told, "TokenRequired", finding);
            }
            _ => return,
        };
        if is_due(&mut told.lock().major, finding.cause) {
            warn!(pod = pod.map(Pod::title), pod_uid = uid, %outcome, why = finding.detail, "a call failed");
            pod.inspect(|pod| self.major.warn_of(pod, reason, finding));
        }
    }

    fn tell_minor(&self, pod: Option<&Pod>, told: &Mutex<Told>, reason: &str, finding: &Finding) {
        if let Some(pod) = pod
            && is_due(&mut told.lock().minor, finding.cause)
            && self.minor_of_namespace.check_key(&pod.namespace).is_ok()
        {
            self.minor.warn_of(pod, reason, finding);
            self.minor_of_namespace.retain_recent();
        }
    }
}

/// Counts an Event, unless it is too soon after the `last`.
fn is_due(last: &mut Option<(Instant, Cause)>, cause: Cause) -> bool {
    let gap = |before| if before == cause { SAME_GAP } else { GAP };
    let is_due = last.is_none_or(|(at, before)| at.elapsed() > gap(before));
    if is_due {
        *last = Some((Instant::now(), cause));
    }
    is_due
}
