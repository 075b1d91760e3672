//! Many pods, and many namespaces.

use std::{collections::BTreeMap, thread};

use anyhow::{Context, Result};
use serde_json::json;

use super::{
    arena::{self, Arena, dial},
    report::{Contender::*, percentile, record, record_ours},
};
use crate::{
    process::{pause, resident},
    world::{agent, api::Api, pod::annotation, rig::RigPod},
};

/// Creates many objects, a few at a time.
pub fn in_parallel<T: Send>(
    count: usize,
    make: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let make = &make;
        let share = count.div_ceil(8);
        let lanes = (0..8).map(|lane| {
            scope.spawn(move || {
                (lane * share..count.min((lane + 1) * share))
                    .map(make)
                    .collect()
            })
        });
        let made = lanes
            .collect::<Vec<_>>()
            .into_iter()
            .map(|lane| lane.join().ok().context("it panicked")?);
        made.collect::<Result<Vec<Vec<T>>>>()
            .map(|lanes| lanes.into_iter().flatten().collect())
    })
}

/// Each allows every role.
pub fn add_namespaces(api: &Api, count: usize) -> Result<()> {
    let rule = json!({annotation("allowed-roles"): r#"["*"]"#});
    in_parallel(count, |index| {
        api.create(
            "/api/v1/namespaces",
            json!({"metadata": {"name": format!("team{index}"), "annotations": rule}}),
        )
        .map(drop)
    })
    .map(drop)
}

/// Speed and memory from 250 to 2,500 pods.
pub fn scale() -> Result<()> {
    let arena = Arena::start()?;
    let agent = arena.agent(Interceptor)?;
    let mut pods = vec![arena.pod(Interceptor, 0)?];
    let beside = arena.pod(Floor, 0)?;
    let _floor = arena::floor(&beside, &arena::replies(&pods[0])?)?;
    let measure = |pods: &[RigPod], size: &str| {
        pods.iter().try_for_each(|pod| pod.fetch().map(drop))?;
        pause(5);
        let mut micros = BTreeMap::<_, Vec<_>>::new();
        for round in 0..100 {
            for (who, pod) in [
                (Interceptor, &pods[round * pods.len() / 100]),
                (Floor, &beside),
            ] {
                micros
                    .entry(who)
                    .or_default()
                    .extend(pod.fetch_times(dial(who), 100)?.micros);
            }
        }
        for percent in [50, 99] {
            let values = micros
                .iter()
                .map(|(&who, micros)| (who, percentile(micros, percent) * 1000.0));
            record(format!("{size}: warm p{percent}"), "µs", values)?;
        }
        record_ours(
            format!("{size}: resident memory"),
            "MiB",
            resident(agent.id())?,
        )
    };
    for (count, size) in [
        (250, "250 pods"),
        (1000, "1,000 pods"),
        (2500, "2,500 pods"),
    ] {
        pods.extend(
            (pods.len()..count)
                .map(|number| arena.pod(Interceptor, number))
                .collect::<Result<Vec<_>>>()?,
        );
        measure(&pods, size)?;
    }
    add_namespaces(&arena.0.api, 10_000)?;
    measure(&pods, "2,500 pods, 10,000 namespaces")?;
    let before = bytes_of_namespaces(&arena.0.api)?;
    agent.terminate()?;
    let _restarted = arena.agent(Interceptor)?;
    let listed = bytes_of_namespaces(&arena.0.api)? - before;
    record_ours(
        "The list of 10,000 namespaces",
        "MiB",
        listed / 1024.0 / 1024.0,
    )
}

/// What namespaces that have no pod on the node cost. Each sample is a new agent that has done the
/// same work, since one that runs on also fills its history of calls.
pub fn namespaces() -> Result<()> {
    const AGENTS: u8 = 3;
    let arena = Arena::without_kube2iam()?;
    let pods: Vec<_> = (0..250)
        .map(|number| arena.pod(Interceptor, number))
        .collect::<Result<_>>()?;
    let mean_memory = || {
        let mut total = 0.0;
        for _ in 0..AGENTS {
            let _ = std::fs::remove_file("/run/interceptor/checkpoint.json");
            let agent = arena.agent(Interceptor)?;
            pods.iter().try_for_each(|pod| pod.fetch().map(drop))?;
            pause(5);
            total += resident(agent.id())?;
        }
        anyhow::Ok(total / f64::from(AGENTS))
    };
    let without = mean_memory()?;
    add_namespaces(&arena.0.api, 10_000)?;
    record_ours(
        "10,000 namespaces: more resident memory",
        "MiB",
        mean_memory()? - without,
    )
}

/// How much of them the API server has sent, other than in watches.
fn bytes_of_namespaces(api: &Api) -> Result<f64> {
    let is_meant = |line: &&str| {
        line.starts_with("apiserver_response_sizes_sum")
            && line.contains(r#"resource="namespaces""#)
            && !line.contains("WATCH")
    };
    let page = api.text("/metrics")?;
    Ok(page
        .lines()
        .filter(is_meant)
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum())
}

/// What one agent asks of STS and of the API server.
pub fn load() -> Result<()> {
    /// Seconds. Sessions this short are renewed several times in a run.
    const LIFETIME: u64 = 40;
    let arena = Arena::start()?;
    let sts = &arena.0.sts;
    let api = &arena.0.api;
    sts.controls.lock().lifetime = Some(LIFETIME);
    let _agent = arena.agent(Interceptor)?;
    let pods: Vec<_> = (0..250)
        .map(|number| arena.pod(Interceptor, number))
        .collect::<Result<_>>()?;
    let requests = || {
        let page = api.text("/metrics")?;
        let of_agents = |line: &&str| {
            line.starts_with("apiserver_request_total")
                && ["LIST", "WATCH"]
                    .iter()
                    .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
                && ["pods", "namespaces"]
                    .iter()
                    .any(|resource| line.contains(&format!("resource=\"{resource}\"")))
        };
        anyhow::Ok(
            page.lines()
                .filter(of_agents)
                .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
                .sum::<f64>(),
        )
    };
    let before = requests()?;
    let connections = arena.0.proxy.connections();
    pause(120);
    record_ours(
        "A quiet agent's API requests",
        "per minute",
        (requests()? - before) / 2.0,
    )?;
    record_ours(
        "A quiet agent's new API connections",
        "per minute",
        (arena.0.proxy.connections() - connections) as f64 / 2.0,
    )?;

    let ages = (0..50).flat_map(|role| {
        let calls = sts.calls(&format!("role{role}"));
        calls
            .windows(2)
            .map(|pair| (pair[1].at - pair[0].at).as_micros() as u64 * 1000 / LIFETIME / 1000)
            .collect::<Vec<_>>()
    });
    let ages: Vec<_> = ages.collect();
    record_ours(
        "Soonest second STS call for one request",
        "of a session's life",
        percentile(&ages, 0) / 1000.0,
    )?;
    record_ours(
        "Median time between STS calls for one request",
        "of a session's life",
        percentile(&ages, 50) / 1000.0,
    )?;

    pods.into_iter().try_for_each(|pod| arena.0.remove(pod))?;
    agent::status_becomes(10, "sessions", 0)?;
    pause(1);
    let calls = sts.calls("").len();
    pause(LIFETIME);
    record_ours(
        "STS calls for pods that are gone",
        "count",
        (sts.calls("").len() - calls) as f64,
    )
}
