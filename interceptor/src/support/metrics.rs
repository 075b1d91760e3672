//! Prometheus metrics. No label holds a pod's text.

use std::{
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use hyper::{Method, StatusCode, header::CONTENT_TYPE};
use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::http;
use crate::{
    formats::{Outcome, Route, report::WatchHealth},
    model::RoleArn,
};

/// This process's counters.
pub fn metrics() -> &'static Metrics {
    static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);
    &METRICS
}

/// Names and values.
pub type Labels<const N: usize> = [(&'static str, String); N];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct CallLabels {
    route: Route,
    outcome: Outcome,
    imds: &'static str,
}

/// What is counted as it happens. [`Gauges`] has the rest.
pub struct Metrics {
    registry: Registry,
    calls: Family<CallLabels, Counter>,
    call_seconds: Histogram,
    sts_calls: Family<Labels<2>, Counter>,
    sts_seconds: Histogram,
    cache_hits: Counter,
    cache_misses: Counter,
    dropped_connections: Counter,
    repairs: Family<Labels<1>, Counter>,
    server_requests: Family<Labels<1>, Counter>,
    observer: OnceLock<Box<dyn Observer>>,
}

/// Keeps metrics of its own about what these count.
pub trait Observer: Send + Sync {
    /// A pod's request was answered.
    fn call(
        &self,
        route: Route,
        outcome: Outcome,
        method: &Method,
        status: StatusCode,
        took: Duration,
    );
    /// STS answered with this code.
    fn sts_call(&self, role: &RoleArn, code: &str, took: Duration);
    /// A session was asked for, and was or was not ready.
    fn cache_lookup(&self, role: Option<&RoleArn>, hit: bool);
    /// Brings its gauges up to date, and returns what is to be shown.
    fn scrape(&self, ready: bool, sessions: usize) -> &Registry;
}

/// Registers a metric, and returns a handle on it.
pub fn add<M>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M
where
    M: prometheus_client::registry::Metric + Clone,
{
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("interceptor");
        let seconds = |first, count| Histogram::new(exponential_buckets(first, 2.5, count));
        Self {
            calls: add(
                &mut registry,
                "requests",
                "Requests from pods",
                Family::default(),
            ),
            call_seconds: add(
                &mut registry,
                "request_duration_seconds",
                "Time to answer a pod",
                seconds(0.0001, 13),
            ),
            sts_calls: add(
                &mut registry,
                "sts_calls",
                "Calls to STS",
                Family::default(),
            ),
            sts_seconds: add(
                &mut registry,
                "sts_call_duration_seconds",
                "Time that STS took",
                seconds(0.01, 9),
            ),
            cache_hits: add(
                &mut registry,
                "cache_hits",
                "Requests whose session was ready",
                Counter::default(),
            ),
            cache_misses: add(
                &mut registry,
                "cache_misses",
                "Requests that waited for a session",
                Counter::default(),
            ),
            dropped_connections: add(
                &mut registry,
                "dropped_connections",
                "Connections closed to stay within the node's budget",
                Counter::default(),
            ),
            repairs: add(
                &mut registry,
                "repairs",
                "Hooks, rules and pins that were put back",
                Family::default(),
            ),
            server_requests: add(
                &mut registry,
                "server_requests",
                "Requests from agents",
                Family::default(),
            ),
            observer: OnceLock::new(),
            registry,
        }
    }

    /// Only the first observer counts.
    pub fn observe_with(&self, observer: Box<dyn Observer>) {
        let _ = self.observer.set(observer);
    }

    /// A pod's request was answered.
    pub fn call(
        &self,
        route: Route,
        outcome: Outcome,
        imdsv2: bool,
        method: &Method,
        status: StatusCode,
        took: Duration,
    ) {
        self.calls
            .get_or_create(&CallLabels {
                route,
                outcome,
                imds: if imdsv2 { "v2" } else { "v1" },
            })
            .inc();
        self.call_seconds.observe(took.as_secs_f64());
        if let Some(observer) = self.observer.get() {
            observer.call(route, outcome, method, status, took);
        }
    }

    /// STS answered with this code.
    pub fn sts_call(&self, action: &str, role: Option<&RoleArn>, code: &str, took: Duration) {
        // A proxy in front of STS could answer with any text.
        let code = if code.len() <= 40
            && code
                .chars()
                .all(|character| character.is_ascii_alphabetic())
        {
            code
        } else {
            "UnknownError"
        };
        self.sts_calls
            .get_or_create(&[("action", action.into()), ("code", code.into())])
            .inc();
        self.sts_seconds.observe(took.as_secs_f64());
        if let Some((observer, role)) = self.observer.get().zip(role) {
            observer.sts_call(role, code, took);
        }
    }

    /// A session was asked for, and was or was not ready.
    pub fn cache_lookup(&self, role: Option<&RoleArn>, hit: bool) {
        if hit {
            &self.cache_hits
        } else {
            &self.cache_misses
        }
        .inc();
        if let Some(observer) = self.observer.get() {
            observer.cache_lookup(role, hit);
        }
    }

    /// A connection had to make way.
    pub fn dropped_connection(&self) {
        self.dropped_connections.inc();
    }

    /// A count of zero makes the series exist, so that `increase` sees the first repair.
    pub fn repairs(&self, what: &str, count: usize) {
        self.repairs
            .get_or_create(&[("what", what.into())])
            .inc_by(count as u64);
    }

    /// An agent's request was answered with this status.
    pub fn server_request(&self, code: &str) {
        self.server_requests
            .get_or_create(&[("code", code.into())])
            .inc();
    }

    /// The body of `/metrics`.
    pub fn page(&self, gauges: Gauges) -> http::Reply {
        let inherited = self
            .observer
            .get()
            .map(|observer| observer.scrape(gauges.ready, gauges.sessions));
        let mut page = String::new();
        let mut registries = [Some(&self.registry), Some(&gauges.registry), inherited]
            .into_iter()
            .flatten();
        let written =
            registries.try_for_each(|registry| text::encode_registry(&mut page, registry));
        if written.and_then(|()| text::encode_eof(&mut page)).is_err() {
            return http::text(
                StatusCode::INTERNAL_SERVER_ERROR,
                "cannot encode the metrics",
            );
        }
        let mut reply = http::text(StatusCode::OK, page);
        let openmetrics = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        reply.headers_mut().insert(
            CONTENT_TYPE,
            hyper::header::HeaderValue::from_static(openmetrics),
        );
        reply
    }
}

