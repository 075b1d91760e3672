//! The wire and container roles, each beside an ordinary pod.

use anyhow::Result;
use interceptor_tests::client::Dial;

use super::{
    arena::quiet_agent,
    report::{percentile, record_ours},
};
use crate::{
    e2e::sandboxes::escaping,
    world::{cluster::Cluster, pod::pod},
};

/// Of each kind, which take turns.
const PODS: usize = 15;
const ROUNDS: usize = 50;
const FETCHES: usize = 200;

fn record_beside(what: &str, micros: &[u64], ordinary: &[u64]) -> Result<()> {
    let median = percentile(micros, 50);
    record_ours(format!("{what}, p50"), "ms", median)?;
    record_ours(
        format!("{what}, p50, to an ordinary pod's"),
        "ratio",
        median / percentile(ordinary, 50),
    )
}

/// First and warm fetches of real pods.
pub fn wire() -> Result<()> {
    let cluster = Cluster::bare()?;
    let mut agent = quiet_agent();
    agent.flags.push_str(" --container-roles");
    let _agent = agent.start()?;
    let mut first: [Vec<u64>; 3] = Default::default();
    let mut pods = Vec::new();
    for index in 0..PODS {
        let named = |kind: &str| pod(&format!("shop/{kind}{index}")).fetching_first();
        let specs = [
            named("ordinary").role("app"),
            escaping(&format!("wired{index}"), "app"),
            named("container").annotate("container-roles", r#"{"app": "app"}"#),
        ];
        for (spec, micros) in specs.into_iter().zip(&mut first) {
            let pod = cluster.run(spec)?;
            micros.push(pod.first()?.took.as_micros() as u64);
            pods.push(pod);
        }
    }
    let [ordinary, wired, container] = first;
    record_beside("A first call by the wire", &wired, &ordinary)?;
    record_beside("A first call for a container's role", &container, &ordinary)?;

    let mut warm: [Vec<u64>; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (pod, micros) in pods.iter().zip(&mut warm) {
            let tally = pod.fetch_times(Dial::default(), FETCHES)?;
            tally.ensure_all("app")?;
            micros.extend(tally.micros);
        }
    }
    let [ordinary, wired] = warm;
    record_beside("A warm fetch by the wire", &wired, &ordinary)
}
