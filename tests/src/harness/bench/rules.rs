//! What 1,000 access rules cost a node of 250 pods.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use interceptor_tests::client::Dial;
use serde_json::{Value, json};

use super::{
    arena::Arena,
    report::{Contender::Interceptor, percentile, record_ours},
};
use crate::{
    process::{eventually, until},
    world::{
        agent::{self, Launch},
        rig::RigPod,
    },
};

const CONFIG_MAPS: &str = "/api/v1/namespaces/shop/configmaps";
const ROUNDS: usize = 10;

/// All are patterns, which no index can skip. The last gives `role` to a pod that names none.
fn thousand_rules(role: &str) -> Value {
    let rule = |index| json!({"name": format!("r{index}"), "match": {"namespace": "s*", "serviceAccount": format!("a{index}-*")}, "allow": ["{namespace}/*"]});
    let last = json!({"name": "last", "match": {"namespace": "shop"}, "role": role, "metadata": ["meta-data/tags/*"]});
    (1..1000).map(rule).chain([last]).collect()
}

/// Warm calls with and without rules take turns, and one pod keeps fetching through each reload.
pub fn rules() -> Result<()> {
    let arena = Arena::start()?;
    let api = &arena.0.api;
    api.create(
        CONFIG_MAPS,
        json!({"metadata": {"name": "rules"}, "data": {"rules.yaml": "[]"}}),
    )?;
    let set = |rules: Value| {
        api.patch(
            &format!("{CONFIG_MAPS}/rules"),
            json!({"data": {"rules.yaml": rules.to_string()}}),
        )
    };
    let pods: Vec<RigPod> = (0..249)
        .map(|number| arena.pod(Interceptor, number))
        .collect::<Result<_>>()?;
    let by_rule = arena.0.run(crate::world::pod::pod("shop/by-rule"))?;
    arena.0.sts.controls.lock().delay = Duration::ZERO;
    let alone = arena.interceptor();
    let _agent = Launch {
        flags: format!("{} --rules-config-map=shop/rules", alone.flags),
        ..alone
    }
    .start()?;

    let warm = || anyhow::Ok(pods[0].fetch_times(Dial::default(), 1000)?.micros);
    let [
        mut with_none,
        mut with_rules,
        mut longest,
        mut until_in_force,
    ] = [(); 4].map(|()| Vec::new());
    for round in 0..ROUNDS {
        with_none.extend(warm()?);
        pods[1].keep_fetching(Dial::default(), 1)?;
        let role = format!("round{round}");
        set(thousand_rules(&role))?;
        let began = Instant::now();
        eventually(10, || by_rule.gets(&role))?;
        until_in_force.push(began.elapsed().as_micros() as u64);
        crate::process::pause(1);
        let tally = pods[1].tally()?;
        ensure!(tally.failed() == 0, "a call failed");
        longest.extend(tally.micros.into_iter().max());
        with_rules.extend(warm()?);
        set(json!([]))?;
        until(10, || Ok(agent::status()?["rules"]["count"] == 0))?;
    }
    record_ours(
        "1,000 rules: a warm fetch's p50, over that with none",
        "ratio",
        percentile(&with_rules, 50) / percentile(&with_none, 50),
    )?;
    record_ours(
        "1,000 rules: the longest fetch in a reload, median of 10",
        "ms",
        percentile(&longest, 50),
    )?;
    record_ours(
        "1,000 rules: the longest fetch in a reload, longest of 10",
        "ms",
        percentile(&longest, 100),
    )?;
    record_ours(
        "1,000 rules: from a change to its effect, longest of 10",
        "ms",
        percentile(&until_in_force, 100),
    )
}
