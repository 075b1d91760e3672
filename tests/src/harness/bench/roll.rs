//! What a fleet's watches ask of the API server when a replica of it stops.

use std::{fs, process::Command};

use anyhow::Result;

use super::{fleet::NODES, report::record_ours};
use crate::{
    process::{pause, until},
    stage,
    world::{PROXIED_KUBECONFIG, daemon, fault_proxy::Fault, log_of, rig::Rig},
};

/// Twice the time that lists are spread over.
const WATCHED_SECONDS: usize = 20;
const ASKED_WAIT: u64 = 10;

/// With the agent's own watch, once for each node. They have no pods, since only requests are counted.
pub fn roll() -> Result<()> {
    let rig = Rig::start()?;
    let mut watches = Command::new(stage::built("fleet"));
    let _watches = daemon(
        "watches",
        watches.args([PROXIED_KUBECONFIG, &NODES.to_string()]),
    )?;
    let lists = || anyhow::Ok(fs::read_to_string(log_of("watches"))?.lines().count());
    until(300, || Ok(lists()? >= NODES))?;

    let before = lists()?;
    rig.proxy.set(None);
    let mut busiest = 0;
    for _ in 0..WATCHED_SECONDS {
        let so_far = lists()?;
        pause(1);
        busiest = busiest.max(lists()? - so_far);
    }
    let at = "Fleet, when every watch is cut";
    record_ours(format!("{at}: lists"), "count", (lists()? - before) as f64)?;
    record_ours(
        format!("{at}: lists in the busiest second"),
        "count",
        busiest as f64,
    )?;

    let before = rig.proxy.connections();
    rig.proxy.set(Some(Fault::Busy(ASKED_WAIT)));
    pause(ASKED_WAIT);
    let tries = rig.proxy.connections() - before;
    record_ours(
        "Fleet, when told to wait: tries in that time",
        "count",
        tries as f64,
    )
}
