//! The agents on a real node, one at a time.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{
    arena::{self, STS_DELAY, quiet_agent},
    report::{Contender, record, record_latency},
};
use crate::{
    process::{self, Daemon},
    world::{NODE, agent, cluster::Cluster, old_agent, pod::pod},
};

/// Starts an agent, and has it take the node.
pub fn install(who: Contender) -> Result<Daemon> {
    if who == Contender::Interceptor {
        return quiet_agent().start();
    }
    let kube2iam = old_agent::start_kube2iam(NODE, "")?;
    old_agent::dnat(true).map(|()| kube2iam)
}

/// Ends an agent, and takes its hooks or its rule away.
pub fn remove(who: Contender, agent: Daemon) -> Result<()> {
    if who == Contender::Interceptor {
        return agent
            .terminate()
            .and(process::run(&mut agent::cli("detach")).map(drop));
    }
    // As its chart's preStop hook does.
    old_agent::dnat(false).and(agent.terminate())
}

/// A real pod's first instruction is a fetch.
pub fn first_call() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.sts.controls.lock().delay = STS_DELAY;
    let mut micros = BTreeMap::new();
    let mut failed = BTreeMap::new();
    let mut roles = (0..).map(|index| format!("role{index}"));
    for who in (0..5).flat_map(|_| arena::agents()) {
        let agent = install(who)?;
        let mut pods = Vec::new();
        for role in roles.by_ref().take(20) {
            let pod = cluster.run(pod(&format!("shop/{role}")).role(&role).fetching_first())?;
            let first = pod.first().ok().filter(|first| first.role == role);
            *failed.entry(who).or_insert(0.0) += f64::from(first.is_none());
            micros
                .entry(who)
                .or_insert_with(Vec::new)
                .extend(first.map(|first| first.took.as_micros() as u64));
            pods.push(pod);
        }
        pods.iter()
            .try_for_each(|pod| cluster.api.delete(&pod.path))?;
        pods.iter().try_for_each(|pod| cluster.gone(pod))?;
        remove(who, agent)?;
    }
    record_latency("A new real pod's first call", &micros)?;
    record(
        "A new real pod's first call, failures in 100",
        "count",
        failed,
    )
}
