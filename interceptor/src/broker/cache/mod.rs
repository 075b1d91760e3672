//! One session for each distinct request, for as long as something holds a lease on it.
//!
//! Each has a task of its own that fetches and renews it. Callers only wait for that task, so they
//! share its calls, and a caller that leaves cancels nothing.

mod lease;
mod state;
mod turns;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

pub use self::lease::Lease;
use self::{
    state::{Held, MARGIN, Next, State},
    turns::Turns,
};
use crate::{
    formats::report::Flushed,
    model::{Failure, Request, Session, Source},
    support::backoff::Backoff,
};

/// So that a burst of edits costs the server one request for each pod.
const UNTIL_CONFIRMED: Backoff = Backoff {
    first: Duration::from_secs(2),
    longest: Duration::from_secs(2),
};
/// However long the backoff, a pod that has nothing may cause a new attempt this often.
const ON_DEMAND: Duration = Duration::from_secs(10);
/// Timers stand still while the wall clock jumps, so long waits look at the clock this often.
const GLANCE: Duration = Duration::from_secs(30);

/// Well within the time that a command waits for its answer.
const AFTER_FLUSH: Duration = Duration::from_secs(3);

/// Every session of this process.
pub struct Cache {
    source: Arc<dyn Source>,
    turns: Turns,
    slots: Mutex<HashMap<Arc<Request>, Weak<Slot>>>,
    changed: watch::Sender<()>,
    /// Where sessions are fetched, whichever thread takes the lease.
    runtime: tokio::runtime::Handle,
}

struct Slot {
    cache: Arc<Cache>,
    request: Arc<Request>,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    state: watch::Sender<State>,
    wanted: Notify,
    /// Whose turn its fetches take: that of the first pod to have it.
    namespace: OnceLock<String>,
}

impl Cache {
    /// Sessions are fetched on the runtime that calls this.
    pub fn new(source: Arc<dyn Source>) -> Arc<Self> {
        Arc::new(Self {
            turns: Turns::new(source.capacity()),
            source,
            slots: Mutex::default(),
            changed: watch::Sender::new(()),
            runtime: tokio::runtime::Handle::current(),
        })
    }

    /// A new request is fetched after `delay`, or as soon as someone waits for it.
    pub fn lease(
        self: &Arc<Self>,
        request: &Arc<Request>,
        namespace: &str,
        delay: Duration,
    ) -> Lease {
        self.slot(request, Some(namespace), State::new(None), delay)
    }

    /// Takes a session from the checkpoint, unless the one that is held lasts longer, or the server has refused it.
    pub fn restore(self: &Arc<Self>, request: &Arc<Request>, session: Session) -> Lease {
        let held = || Held::new(session.clone(), &*self.source);
        let lease = self.slot(request, None, State::new(Some(held())), Duration::ZERO);
        let is_held = lease
            .session()
            .is_some_and(|held| held.access_key_id == session.access_key_id);
        // STS counts whole seconds, so a flushed session can expire together with its replacement.
        if !is_held && !lease.is_refused() && lease.expiry() <= Some(session.expires) {
            lease.0.shared.state.send_modify(|state| state.hold(held()));
        }
        lease
    }

    /// Serves `session` for a new request too, until the source has been asked about that.
    pub fn carry_over(
        self: &Arc<Self>,
        request: &Arc<Request>,
        namespace: &str,
        session: Session,
    ) -> Lease {
        let doubted = State::doubted(Some(Held::new(session, &*self.source)));
        self.slot(request, Some(namespace), doubted, UNTIL_CONFIRMED.after(1))
    }

    /// Where its sessions come from.
    pub fn source(&self) -> Arc<dyn Source> {
        self.source.clone()
    }

    fn slot(
        self: &Arc<Self>,
        request: &Arc<Request>,
        namespace: Option<&str>,
        first: State,
        delay: Duration,
    ) -> Lease {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get(request).and_then(Weak::upgrade) {
            slot.shared.belongs_to(namespace);
            return Lease(slot);
        }
        let shared = Arc::new(Shared {
            state: watch::Sender::new(first),
            wanted: Notify::new(),
            namespace: OnceLock::new(),
        });
        shared.belongs_to(namespace);
        let task = AbortOnDropHandle::new(self.runtime.spawn(self.clone().keep_fresh(
            request.clone(),
            shared.clone(),
            delay,
        )));
        let slot = Arc::new(Slot {
            cache: self.clone(),
            request: request.clone(),
            shared,
            _task: task,
        });
        slots.insert(request.clone(), Arc::downgrade(&slot));
        Lease(slot)
    }

    /// Whether some lease holds this request, so that another costs no call.
    pub fn has(&self, request: &Request) -> bool {
        self.slots.lock().contains_key(request)
    }

    /// One for each request that is held.
    pub fn leases(&self) -> Vec<Lease> {
        self.slots
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .map(Lease)
            .collect()
    }

    /// Drops the sessions of a role, given by name or ARN, and waits a moment for new ones.
    pub fn flush(&self, role: &str, place: String) -> impl Future<Output = Flushed> + use<> {
        let of_role = |lease: &&Lease| {
            let session = lease.session();
            lease
                .request()
                .role()
                .or(session.as_ref().map(|session| &session.role))
                .is_some_and(|cached| cached.is_called(role.trim()))
        };
        let leases: Vec<_> = self.leases().iter().filter(of_role).cloned().collect();
        leases.iter().for_each(Lease::flush);
        async move {
            let outcomes = join_all(leases.iter().map(|lease| lease.wait(AFTER_FLUSH))).await;
            let failure = outcomes.into_iter().find_map(Result::err);
            Flushed {
                place,
                sessions: leases.len(),
                failure: failure.map(|failure| failure.message),
            }
        }
    }

