//! The cache, on paused time.

use std::{sync::Arc, time::Duration};

use futures::future::{BoxFuture, join_all};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};

use super::*;
use crate::{
    cluster::Change,
    model::{AssumeRole, Failure, FailureKind, Few, Narrowing, Request, RoleArn, Session, Source},
    model::{Namespace, Pod, Versioned},
    policy::{ALLOWED_ROLES, Policy, ROLE},
    settings::tests::policy,
    support::clock,
};

const PATIENCE: Duration = Duration::from_secs(4);

/// STS with a true clock, which takes 100 ms. A session's token is the request that it was given for.
#[derive(Default)]
pub struct FakeSource {
    pub fault: Mutex<Option<FailureKind>>,
    pub calls: Mutex<Vec<Instant>>,
}

impl FakeSource {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn set_down(&self, down: bool) {
        *self.fault.lock() = down.then_some(FailureKind::Unavailable);
    }

    fn count(&self) -> usize {
        self.calls.lock().len()
    }
}

impl Source for FakeSource {
    fn capacity(&self) -> usize {
        1000
    }

    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>> {
        let is_down = *self.fault.lock() == Some(FailureKind::Unavailable);
        Box::pin(async move {
            if is_down {
                Err(Failure::unavailable("a fault"))
            } else {
                Ok("node".into())
            }
        })
    }

    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        Box::pin(async move {
            self.calls.lock().push(Instant::now());
            let number = self.count();
            sleep(Duration::from_millis(100)).await;
            self.fault
                .lock()
                .map_or(Ok(()), |kind| Err(Failure::new(kind, "a fault")))?;
            // STS counts whole seconds.
            let issued = Timestamp::from_second(clock::true_time().as_second()).unwrap();
            Ok(Session {
                role: request
                    .role()
                    .cloned()
                    .unwrap_or(RoleArn::already_resolved("delegated".into())),
                name: String::new(),
                access_key_id: format!("KEY{number}"),
                secret_access_key: String::new().into(),
                token: format!("{request:?}").into(),
                issued,
                expires: issued + Duration::from_secs(3600),
                request_id: None,
                terms: Vec::new(),
            })
        })
    }
}

/// An agent's, on this runtime.
pub fn roster(policy: Policy, source: Arc<FakeSource>) -> Arc<Roster> {
    let fetch = Fetch::Ahead {
        spread: Duration::ZERO,
    };
    Roster::start(policy, Cache::new(source), fetch, &Handle::current())
}

/// As a watch reports it.
pub fn put<T>(object: T) -> Change<Versioned<T>> {
    Change::Put(Versioned::unknown(object))
}

pub fn request(external_id: &str) -> Arc<Request> {
    Arc::new(Request::AssumeRole(AssumeRole {
        intransitive_tags: [].into(),
        role: RoleArn::resolve("arn:aws:iam::123456789012:role/app", None).unwrap(),
        via: None,
        session_name: "s".into(),
        seconds: 3600,
        external_id: Some(external_id.into()),
        tags: [].into(),
        source_identity: None,
        narrowing: Narrowing::default(),
    }))
}

fn leased() -> (Arc<FakeSource>, Arc<Cache>, Lease) {
    let source = FakeSource::new();
    let cache = Cache::new(source.clone());
    let lease = cache.lease(&request("a"), "shop", Duration::ZERO);
    (source, cache, lease)
}

async fn minutes(count: u64) {
    sleep(Duration::from_secs(60 * count)).await;
}

