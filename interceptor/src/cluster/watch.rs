//! Lists a collection and follows its changes, and notices when it stops hearing.
//!
//! kube's watcher cannot be used: it hides reconnects, so that a dead watch looks like a quiet one.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use futures::{FutureExt, StreamExt, future::BoxFuture};
use kube::{
    Client,
    core::{Request, WatchEvent, params::WatchParams},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tracing::{info, warn};

use super::{
    Api, Object, Resource, SharedInterest,
    api::{Busy, TIMEOUT, collection, describe, within},
    list,
};
use crate::{
    formats::report::WatchHealth,
    support::{backoff::Backoff, clock::Moment},
};

/// The least time between lists on demand, while the API server works and while it fails.
const LIST_GAP: Duration = Duration::from_millis(200);
const LIST_GAP_FAILING: Duration = Duration::from_secs(2);

/// What a watch reports.
pub enum Change<T> {
    /// The whole collection, when it was asked for, and its version. A failed or partial list is never reported.
    All(Vec<T>, Moment, u64),
    Put(T),
    Gone(T),
}

struct State {
    health: WatchHealth,
    heard: Instant,
    /// The newest ask that a list has finished for.
    answered: u64,
    last_list_worked: bool,
}

/// A handle on a running watch. It runs for the life of the process.
pub struct Watch {
    state: watch::Sender<State>,
    asked: watch::Sender<u64>,
}

impl Watch {
    /// At most four tries a minute from each node, once an outage has lasted.
    pub const RETRY: Backoff = Backoff {
        first: Duration::from_millis(500),
        longest: Duration::from_secs(15),
    };

    /// The API server is asked to end each watch after `period`. One that outlasts it is dead.
    ///
    /// Nothing more is read until the future of a `report` has ended.
    pub fn start<T: Object, Taken: Future<Output = ()> + Send + 'static>(
        api: &Arc<Api>,
        resource: Resource,
        period: Duration,
        interest: SharedInterest,
        report: impl Fn(Change<T>) -> Taken + Send + Sync + 'static,
    ) -> Arc<Self> {
        let health = WatchHealth {
            resource: resource.plural.into(),
            ..WatchHealth::default()
        };
        let watch = Arc::new(Self {
            state: watch::Sender::new(State {
                health,
                heard: Instant::now(),
                answered: 0,
                last_list_worked: false,
            }),
            asked: watch::Sender::new(0),
        });
        let api = api.clone();
        let report = Box::new(move |change| report(change).boxed());
        tokio::spawn(
            Watcher {
                watch: watch.clone(),
                api,
                resource,
                period,
                interest,
                report,
                version: None,
                list_by: None,
                failures: 0,
            }
            .run(),
        );
        watch
    }

    /// Whether the watch works, and how long ago it last heard anything.
    pub fn health(&self) -> WatchHealth {
        let state = self.state.borrow();
        WatchHealth {
            age_seconds: state.heard.elapsed().as_secs(),
            ..state.health.clone()
        }
    }

    /// Waits until each has been listed once.
    pub async fn all_listed(watches: &[Arc<Self>]) {
        for watch in watches {
            let _ = watch
                .state
                .subscribe()
                .wait_for(|state| state.health.listed)
                .await;
        }
    }

    /// Has the collection listed again, on a new connection, until that works.
    pub fn ask_for_list(&self) {
        self.asked.send_modify(|asked| *asked += 1);
    }

    /// The same, and tells whether the first try worked. Concurrent callers share a list.
    pub async fn relist(&self) -> bool {
        self.ask_for_list();
        let ticket = *self.asked.borrow();
        self.state
            .subscribe()
            .wait_for(|state| state.answered >= ticket)
            .await
            .is_ok_and(|state| state.last_list_worked)
    }

    /// Ends when a list has been asked for, though not before `earliest`.
    async fn until_asked(self: Arc<Self>, earliest: Instant) {
        let is_new = |&asked: &u64| asked > self.state.borrow().answered;
        let _ = self.asked.subscribe().wait_for(is_new).await;
        sleep_until(earliest).await;
    }

    fn heard(&self) {
        self.state.send_if_modified(|state| {
            state.heard = Instant::now();
            false
        });
    }
}

struct Watcher<T> {
    watch: Arc<Watch>,
    api: Arc<Api>,
    resource: Resource,
    period: Duration,
    interest: SharedInterest,
    report: Box<dyn Fn(Change<T>) -> BoxFuture<'static, ()> + Send + Sync>,
    /// Where to resume, or `None` if a list is due.
    version: Option<String>,
    /// The history may have changed, so a list is due by then.
    list_by: Option<Instant>,
    /// In a row.
    failures: u32,
}

impl<T: Object> Watcher<T> {
    async fn run(mut self) {
        loop {
            let began = Instant::now();
            if let Err(error) = self.list_and_follow(began).await {
                self.rest_after(error, began).await;
            }
            sleep_until(began + LIST_GAP).await;
        }
    }

    /// Lists if it must, and then follows until the next list is due.
    async fn list_and_follow(&mut self, began: Instant) -> Result<()> {
        let client = self.api.fresh_client()?;
        if self.version.is_none() || self.list_by.is_some_and(|due| due <= began) {
            self.list(&client).await?;
        }
        let list_is_due = self.list_is_due(began + LIST_GAP);
        let follow = async {
            while self.version.is_some() {
                self.follow(&client).await?;
                self.failures = 0;
            }
            self.doubt_history();
            self.list_is_due(began + LIST_GAP).await;
            anyhow::Ok(())
        };
        tokio::select! {
            outcome = follow => outcome?,
            () = list_is_due => {}
        }
        self.version = None;
        Ok(())
    }