    /// Signals each new or dropped session.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    async fn keep_fresh(
        self: Arc<Self>,
        request: Arc<Request>,
        shared: Arc<Shared>,
        delay: Duration,
    ) {
        let mut failures = 0;
        let mut pause = Some(delay);
        loop {
            tokio::select! {
                () = shared.due(pause) => {}
                () = shared.wanted() => {}
            }
            let namespace = shared.namespace.get().map_or("", String::as_str);
            shared.state.send_modify(State::asking);
            let outcome = self.turns.take(namespace, self.fetch(&request)).await;
            shared.state.send_modify(|state| {
                let next = match outcome {
                    Ok(held) => state.succeeded(held),
                    Err(failure) => state.failed(&request, failure),
                };
                failures = if matches!(next, Next::AtRenewal) {
                    0
                } else {
                    failures + 1
                };
                pause = match next {
                    Next::AtRenewal => Some(Duration::ZERO),
                    Next::Retry(backoff) => Some(backoff.after(failures)),
                    Next::WhenAsked => None,
                };
                state.on_demand = Instant::now() + pause.unwrap_or(ON_DEMAND).min(ON_DEMAND);
            });
            self.changed.send_replace(());
        }
    }

    async fn fetch(&self, request: &Arc<Request>) -> Result<Held, Failure> {
        let held = Held::new(
            self.source.clone().fetch(request.clone()).await?,
            &*self.source,
        );
        if held.left() <= MARGIN {
            let expired = held.session.expires;
            return Err(Failure::unavailable(format!(
                "the new session expired at {expired:.0}: check the node's clock"
            )));
        }
        Ok(held)
    }
}

impl Shared {
    /// A session from the checkpoint has no namespace until a pod leases it.
    fn belongs_to(&self, namespace: Option<&str>) {
        if let Some(namespace) = namespace {
            self.namespace.get_or_init(|| namespace.into());
        }
    }

    async fn due(&self, pause: Option<Duration>) {
        let Some(pause) = pause else {
            return std::future::pending().await;
        };
        if !pause.is_zero() {
            sleep(pause).await;
        }
        loop {
            let wait = self.state.borrow().until_renewal();
            if wait.is_zero() {
                return;
            }
            sleep(wait.min(GLANCE)).await;
        }
    }

    async fn wanted(&self) {
        loop {
            self.wanted.notified().await;
            // The wish may be from before the last attempt.
            let state = self.state.borrow();
            let is_wanted = match state.valid() {
                Some(_) => state.until_renewal().is_zero(),
                None => Instant::now() >= state.on_demand,
            };
            if is_wanted {
                return;
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut slots = self.cache.slots.lock();
        // Since the last lease went, another thread may have put a new slot under this request.
        if slots
            .get(&self.request)
            .is_some_and(|slot| slot.strong_count() == 0)
        {
            slots.remove(&self.request);
        }
        self.cache.changed.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        broker::tests::{FakeSource, request},
        model::FailureKind,
    };

    #[tokio::test(start_paused = true)]
    async fn a_slot_that_ends_late_leaves_its_successor_alone() {
        let cache = Cache::new(FakeSource::new());
        // Its last lease is gone, and its `drop` has yet to run.
        let ending = Arc::into_inner(cache.lease(&request("a"), "shop", Duration::ZERO).0);
        let _successor = cache.lease(&request("a"), "shop", Duration::ZERO);
        drop(ending);
        assert_eq!(cache.leases().len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_fetch_that_was_under_way_answers_no_later_doubt() {
        let source = FakeSource::new();
        let lease = Cache::new(source.clone()).lease(&request("a"), "shop", Duration::ZERO);
        sleep(Duration::from_secs(1)).await;
        lease.confirm();
        sleep(Duration::from_millis(50)).await;
        lease.confirm();
        sleep(Duration::from_millis(60)).await;
        *source.fault.lock() = Some(FailureKind::Refused);
        sleep(Duration::from_secs(1)).await;
        assert!(lease.session().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_fetch_that_was_under_way_does_not_outlast_a_flush() {
        let source = FakeSource::new();
        let lease = Cache::new(source.clone()).lease(&request("a"), "shop", Duration::ZERO);
        sleep(Duration::from_millis(50)).await;
        lease.flush();
        sleep(Duration::from_millis(60)).await;
        *source.fault.lock() = Some(FailureKind::Refused);
        sleep(Duration::from_secs(1)).await;
        assert!(lease.session().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_checkpoint_does_not_lift_a_refusal() {
        let source = FakeSource::new();
        let cache = Cache::new(source.clone());
        let lease = cache.lease(&request("a"), "shop", Duration::ZERO);
        let session = lease.wait(Duration::from_secs(1)).await.unwrap();
        *source.fault.lock() = Some(FailureKind::Refused);
        lease.confirm();
        sleep(Duration::from_secs(1)).await;
        cache.restore(&request("a"), Session::clone(&session));
        assert!(lease.session().is_none());
    }
}