#[tokio::test(start_paused = true)]
async fn waiters_share_one_call_for_each_distinct_request() {
    let (source, cache, _) = leased();
    let leases: Vec<_> = ["a", "b"]
        .repeat(100)
        .into_iter()
        .map(|id| cache.lease(&request(id), "shop", Duration::ZERO))
        .collect();
    let sessions = join_all(leases.iter().map(|lease| lease.wait(PATIENCE))).await;
    assert_eq!(source.count(), 2);
    for (lease, session) in leases.iter().zip(sessions) {
        assert_eq!(
            session.unwrap().token.expose(),
            format!("{:?}", lease.request())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn renewal_is_near_halfway_with_jitter_and_ends_with_the_last_lease() {
    let (source, cache, first) = leased();
    let rest: Vec<_> = (1..20)
        .map(|id| cache.lease(&request(&id.to_string()), "shop", Duration::ZERO))
        .collect();
    minutes(25).await;
    assert_eq!(source.count(), 20);
    minutes(6).await;
    let renewals = source.calls.lock().split_off(20);
    assert!(renewals.len() == 20 && renewals[19] - renewals[0] > Duration::from_secs(60));
    drop((first, rest));
    minutes(120).await;
    assert_eq!((source.count(), cache.leases().len()), (20, 0));
}

#[tokio::test(start_paused = true)]
async fn an_outage_serves_until_expiry_and_no_longer_with_few_retries() {
    let (source, _, lease) = leased();
    let before = lease.wait(PATIENCE).await.unwrap();
    source.set_down(true);
    minutes(59).await;
    assert_eq!(
        lease.wait(PATIENCE).await.unwrap().access_key_id,
        before.access_key_id
    );
    assert!(
        (20..80).contains(&source.count()),
        "{} calls",
        source.count()
    );
    minutes(1).await;
    assert_eq!(lease.wait(PATIENCE).await.unwrap_err().message, "a fault");
    source.set_down(false);
    sleep(Duration::from_secs(10)).await;
    assert!(lease.wait(PATIENCE).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_denial_is_answered_at_once_and_mended_within_ten_seconds() {
    let (source, _, lease) = leased();
    *source.fault.lock() = Some(FailureKind::Denied);
    minutes(120).await;
    let before = source.count();
    for _ in 0..50 {
        assert_eq!(
            timeout(Duration::from_millis(101), lease.wait(PATIENCE))
                .await
                .unwrap()
                .unwrap_err()
                .kind,
            FailureKind::Denied
        );
    }
    assert!(before < 30 && source.count() <= before + 1);
    source.set_down(false);
    sleep(Duration::from_secs(10)).await;
    assert!(lease.wait(PATIENCE).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_caller_is_held_through_a_brief_failure_and_cuts_a_delay_short() {
    let (source, cache, _) = leased();
    let lease = cache.lease(&request("b"), "shop", Duration::from_secs(600));
    source.set_down(true);
    let mend = async {
        sleep(Duration::from_millis(150)).await;
        source.set_down(false);
    };
    assert!(tokio::join!(lease.wait(PATIENCE), mend).0.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_fetch_outlives_its_caller() {
    let (source, _, lease) = leased();
    assert!(lease.wait(Duration::from_millis(10)).await.is_err());
    sleep(Duration::from_millis(200)).await;
    assert!(lease.session().is_some() && source.count() == 1);
}

#[tokio::test(start_paused = true)]
async fn the_servers_refusal_ends_a_session_and_a_flush_replaces_one() {
    let (source, cache, lease) = leased();
    let before = lease.wait(PATIENCE).await.unwrap();
    let flush = |role| cache.flush(role, String::new());
    assert_eq!(
        (flush("pp").await.sessions, flush("app").await.sessions),
        (0, 1)
    );
    assert_ne!(
        lease.wait(PATIENCE).await.unwrap().access_key_id,
        before.access_key_id
    );
    *source.fault.lock() = Some(FailureKind::Refused);
    minutes(31).await;
    assert!(lease.session().is_none());
    source.set_down(true);
    assert_eq!(flush("app").await.failure.as_deref(), Some("a fault"));
    assert!(lease.session().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_set_back_does_not_revive_a_session() {
    let (source, _, lease) = leased();
    lease.wait(PATIENCE).await.unwrap();
    source.set_down(true);
    clock::jump(SignedDuration::from_hours(-3));
    minutes(61).await;
    assert!(lease.session().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_newer_session_from_the_checkpoint_replaces_an_older_one() {
    let (source, cache, lease) = leased();
    let old = Session::clone(&lease.wait(PATIENCE).await.unwrap());
    minutes(1).await;
    let new = source.fetch(request("a")).await.unwrap();
    for session in [&new, &old] {
        cache.restore(&request("a"), session.clone());
        assert_eq!(lease.session().unwrap().access_key_id, new.access_key_id);
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_from_the_checkpoint_replaces_one_of_the_same_second() {
    let (_source, cache, lease) = leased();
    let flushed = lease.wait(PATIENCE).await.unwrap();
    let replacement = Session {
        access_key_id: "REPLACEMENT".into(),
        ..Session::clone(&flushed)
    };
    cache.restore(&request("a"), replacement);
    assert_eq!(lease.session().unwrap().access_key_id, "REPLACEMENT");
}

#[tokio::test(start_paused = true)]
async fn a_delegated_session_goes_only_when_its_pod_may_no_longer_have_it() {
    let server = FakeSource::new();
    let policy = Policy {
        delegate: true,
        ..policy(&[])
    };
    let roster = roster(policy, server.clone());
    let allow = |roles: &str| {
        let annotations = [(ALLOWED_ROLES.into(), roles.into())].into();
        roster.on_namespaces(put(Namespace {
            labels: [].into(),
            name: "shop".into(),
            annotations,
        }))
    };
    let is_served = || roster.get("uid").unwrap().is_served();
    let annotations = Few::from_iter([(ROLE.into(), "app".into())]);
    allow("app").await;
    roster
        .on_pods(put(Pod {
            uid: "uid".into(),
            namespace: "shop".into(),
            annotations,
            ..Pod::default()
        }))
        .await;
    minutes(1).await;

    server.set_down(true);
    for edit in 0..50 {
        allow(&format!("app, other{edit}")).await;
        assert!(is_served(), "after edit {edit}");
    }
    minutes(1).await;
    assert!(is_served());
    allow("other").await;
    assert!(!is_served(), "even while the server is down");

    server.set_down(false);
    allow("app").await;
    minutes(1).await;
    assert!(is_served());
    *server.fault.lock() = Some(FailureKind::Refused);
    allow("app, more").await;
    sleep(Duration::from_secs(3)).await;
    assert!(!is_served(), "the server has the last word");
}
