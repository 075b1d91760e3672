//! The cost of calls, on the rig.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use interceptor_tests::{
    client::Dial,
    order::{Order, Repeat, Tally},
};
use rustix::process::Signal;

use super::{
    arena::{self, Arena, dial},
    report::{
        Contender::{self, *},
        percentile, record, record_latency, record_ours,
    },
};
use crate::{
    process::{self, Daemon, cpu_seconds, pause, resident},
    world::{
        agent::{self, Launch},
        pod::pod,
        rig::RigPod,
    },
};

/// Each pod fetches once, all at the same moment.
fn all_at_once(pods: &[RigPod], dial: Dial) -> Result<Vec<Tally>> {
    let at = Some(jiff::Timestamp::now() + Duration::from_secs(1));
    pods.iter().try_for_each(|pod| {
        pod.order(Order::Repeat(Repeat {
            dial,
            count: 1,
            pause: Duration::ZERO,
            at,
        }))
    })?;
    pause(2);
    pods.iter()
        .map(|pod| pod.order(Order::Tally { stop: false }))
        .collect()
}

/// 250 pods' first calls at once, and the agent's memory.
pub fn burst() -> Result<()> {
    let arena = Arena::start()?;
    let mut pods = BTreeMap::new();
    for who in arena::agents().into_iter().chain([Floor]) {
        pods.insert(
            who,
            (0..250)
                .map(|number| arena.pod(who, number))
                .collect::<Result<Vec<_>>>()?,
        );
    }
    let replies = arena
        .agent(Interceptor)
        .and_then(|_agent| arena::replies(&pods[&Interceptor][0]))?;
    let _floors: Vec<_> = pods[&Floor]
        .iter()
        .map(|pod| arena::floor(pod, &replies))
        .collect::<Result<_>>()?;

    let mut first = BTreeMap::<_, Vec<_>>::new();
    let mut second = BTreeMap::<_, Vec<_>>::new();
    let mut failed = BTreeMap::new();
    let mut memory = BTreeMap::new();
    for _round in 0..5 {
        for (&who, pods) in &pods {
            // A new process inherits no listener and no session.
            let _ = std::fs::remove_file("/run/interceptor/checkpoint.json");
            let agent = match who {
                Floor => None,
                Interceptor => Some(arena.supervised().start()?),
                _ => Some(arena.agent(who)?),
            };
            for tally in all_at_once(pods, dial(who).impatient())? {
                *failed.entry(who).or_insert(0.0) += tally.failed() as f64;
                first.entry(who).or_default().extend(tally.micros);
            }
            // These find their listeners open, as a starting pod's first call does.
            for tally in all_at_once(pods, dial(who))? {
                second.entry(who).or_default().extend(tally.micros);
            }
            if let Some(agent) = agent {
                pause(3);
                *memory.entry(who).or_insert(0.0) += memory_of(who, &agent)? / 5.0;
            }
        }
    }
    record_latency("250 first calls at once", &first)?;
    record_latency("250 later calls at once", &second)?;
    record(
        "250 first calls at once, failures in 1,250",
        "count",
        failed,
    )?;
    record("Resident memory, 250 pods and 50 roles", "MiB", memory)
}

/// The time and the CPU of a call whose session is ready.
pub fn warm() -> Result<()> {
    /// Short rounds, so that a change in the machine's speed hits every contender.
    const FETCHES: usize = 200;
    const ROUNDS: usize = 100;
    let arena = Arena::start()?;
    let mut contenders = Vec::new();
    for who in arena::agents() {
        let pod = arena.pod(who, 0)?;
        contenders.push((who, arena.agent(who)?, pod));
    }
    let pod = arena.pod(Floor, 0)?;
    contenders.push((
        Floor,
        arena::floor(&pod, &arena::replies(&contenders[0].2)?)?,
        pod,
    ));

    let mut micros = BTreeMap::new();
    let mut spent = BTreeMap::new();
    for round in 0..=ROUNDS {
        for (who, agent, pod) in &contenders {
            let tally = pod.fetch_times(dial(*who), FETCHES)?;
            tally.ensure_all("role0")?;
            if round == 0 {
                spent.insert(*who, cpu_seconds(agent.id())?);
            } else {
                micros
                    .entry(*who)
                    .or_insert_with(Vec::new)
                    .extend(tally.micros);
            }
        }
    }
    record_latency("Warm token, list and credentials", &micros)?;
    let rate = |(who, agent, _): &(_, crate::process::Daemon, _)| {
        Ok((
            *who,
            (ROUNDS * FETCHES * 3) as f64 / (cpu_seconds(agent.id())? - spent[who]),
        ))
    };
    record(
        "Warm requests",
        "per CPU-second",
        contenders.iter().map(rate).collect::<Result<Vec<_>>>()?,
    )
}

