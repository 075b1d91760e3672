//! What the holder of a lease can know and do.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::{Slot, State, state::Doubt};
use crate::{
    model::{Failure, FailureKind, Request, Session},
    support::metrics,
};

/// Keeps a session fresh. The session is dropped with its last lease.
#[derive(Clone)]
pub struct Lease(pub(super) Arc<Slot>);

impl Lease {
    /// What it is a lease on.
    pub fn request(&self) -> &Arc<Request> {
        &self.0.request
    }

    /// The session, if there is a valid one now.
    pub fn session(&self) -> Option<Arc<Session>> {
        self.0.shared.state.borrow().valid()
    }

    /// Why the last attempt failed, and when.
    pub fn failure(&self) -> Option<(Failure, Timestamp)> {
        self.0.shared.state.borrow().failure.clone()
    }

    /// Whether the server has found no role for the pod.
    pub fn has_no_role(&self) -> bool {
        self.failure()
            .is_some_and(|(failure, _)| failure.kind == FailureKind::NoRole)
    }

    /// Whether the server's policy has said no.
    pub fn is_refused(&self) -> bool {
        self.failure()
            .is_some_and(|(failure, _)| failure.kind == FailureKind::Refused)
    }

    /// Whether STS has said no, even if an earlier session is still valid.
    pub fn is_denied(&self) -> bool {
        self.failure()
            .is_some_and(|(failure, _)| failure.kind == FailureKind::Denied)
    }

    /// Why fetches fail, unless that is the server's policy.
    pub fn trouble(&self) -> Option<String> {
        let (failure, _) = self.failure()?;
        matches!(failure.kind, FailureKind::Denied | FailureKind::Unavailable)
            .then_some(failure.message)
    }

    /// When the last session ends or ended.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.0
            .shared
            .state
            .borrow()
            .held
            .as_ref()
            .map(|held| held.session.expires)
    }

    /// Waits up to `patience` for a session, since most SDKs would not ask a second time.
    pub async fn wait(&self, patience: Duration) -> Result<Arc<Session>, Failure> {
        let session = self.session();
        metrics().cache_lookup(self.request().role(), session.is_some());
        if let Some(session) = session {
            return Ok(session);
        }
        let shared = &self.0.shared;
        let mut state = shared.state.subscribe();
        shared.wanted.notify_one();
        let settled = state.wait_for(|state| {
            let failure = state
                .failure
                .as_ref()
                .filter(|_| Instant::now() < state.on_demand);
            state.valid().is_some()
                || failure.is_some_and(|(failure, _)| failure.kind != FailureKind::Unavailable)
        });
        let _ = timeout(patience, settled).await;
        let slow = || Failure::unavailable(format!("no session came within {patience:?}"));
        self.session()
            .ok_or_else(|| self.failure().map_or_else(slow, |(failure, _)| failure))
    }

    /// Has the session fetched again now. It is served meanwhile, and ends only if the source says no.
    pub fn confirm(&self) {
        let shared = &self.0.shared;
        shared
            .state
            .send_modify(|state| state.doubt = Doubt::Raised);
        shared.wanted.notify_one();
    }

    /// Drops the session, and has it fetched again.
    pub(super) fn flush(&self) {
        let shared = &self.0.shared;
        shared.state.send_replace(State::doubted(None));
        shared.wanted.notify_one();
        self.0.cache.changed.send_replace(());
    }
}
