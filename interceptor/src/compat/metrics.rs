//! The main metrics of kube2iam and kiam under their own names, so that existing alerts survive.

use std::{collections::HashSet, time::Duration};

use hyper::{Method, StatusCode};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    formats::{Outcome, Route},
    model::RoleArn,
    support::metrics::{Labels, Observer, add},
};

/// kube2iam labels by role. Past this many, roles share the label `other`.
const ROLE_LABELS: usize = 200;

type Counters<const N: usize> = Family<Labels<N>, Counter>;
type Timings<const N: usize> = Family<Labels<N>, Histogram, fn() -> Histogram>;

fn doubling<const BUCKETS: u16>() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, BUCKETS))
}

/// kube2iam's metrics.
pub struct Kube2iam {
    registry: Registry,
    requests: Timings<3>,
    sts_calls: Timings<2>,
    cache_hits: Counters<1>,
    healthy: Gauge,
    roles: Mutex<HashSet<String>>,
}

impl Kube2iam {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("kube2iam");
        let version = [("version", env!("CARGO_PKG_VERSION").into())];
        add(
            &mut registry,
            "info",
            "The running version",
            Family::<Labels<1>, Gauge>::default(),
        )
        .get_or_create(&version)
        .set(1);
        Self {
            requests: add(
                &mut registry,
                "http_request_duration_seconds",
                "Requests",
                Timings::new_with_constructor(doubling::<14>),
            ),
            sts_calls: add(
                &mut registry,
                "iam_request_duration_seconds",
                "STS calls",
                Timings::new_with_constructor(doubling::<14>),
            ),
            cache_hits: add(
                &mut registry,
                "iam_cache_hits",
                "Cache hits",
                Family::default(),
            ),
            healthy: add(
                &mut registry,
                "healthcheck_status",
                "1 if the agent is ready",
                Gauge::default(),
            ),
            roles: Mutex::default(),
            registry,
        }
    }

    fn role_label(&self, role: Option<&RoleArn>) -> (&'static str, String) {
        // Label values are written without escaping.
        let plain = role
            .map(RoleArn::as_str)
            .filter(|role| !role.contains(['"', '\\']));
        let mut roles = self.roles.lock();
        let role = plain.filter(|&role| {
            roles.contains(role) || roles.len() < ROLE_LABELS && roles.insert(role.into())
        });
        ("role_arn", role.unwrap_or("other").into())
    }
}

impl Observer for Kube2iam {
    fn call(&self, route: Route, _: Outcome, method: &Method, status: StatusCode, took: Duration) {
        let handler = match route {
            Route::RoleName => "securityCredentialsHandler",
            Route::Credentials => "roleHandler",
            _ => "reverseProxyHandler",
        };
        let method = if matches!(*method, Method::GET | Method::HEAD | Method::PUT) {
            method.as_str()
        } else {
            "other"
        };
        let labels = [
            ("code", status.as_str().into()),
            ("method", method.into()),
            ("handler", handler.into()),
        ];
        self.requests
            .get_or_create(&labels)
            .observe(took.as_secs_f64());
    }

    fn sts_call(&self, role: &RoleArn, code: &str, took: Duration) {
        self.sts_calls
            .get_or_create(&[("code", code.into()), self.role_label(Some(role))])
            .observe(took.as_secs_f64());
    }

    fn cache_lookup(&self, role: Option<&RoleArn>, hit: bool) {
        self.cache_hits
            .get_or_create(&[self.role_label(role)])
            .inc_by(hit.into());
    }

    fn scrape(&self, ready: bool, _: usize) -> &Registry {
        self.healthy.set(ready.into());
        &self.registry
    }
}

/// kiam's metrics.
pub struct Kiam {
    registry: Registry,
    latency: Timings<1>,
    responses: Counters<2>,
    successes: Counters<1>,
    fetch_errors: Counters<1>,
    find_role_errors: Counters<1>,
    empty_roles: Counters<1>,
    blocked: Counter,
    hits: Counter,
    misses: Counter,
    issuing_errors: Counter,
    sts_calls: Histogram,
    cache_size: Gauge,
}

impl Kiam {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("kiam");
        Self {
            latency: add(
                &mut registry,
                "metadata_handler_latency_seconds",
                "Requests",
                Timings::new_with_constructor(doubling::<13>),
            ),
            responses: add(
                &mut registry,
                "metadata_responses",
                "Replies",
                Family::default(),
            ),
            successes: add(
                &mut registry,
                "metadata_success",
                "Requests that were served",
                Family::default(),
            ),
            fetch_errors: add(
                &mut registry,
                "metadata_credential_fetch_errors",
                "Credentials not given",
                Family::default(),
            ),
            find_role_errors: add(
                &mut registry,
                "metadata_find_role_errors",
                "Roles not found",
                Family::default(),
            ),
            empty_roles: add(
                &mut registry,
                "metadata_empty_role",
                "Pods without a role",
                Family::default(),
            ),
            blocked: add(
                &mut registry,
                "metadata_proxy_requests_blocked",
                "Paths that were blocked",
                Counter::default(),
            ),
            hits: add(
                &mut registry,
                "sts_cache_hit",
                "Cache hits",
                Counter::default(),
            ),
            misses: add(
                &mut registry,
                "sts_cache_miss",
                "Cache misses",
                Counter::default(),
            ),
            issuing_errors: add(
                &mut registry,
                "sts_issuing_errors",
                "Failed STS calls",
                Counter::default(),
            ),
            sts_calls: add(
                &mut registry,
                "sts_assumerole_timing_seconds",
                "STS calls",
                doubling::<13>(),
            ),
            cache_size: add(
                &mut registry,
                "sts_cacheSize",
                "Sessions in the cache",
                Gauge::default(),
            ),
            registry,
        }
    }
}

impl Observer for Kiam {
    fn call(&self, route: Route, outcome: Outcome, _: &Method, status: StatusCode, took: Duration) {
        let (handler, errors) = match route {
            Route::RoleName => ("roleName", Some(&self.find_role_errors)),
            Route::Credentials => ("credentials", Some(&self.fetch_errors)),
            _ => ("proxy", None),
        };
        let by_handler = [("handler", handler.to_owned())];
        self.latency
            .get_or_create(&by_handler)
            .observe(took.as_secs_f64());
        self.responses
            .get_or_create(&[
                ("handler", handler.into()),
                ("code", status.as_str().into()),
            ])
            .inc();
        self.blocked.inc_by((outcome == Outcome::Blocked).into());
        let counter = match outcome {
            Outcome::Served | Outcome::Relayed => Some(&self.successes),
            Outcome::NoRole => Some(&self.empty_roles),
            _ => errors,
        };
        if let Some(counter) = counter {
            counter.get_or_create(&by_handler).inc();
        }
    }

    fn sts_call(&self, _: &RoleArn, code: &str, took: Duration) {
        self.sts_calls.observe(took.as_secs_f64());
        self.issuing_errors.inc_by((code != "Success").into());
    }

    fn cache_lookup(&self, _: Option<&RoleArn>, hit: bool) {
        if hit { &self.hits } else { &self.misses }.inc();
    }

    fn scrape(&self, _: bool, sessions: usize) -> &Registry {
        self.cache_size.set(sessions as i64);
        &self.registry
    }
}