    async fn rest_after(&mut self, error: anyhow::Error, began: Instant) {
        self.failures += 1;
        let asked_wait = error.downcast_ref().map(|Busy(wait)| *wait);
        self.failed(error);
        if let Some(wait) = asked_wait {
            // The whole fleet may have been told the same time.
            sleep(wait.mul_f64(1.0 + fastrand::f64())).await;
        }
        tokio::select! {
            () = sleep(Watch::RETRY.after(self.failures)) => {}
            () = self.watch.clone().until_asked(began + LIST_GAP_FAILING) => self.version = None,
        }
    }

    /// Every node loses its watch when an API server stops, so each picks its own moment for a costly list.
    fn doubt_history(&mut self) {
        let spread = if T::IS_COSTLY_TO_LIST {
            self.period / 2
        } else {
            Duration::ZERO
        };
        self.list_by
            .get_or_insert(Instant::now() + spread.mul_f64(fastrand::f64()));
    }

    /// Ends when a caller wants a list, though not before `earliest`, or when one is due anyway.
    fn list_is_due(&self, earliest: Instant) -> impl Future<Output = ()> + use<T> {
        let (watch, list_by) = (self.watch.clone(), self.list_by);
        let by_itself = async move {
            match list_by {
                Some(due) => sleep_until(due).await,
                None => pending().await,
            }
        };
        async move {
            tokio::select! {
                () = watch.until_asked(earliest) => {}
                () = by_itself => {}
            }
        }
    }

    fn failed(&self, error: anyhow::Error) {
        let error = format!("{error:#}");
        warn!(
            resource = self.resource.plural,
            error, "the watch failed; what is known stays in force"
        );
        self.watch.state.send_modify(|state| {
            state.health.failures += 1;
            state.health.error = Some(error);
        });
    }

    fn request(&self) -> Request {
        collection(self.resource.namespace.as_deref(), self.resource.plural)
    }

    async fn list(&mut self, client: &Client) -> Result<()> {
        let ticket = *self.watch.asked.borrow();
        let began = Moment::now();
        let listed = match list::read(client, &self.resource, &self.interest).await {
            Ok((objects, version)) => {
                let number = version.as_ref().and_then(|text| text.parse().ok());
                self.version = version;
                self.list_by = None;
                (self.report)(Change::All(objects, began, number.unwrap_or_default())).await;
                self.watch.heard();
                Ok(())
            }
            Err(error) => Err(error),
        };
        self.watch.state.send_modify(|state| {
            state.answered = ticket;
            state.last_list_worked = listed.is_ok();
            state.health.listed |= listed.is_ok();
            state.health.lists += 1;
        });
        listed
    }

    /// Follows one watch request to its end.
    async fn follow(&mut self, client: &Client) -> Result<()> {
        // Unequal periods keep a fleet that started together from reconnecting together.
        let period = self
            .period
            .mul_f64(0.8 + fastrand::f64() / 5.0)
            .as_secs()
            .max(1);
        let began = Instant::now();
        let deadline = Duration::from_secs(period) + TIMEOUT;
        let params = WatchParams {
            field_selector: self.resource.fields.clone(),
            label_selector: self.resource.labels.clone(),
            ..WatchParams::default()
        };
        let request = if T::METADATA_ONLY {
            Request::watch_metadata
        } else {
            Request::watch
        };
        let version = self.version.as_deref().unwrap_or_default();
        let request = request(&self.request(), &params.timeout(period as u32), version)?;
        let events = match within(TIMEOUT, client.request_events::<T::Raw>(request)).await {
            Err(kube::Error::Api(status)) if status.code == 410 => {
                self.version = None;
                return Ok(());
            }
            events => events.map_err(describe)?,
        };
        self.recovered();
        let mut events = pin!(events);
        let silent = |_| {
            anyhow!(
                "the watch went silent: it had not ended after {} s",
                deadline.as_secs()
            )
        };
        while let Some(event) = timeout_at(began + deadline, events.next())
            .await
            .map_err(silent)?
            .transpose()
            .map_err(describe)?
        {
            self.watch.heard();
            match event {
                WatchEvent::Added(raw) | WatchEvent::Modified(raw) => {
                    self.apply(raw, Change::Put).await
                }
                WatchEvent::Deleted(raw) => self.apply(raw, Change::Gone).await,
                WatchEvent::Bookmark(mark) => self.version = Some(mark.metadata.resource_version),
                WatchEvent::Error(status) => {
                    // History was compacted, or etcd was restored: only a list can tell what is gone.
                    self.version = None;
                    return if status.code == 410 {
                        Ok(())
                    } else {
                        Err(describe(kube::Error::Api(status)))
                    };
                }
            }
        }
        // A watch is cut short when the API server stops. The next one may know another history.
        if began.elapsed() + Duration::from_secs(1) < Duration::from_secs(period) {
            self.doubt_history();
            return Err(anyhow!("the API server ended the watch early"));
        }
        Ok(())
    }

    async fn apply(&mut self, raw: T::Raw, change: fn(T) -> Change<T>) {
        self.version = Some(raw.as_ref().resource_version.clone());
        (self.report)(change(T::from_raw(raw, &self.interest))).await;
    }

    fn recovered(&self) {
        self.watch.heard();
        if self
            .watch
            .state
            .send_if_modified(|state| state.health.error.take().is_some())
        {
            info!(resource = self.resource.plural, "the watch works again");
        }
    }
}