/// The longest that a pod waits while one agent replaces another.
pub fn hand_over() -> Result<()> {
    let arena = Arena::start()?;
    let pods: Vec<_> = (0..20)
        .map(|number| arena.pod(Interceptor, number))
        .collect::<Result<_>>()?;
    let mut agent = arena.agent(Interceptor)?;
    let mut gaps = Vec::new();
    for instance in ["next", "agent"].into_iter().cycle().take(20) {
        pods.iter()
            .try_for_each(|pod| pod.fetch().and(pod.keep_fetching(Dial::default(), 10)))?;
        std::mem::replace(
            &mut agent,
            Launch {
                instance,
                ..arena.interceptor()
            }
            .start()?,
        )
        .terminate()?;
        let tallies: Vec<_> = pods.iter().map(|pod| pod.tally()).collect::<Result<_>>()?;
        ensure!(
            tallies.iter().all(|tally| tally.failed() == 0),
            "a call failed"
        );
        gaps.extend(tallies.into_iter().flat_map(|tally| tally.micros).max());
    }
    record_ours("Hand-over gap, median of 20", "ms", percentile(&gaps, 50))?;
    record_ours("Hand-over gap, longest of 20", "ms", percentile(&gaps, 100))
}

/// The supervisor's code is the agent's own, so only the rest of its memory is added.
fn memory_of(who: Contender, daemon: &Daemon) -> Result<f64> {
    if who != Interceptor {
        return resident(daemon.id());
    }
    let supervisor = process::mebibytes(&format!("/proc/{}/status", daemon.id()), "RssAnon")?;
    Ok(resident(agent::id()?)? + supervisor)
}

/// How long a pod waits after the agent is killed, and after it hangs.
pub fn crash() -> Result<()> {
    let arena = Arena::start()?;
    let pods: Vec<_> = (0..100)
        .map(|number| arena.pod(Interceptor, number))
        .collect::<Result<_>>()?;
    let patient = Dial::default().patient();
    let builder = arena
        .0
        .run(pod("shop/builder").role("builder").privileged())?;
    arena.0.wire(&builder, 2)?;
    let nested = arena.0.nest(&builder)?;
    let mut by_wire = Vec::new();
    let mut after_kill = Vec::new();
    let mut after_hang = Vec::new();
    // A supervisor gives up after five crashes.
    for _round in 0..4 {
        // A nested container needs the uplinks' guard.
        let supervisor = arena
            .interceptor_with("--supervise --uplink-guard=auto")
            .start()?;
        for signal in [Signal::KILL, Signal::KILL, Signal::KILL, Signal::STOP] {
            pods.iter().try_for_each(|pod| pod.fetch().map(drop))?;
            pause(1);
            let id = agent::id()?;
            let began = Instant::now();
            process::signal(id, signal)?;
            // A call that the dying agent has accepted is in flight, and may fail.
            pods[0]
                .fetch_by(patient)
                .or_else(|_| pods[0].fetch_by(patient))?;
            let gaps = if signal == Signal::KILL {
                &mut after_kill
            } else {
                &mut after_hang
            };
            gaps.push(began.elapsed().as_micros() as u64);
        }
        nested.fetch_by(patient)?;
        pause(1);
        let id = agent::id()?;
        let began = Instant::now();
        process::signal(id, Signal::KILL)?;
        nested
            .fetch_by(patient)
            .or_else(|_| nested.fetch_by(patient))?;
        by_wire.push(began.elapsed().as_micros() as u64);
        supervisor.terminate()?;
    }
    record_ours(
        "From SIGKILL to credentials, median of 12",
        "ms",
        percentile(&after_kill, 50),
    )?;
    record_ours(
        "From SIGKILL to credentials, longest of 12",
        "ms",
        percentile(&after_kill, 100),
    )?;
    record_ours(
        "From SIGKILL to credentials by a wire, longest of 4",
        "ms",
        percentile(&by_wire, 100),
    )?;
    record_ours(
        "From a hang to credentials, longest of 4",
        "ms",
        percentile(&after_hang, 100),
    )
}
