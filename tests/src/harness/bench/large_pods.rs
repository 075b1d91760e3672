//! What the largest pod objects that a tenant can write cost the agent, beside plain ones.

use std::collections::BTreeMap;

use anyhow::Result;

use super::report::record_ours;
use crate::{
    process::{cpu_seconds, pause, resident},
    world::{
        agent::{self, launch},
        pod::{Spec, annotation, pod},
        rig::Rig,
    },
};

const PODS: usize = 100;
/// Together they reach the API server's limit on a pod's annotations.
const KEYS: usize = 8000;

/// Each pod starts, fetches, and is removed.
pub fn large_pods() -> Result<()> {
    let rig = Rig::start()?;
    let running = launch("--log-level=error").start()?;
    let cpu_for = |shape: &dyn Fn(Spec) -> Spec| {
        let before = cpu_seconds(running.id())?;
        let start = |number| {
            let role = format!("app{number}");
            let pod = rig.run(shape(pod(&format!("shop/{role}"))).role(&role))?;
            pod.gets(&role).map(|_| pod)
        };
        let pods: Vec<_> = (0..PODS).map(start).collect::<Result<_>>()?;
        pods.into_iter().try_for_each(|pod| rig.remove(pod))?;
        agent::status_becomes(30, "pods", 0)?;
        anyhow::Ok(cpu_seconds(running.id())? - before)
    };
    let memory_at_rest = || {
        // The agent returns free memory at each of its checks.
        pause(5);
        resident(running.id())
    };

    let plain = cpu_for(&|spec| spec)?;
    let memory = memory_at_rest()?;
    let keys = (0..KEYS).map(|index| (annotation(&format!("r{index:04}")), ""));
    let keys: BTreeMap<_, _> = keys.collect();
    let large = cpu_for(&|spec| spec.with("metadata.annotations", &keys))?;
    record_ours(
        "Large pods: CPU time over plain pods'",
        "ratio",
        large / plain,
    )?;
    record_ours(
        "Large pods: memory left behind",
        "MiB",
        memory_at_rest()? - memory,
    )
}
