//! The agent's HTTP pages: metrics and health checks, ours and the previous tool's.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use hyper::StatusCode;
use serde_json::json;

use super::Inspector;
use crate::{
    agent::duty::Duty,
    formats::{
        readiness,
        report::{Mode, Status},
    },
    support::{
        background,
        http::{self, Reply},
        metrics,
        metrics::Gauges,
    },
};

impl Inspector {
    /// Serves them on a thread of their own, since any pod can ask for them.
    pub fn serve_pages(self: &Arc<Self>) -> Result<()> {
        let thread = background::thread("reports")?;
        let flags = &self.flags;
        // During a migration the previous tool's port stays its own, even while it restarts.
        let inherited = flags
            .inherited_address
            .iter()
            .filter(|_| !flags.may_stand_by());
        let addresses: BTreeSet<_> = flags
            .common
            .metrics_address
            .iter()
            .chain(inherited)
            .collect();
        for &address in addresses {
            thread.spawn(self.clone().serve_while_on_duty(address));
        }
        Ok(())
    }

    /// Only the agent on duty has the port, so it never answers for another.
    async fn serve_while_on_duty(self: Arc<Self>, address: std::net::SocketAddr) {
        loop {
            self.duty.until(Duty::is_on_duty).await;
            let inspector = self.clone();
            tokio::select! {
                () = http::listen(address, move |path| inspector.page(path)) => {}
                () = self.duty.until(|duty| !duty.is_on_duty()) => {}
            }
        }
    }

    fn page(&self, path: &str) -> Reply {
        let instance = || {
            self.metadata
                .known()
                .remove("/latest/meta-data/instance-id")
                .unwrap_or_default()
        };
        let outstanding = self.outstanding();
        match path {
            "/metrics" => {
                let mut gauges = gauges(&self.status());
                self.rules.measure(&mut gauges);
                metrics().page(gauges)
            }
            "/ping" => http::text(StatusCode::OK, "pong"),
            "/readyz" | "/healthz" | "/health" if !outstanding.is_empty() => http::text(
                StatusCode::INTERNAL_SERVER_ERROR,
                readiness::describe(&outstanding),
            ),
            "/readyz" => http::text(StatusCode::OK, "ready"),
            "/healthz" => http::json(
                StatusCode::OK,
                &json!({"hostIP": self.flags.host_ip, "instanceId": instance()}),
            ),
            "/health" => http::text(StatusCode::OK, instance()),
            _ => http::text(StatusCode::NOT_FOUND, "try /metrics or /readyz"),
        }
    }
}

fn gauges(status: &Status) -> Gauges {
    let mut gauges = Gauges::new(status.ready, status.sessions);
    gauges.watches(&status.watches);
    gauges.one(
        "active",
        "1 if the node is taken over, 0 in standby",
        (status.mode == Mode::Active).into(),
    );
    gauges.one(
        "hooks_working",
        "1 if the last call through the hooks was answered",
        status.hooks.into(),
    );
    gauges.one("listeners", "Open listeners", status.listeners as u64);
    gauges.one("wires", "Pods that have a wire", status.wires as u64);
    gauges.one(
        "wires_missing",
        "Pods whose wire cannot be laid",
        status.wires_missing as u64,
    );
    gauges.one(
        "runtime_unreachable",
        "1 if a pod relies on the container runtime, and it cannot be asked",
        status.runtime_unreachable.into(),
    );
    gauges.one("auditing", "1 in audit mode", status.audit.into());
    gauges.one(
        "session_errors",
        "Distinct errors of sessions that cannot be fetched",
        status.session_errors.len() as u64,
    );
    if let Some(seconds) = status.lowest_lifetime_seconds {
        gauges.one(
            "lowest_lifetime_seconds",
            "What is left of the session that ends first",
            seconds,
        );
    }
    let pods = [
        ("all", status.pods),
        ("served", status.pods_served),
        ("refused", status.refused_pods.len()),
        ("node_role", status.node_role_pods.len()),
        ("imdsv1", status.imdsv1_pods.len()),
    ];
    gauges.each(
        "pods",
        "Pods on the node",
        "state",
        pods.map(|(state, count)| (state, count as u64)),
    );
    gauges.total(
        "crashes",
        "Times that the agent was started again within its container",
        status.crashes,
    );
    let kernel = status.kernel;
    gauges.total(
        "kernel_redirected",
        "Connections that the hooks redirected",
        kernel.redirected,
    );
    gauges.total(
        "kernel_held",
        "SYNs that waited for a listener",
        kernel.held,
    );
    gauges.total(
        "kernel_blocked",
        "Packets that the guard dropped",
        kernel.blocked,
    );
    gauges.total(
        "kernel_wakes_lost",
        "Wakes that found the ring full",
        kernel.wakes_lost,
    );
    gauges
}
