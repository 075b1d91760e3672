//! The agent's state, for `interceptor status`, for Prometheus and for health checks.

use std::{collections::BTreeSet, sync::Arc};

use hyper::StatusCode;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    agent::{
        Agent,
        duty::{HOOKS, HOST_LISTENER},
    },
    broker::{Assignment, Entry},
    formats::report::Status,
    kernel::Mode,
    policy::Decision,
    support::{clock, http, http::Reply, metrics, metrics::Gauges, readiness},
};

pub fn read(agent: &Agent) -> Status {
    let roster = &agent.resolver.roster;
    let (entries, leases) = (roster.select(|pod| !pod.finished), roster.cache.leases());
    let titles = |wanted: &dyn Fn(&Entry) -> bool| -> Vec<String> {
        let titles: BTreeSet<_> =
            entries.iter().filter(|entry| wanted(entry)).map(|entry| entry.pod.title()).collect();
        titles.into_iter().collect()
    };
    let is_refused = |assignment: &Assignment| {
        matches!(assignment.decision, Decision::Refused(_))
            || assignment.leased().is_some_and(|lease| lease.is_refused())
    };
    let errors: BTreeSet<_> = leases.iter().filter_map(|lease| lease.trouble()).collect();
    let waiting_for = agent.outstanding();
    Status {
        node: agent.node.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        mode: agent.maps.mode().unwrap_or_default(),
        hooks: !waiting_for.contains_key(HOOKS) && !waiting_for.contains_key(HOST_LISTENER),
        ready: waiting_for.is_empty(),
        waiting_for,
        watches: agent.watches(),
        pods: entries.len(),
        pods_served: entries.iter().filter(|entry| entry.is_served()).count(),
        sessions: leases.iter().filter(|lease| !lease.has_no_role()).count(),
        lowest_lifetime_seconds: leases
            .iter()
            .filter_map(|it| it.expiry())
            .map(|it| clock::until(it).as_secs())
            .min(),
        session_errors: errors.into_iter().collect(),
        refused_pods: titles(&|entry| entry.assignments().any(|(_, assignment)| is_refused(assignment))),
        imdsv1_pods: titles(&|entry| {
            agent.imds.history(entry.pod.cgroup_uid()).is_some_and(|it| it.used_imdsv1)
        }),
        node_role_pods: titles(&|entry| entry.exemption().is_some()),
        listeners: agent.listeners.lock().upgrade().map_or(0, |listeners| listeners.count()),
        kernel: agent.maps.counters(),
        uplinks: agent.uplinks.lock().clone(),
        warnings: [agent.wishes.warning(), agent.resolver.static_pods.warning()]
            .into_iter()
            .flatten()
            .collect(),
    }
}

/// Only the agent on duty has these ports, so they never answer for another.
pub async fn serve(agent: &Arc<Agent>) {
    // During a migration the previous tool's port stays its own, even while it restarts.
    let inherited = agent.flags.inherited_address.iter().filter(|_| agent.flags.takeover_label.is_none());
    let addresses: BTreeSet<_> = agent.flags.common.metrics_address.iter().chain(inherited).collect();
    let listen = |&address| {
        let asked = agent.clone();
        AbortOnDropHandle::new(agent.reports.spawn(http::listen(address, move |path| respond(&asked, path))))
    };
    let _listening: Vec<_> = addresses.into_iter().map(listen).collect();
    std::future::pending().await
}

fn respond(agent: &Agent, path: &str) -> Reply {
    let instance = || agent.imds.upstream.known().remove("/latest/meta-data/instance-id").unwrap_or_default();
    let outstanding = agent.outstanding();
    match path {
        "/metrics" => metrics().page(gauges(&read(agent))),
        "/ping" => http::text(StatusCode::OK, "pong"),
        "/readyz" | "/healthz" | "/health" if !outstanding.is_empty() => {
            http::text(StatusCode::INTERNAL_SERVER_ERROR, readiness::describe(&outstanding))
        }
        "/readyz" => http::text(StatusCode::OK, "ready"),
        "/healthz" => {
            http::json(StatusCode::OK, &json!({"hostIP": agent.flags.host_ip, "instanceId": instance()}))
        }
        "/health" => http::text(StatusCode::OK, instance()),
        _ => http::text(StatusCode::NOT_FOUND, "try /metrics or /readyz"),
    }
}

fn gauges(status: &Status) -> Gauges {
    let mut gauges = Gauges::new(status.ready, status.sessions);
    gauges.watches(&status.watches);
    gauges.one("active", "1 if the node is taken over, 0 in standby", (status.mode == Mode::Active).into());
    gauges.one("hooks_working", "1 if the last call through the hooks was answered", status.hooks.into());
    gauges.one("listeners", "Open listeners", status.listeners as u64);
    gauges.one(
        "session_errors",
        "Distinct errors of sessions that cannot be fetched",
        status.session_errors.len() as u64,
    );
    if let Some(seconds) = status.lowest_lifetime_seconds {
        gauges.one("lowest_lifetime_seconds", "What is left of the session that ends first", seconds);
    }
    let pods = [
        ("all", status.pods),
        ("served", status.pods_served),
        ("refused", status.refused_pods.len()),
        ("node_role", status.node_role_pods.len()),
        ("imdsv1", status.imdsv1_pods.len()),
    ];
    gauges.each("pods", "Pods on the node", "state", pods.map(|(state, count)| (state, count as u64)));
    let kernel = status.kernel;
    gauges.total("kernel_redirected", "Connections that the hooks redirected", kernel.redirected);
    gauges.total("kernel_held", "SYNs that waited for a listener", kernel.held);
    gauges.total("kernel_blocked", "Packets that the guard dropped", kernel.blocked);
    gauges.total("kernel_wakes_lost", "Wakes that found the ring full", kernel.wakes_lost);
    gauges
}
