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

use super::Dialect;
use crate::{
    model::{Outcome, RoleArn, Route},
    support::metrics::{Labels, add},
};

/// kube2iam labels by role. Past this many, roles share the label `other`.
const ROLE_LABELS: usize = 200;

type Counters<const N: usize> = Family<Labels<N>, Counter>;
type Timings<const N: usize> = Family<Labels<N>, Histogram, fn() -> Histogram>;

pub struct Inherited {
    registry: Registry,
    tool: Box<dyn Tool>,
}

pub trait Tool: Send + Sync {
    fn call(&self, route: Route, outcome: Outcome, method: &Method, status: StatusCode, took: Duration);
    fn sts_call(&self, role: &RoleArn, code: &str, took: Duration);
    fn cache_lookup(&self, role: Option<&RoleArn>, hit: bool);
    fn scrape(&self, ready: bool, sessions: usize);
}

impl Inherited {
    pub fn new(dialect: Dialect) -> Option<Self> {
        let mut registry = Registry::default();
        let tool: Box<dyn Tool> = match dialect {
            Dialect::Interceptor => return None,
            Dialect::Kube2iam => Box::new(Kube2iam::new(registry.sub_registry_with_prefix("kube2iam"))),
            Dialect::Kiam => Box::new(Kiam::new(registry.sub_registry_with_prefix("kiam"))),
        };
        Some(Self { registry, tool })
    }

    pub fn registry(&self, ready: bool, sessions: usize) -> &Registry {
        self.tool.scrape(ready, sessions);
        &self.registry
    }
}

impl std::ops::Deref for Inherited {
    type Target = dyn Tool;

    fn deref(&self) -> &Self::Target {
        &*self.tool
    }
}

fn doubling<const BUCKETS: u16>() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, BUCKETS))
}

struct Kube2iam {
    requests: Timings<3>,
    sts_calls: Timings<2>,
    cache_hits: Counters<1>,
    healthy: Gauge,
    roles: Mutex<HashSet<String>>,
}

impl Kube2iam {
    fn new(it: &mut Registry) -> Self {
        let version = [("version", env!("CARGO_PKG_VERSION").into())];
        add(it, "info", "The running version", Family::<Labels<1>, Gauge>::default())
            .get_or_create(&version)
            .set(1);
        Self {
            requests: add(
                it,
                "http_request_duration_seconds",
                "Requests",
                Timings::new_with_constructor(doubling::<14>),
            ),
            sts_calls: add(
                it,
                "iam_request_duration_seconds",
                "STS calls",
                Timings::new_with_constructor(doubling::<14>),
            ),
            cache_hits: add(it, "iam_cache_hits", "Cache hits", Family::default()),
            healthy: add(it, "healthcheck_status", "1 if the agent is ready", Gauge::default()),
            roles: Mutex::default(),
        }
    }

    fn role_label(&self, role: Option<&RoleArn>) -> (&'static str, String) {
        // Label values are written without escaping.
        let plain = role.map(RoleArn::as_str).filter(|role| !role.contains(['"', '\\']));
        let mut roles = self.roles.lock();
        let role = plain
            .filter(|&role| roles.contains(role) || roles.len() < ROLE_LABELS && roles.insert(role.into()));
        ("role_arn", role.unwrap_or("other").into())
    }
}

impl Tool for Kube2iam {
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
        let labels =
            [("code", status.as_str().into()), ("method", method.into()), ("handler", handler.into())];
        self.requests.get_or_create(&labels).observe(took.as_secs_f64());
    }

    fn sts_call(&self, role: &RoleArn, code: &str, took: Duration) {
        self.sts_calls
            .get_or_create(&[("code", code.into()), self.role_label(Some(role))])
            .observe(took.as_secs_f64());
    }

    fn cache_lookup(&self, role: Option<&RoleArn>, hit: bool) {
        self.cache_hits.get_or_create(&[self.role_label(role)]).inc_by(hit.into());
    }

    fn scrape(&self, ready: bool, _: usize) {
        self.healthy.set(ready.into());
    }
}

struct Kiam {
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
    fn new(it: &mut Registry) -> Self {
        Self {
            latency: add(
                it,
                "metadata_handler_latency_seconds",
                "Requests",
                Timings::new_with_constructor(doubling::<13>),
            ),
            responses: add(it, "metadata_responses", "Replies", Family::default()),
            successes: add(it, "metadata_success", "Requests that were served", Family::default()),
            fetch_errors: add(
                it,
                "metadata_credential_fetch_errors",
                "Credentials not given",
                Family::default(),
            ),
            find_role_errors: add(it, "metadata_find_role_errors", "Roles not found", Family::default()),
            empty_roles: add(it, "metadata_empty_role", "Pods without a role", Family::default()),
            blocked: add(
                it,
                "metadata_proxy_requests_blocked",
                "Paths that were blocked",
                Counter::default(),
            ),
            hits: add(it, "sts_cache_hit", "Cache hits", Counter::default()),
            misses: add(it, "sts_cache_miss", "Cache misses", Counter::default()),
            issuing_errors: add(it, "sts_issuing_errors", "Failed STS calls", Counter::default()),
            sts_calls: add(it, "sts_assumerole_timing_seconds", "STS calls", doubling::<13>()),
            cache_size: add(it, "sts_cacheSize", "Sessions in the cache", Gauge::default()),
        }
    }
}

impl Tool for Kiam {
    fn call(&self, route: Route, outcome: Outcome, _: &Method, status: StatusCode, took: Duration) {
        let (handler, errors) = match route {
            Route::RoleName => ("roleName", Some(&self.find_role_errors)),
            Route::Credentials => ("credentials", Some(&self.fetch_errors)),
            _ => ("proxy", None),
        };
        let by_handler = [("handler", handler.to_owned())];
        self.latency.get_or_create(&by_handler).observe(took.as_secs_f64());
        self.responses.get_or_create(&[("handler", handler.into()), ("code", status.as_str().into())]).inc();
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

    fn scrape(&self, _: bool, sessions: usize) {
        self.cache_size.set(sessions as i64);
    }
}
