//! Pods come and go for half an hour, some with wires, while the rules keep changing.

use std::{fs, time::Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{arena::Arena, report::record_ours};
use crate::{
    process::{descriptors, eventually, has, mebibytes, pause, resident, sh},
    world::{agent::PINS, pod::pod},
};

const CONFIG_MAPS: &str = "/api/v1/namespaces/shop/configmaps";
/// One pod in so many has a wire, and one change of rules comes with so many pods.
const WIRE_EVERY: u32 = 10;
const RULES_EVERY: u32 = 20;

/// What the agent and the kernel hold must not grow.
pub fn soak() -> Result<()> {
    let arena = Arena::without_kube2iam()?;
    let rig = &arena.0;
    rig.api.create(
        CONFIG_MAPS,
        json!({"metadata": {"name": "rules"}, "data": {"rules.yaml": "[]"}}),
    )?;
    let agent = arena
        .interceptor_with("--rules-config-map=shop/rules --uplink-guard=auto")
        .start()?;
    let began = Instant::now();
    let mut rounds = 0..100_000;
    for minutes in [5, 15, 30] {
        for round in rounds
            .by_ref()
            .take_while(|_| began.elapsed().as_secs() < minutes * 60)
        {
            if round % RULES_EVERY == 0 {
                let rules = json!([{"name": format!("r{round}"), "match": {"namespace": "shop"}, "metadata": [format!("meta-data/tags/{round}")]}]);
                rig.api.patch(
                    &format!("{CONFIG_MAPS}/rules"),
                    json!({"data": {"rules.yaml": rules.to_string()}}),
                )?;
            }
            live_and_end(&arena, round)?;
        }
        // Dead namespaces and cgroups are freed in the background.
        pause(10);
        let record = |what: &str, unit, value| {
            record_ours(format!("Soak at {minutes} min: {what}"), unit, value)
        };
        record("pods so far", "count", rounds.start.into())?;
        record("resident memory", "MiB", resident(agent.id())?)?;
        record("descriptors", "count", descriptors(agent.id())? as f64)?;
        // A pod's namespace that is kept alive keeps its veth here.
        record(
            "the node's interfaces",
            "count",
            sh("ip -oneline link")?.lines().count() as f64,
        )?;
        // The kernel's own count has those too that only a socket keeps alive.
        record(
            "the machine's network namespaces",
            "count",
            sh("sed -n 's/^net_namespace *\\([0-9]*\\).*/\\1/p' /proc/slabinfo")?.parse()?,
        )?;
        record(
            "pinned links",
            "count",
            fs::read_dir(format!("{PINS}/v1/links"))?.count() as f64,
        )?;
        record(
            "unreclaimable kernel slab",
            "MiB",
            mebibytes("/proc/meminfo", "SUnreclaim")?,
        )?;
    }
    Ok(())
}

fn live_and_end(arena: &Arena, round: u32) -> Result<()> {
    let rig = &arena.0;
    let role = format!("role{round}");
    let spec = pod("shop/app").role(&role).fetching_first();
    let has_wire = round.is_multiple_of(WIRE_EVERY);
    let pod = rig.run(if has_wire { spec.privileged() } else { spec })?;
    ensure!(pod.first()?.role == role, "the wrong role in round {round}");
    if has_wire {
        rig.wire(&pod, (round % 200) as u8 + 1)?;
        let inner = rig.nest(&pod)?;
        // A rig's pod gets its network after its container has started, and so its wire at the next check.
        eventually(10, || has(pod.configure("ip link")?, &["interceptor"]))?;
        eventually(10, || inner.gets(&role))?;
        inner.end()?;
    }
    rig.remove(pod)
}