/// Figures that are read at the moment of a scrape.
pub struct Gauges {
    registry: Registry,
    ready: bool,
    sessions: usize,
}

impl Gauges {
    /// With those that both daemons have.
    pub fn new(ready: bool, sessions: usize) -> Self {
        let mut gauges = Self {
            registry: Registry::with_prefix("interceptor"),
            ready,
            sessions,
        };
        gauges.each(
            "build_info",
            "The running version",
            "version",
            [(env!("CARGO_PKG_VERSION"), 1)],
        );
        gauges.one("ready", "1 if nothing is outstanding", ready.into());
        gauges.one(
            "sessions",
            "Distinct requests in the cache",
            sessions as u64,
        );
        gauges
    }

    /// A gauge with no label.
    pub fn one(&mut self, name: &str, help: &str, value: u64) {
        self.registry
            .register(name, help, ConstGauge::new(value as i64));
    }

    /// A counter that something else keeps.
    pub fn total(&mut self, name: &str, help: &str, value: u64) {
        self.registry.register(name, help, ConstCounter::new(value));
    }

    /// A gauge with one label.
    pub fn each<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        let family = add(
            &mut self.registry,
            name,
            help,
            Family::<Labels<1>, Gauge>::default(),
        );
        for (value, figure) in values {
            family
                .get_or_create(&[(label, value.into())])
                .set(figure as i64);
        }
    }

    /// The age and the failures of each watch.
    pub fn watches(&mut self, watches: &[WatchHealth]) {
        let ages = watches
            .iter()
            .map(|watch| (watch.resource.as_str(), watch.age_seconds));
        self.each(
            "watch_age_seconds",
            "Time since the API server last answered",
            "resource",
            ages,
        );
        let failures = add(
            &mut self.registry,
            "watch_failures",
            "Failed lists and watches",
            Family::<Labels<1>, Counter>::default(),
        );
        for watch in watches {
            failures
                .get_or_create(&[("resource", watch.resource.clone())])
                .inc_by(watch.failures);
        }
    }
}
