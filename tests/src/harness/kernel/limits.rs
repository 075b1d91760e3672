//! One pod cannot starve the others.

use anyhow::Result;
use interceptor_tests::{
    client::{Dial, ROLES, Reply, request},
    order::Order,
};
use rustix::process::Signal;

use crate::{
    process::{descriptors, eventually, fails, has, pause, signal, until},
    world::{
        agent::{self, launch},
        pod::pod,
        rig::Rig,
    },
};

/// Each of one pod's limits holds, while a neighbour is served.
pub fn limits() -> Result<()> {
    let rig = Rig::start()?;
    let agent = launch("").start()?;
    let run = |name: &str| rig.run(pod(&format!("shop/{name}")).role(name));
    let neighbour = run("neighbour")?;

    // They queue while the agent is stopped, so that none times out before the last arrives.
    let slow = run("slow")?;
    slow.gets("slow")?;
    signal(agent.id(), Signal::STOP)?;
    slow.order::<()>(Order::Open(Dial::default(), 1100))?;
    signal(agent.id(), Signal::CONT)?;
    until(5, || {
        Ok(agent::metric("interceptor_dropped_connections_total")? > 0.0)
    })?;
    neighbour.gets("neighbour")?;
    eventually(15, || slow.gets("slow"))?;

    neighbour.keep_fetching(Dial::default(), 50)?;

    let workers = run("workers")?.sh("for worker in $(seq 200); do $PROBE fetch & done; wait")?;
    assert_eq!(
        workers.lines().filter(|role| *role == "workers").count(),
        200,
        "real use is within every limit"
    );

    let padded = |bytes| request("GET", ROLES, &[("X-Padding", &"x".repeat(bytes))]);
    let wordy = run("wordy")?;
    assert_eq!(wordy.send(Dial::default(), padded(15_000))?.status, 200);
    assert_eq!(wordy.send(Dial::default(), padded(40_000))?.status, 431);

    let sleepy = run("sleepy")?;
    sleepy.order::<()>(Order::Open(Dial::default(), 1))?;

    let nested = rig.run_unexpected(pod("shop/nested").role("nested"))?;
    let before = agent::status()?["listeners"].as_u64().unwrap_or_default();
    let roles = nested.sh(
        "for one in $(seq 40); do unshare --net sh -c 'ip link set lo up; $PROBE fetch'; done",
    )?;
    assert_eq!(roles.lines().filter(|role| *role == "nested").count(), 40);
    agent::status_becomes(3, "listeners", before + 16)?;

    let fickle = run("fickle")?;
    for index in 0..40 {
        fickle.annotate(&rig.api, "role", &format!("fickle{index}"))?;
    }
    eventually(3, || {
        fails(fickle.fetch(), &["403", "more than 32 different sessions"])
    })?;
    assert!(
        rig.sts
            .calls("")
            .iter()
            .filter(|call| call.role().starts_with("fickle"))
            .count()
            <= 32
    );

    pause(6);
    fails(
        sleepy.order::<Reply>(Order::Resume(request("GET", ROLES, &[]))),
        &["no reply"],
    )?;
    neighbour.tally()?.ensure_all("neighbour")?;

    // A rate that any machine can exceed.
    agent.terminate()?;
    let _agent = launch("--pod-rate=5").start()?;
    let flood = run("flood")?.fetch_times(Dial::default(), 200)?;
    has(
        format!("{:?}", flood.errors),
        &["429", "more than 5 requests a second"],
    )?;
    neighbour.gets("neighbour").map(drop)
}

/// Slow connections, from several pods and to the metrics port, share a budget that a quiet pod always gets into.
pub fn crowds() -> Result<()> {
    let rig = Rig::start()?;
    let agent = launch("").start()?;
    let run = |name: &str| rig.run(pod(&format!("shop/{name}")).role(name));
    let quiet = run("quiet")?;
    let crowd = [run("one")?, run("two")?, run("three")?];
    crowd
        .iter()
        .chain([&quiet])
        .try_for_each(|pod| pod.fetch().map(drop))?;
    let at_rest = descriptors(agent.id())?;
    // They queue while the agent is stopped, so that none times out before the last arrives.
    signal(agent.id(), Signal::STOP)?;
    quiet.order::<()>(Order::Open(Dial::default(), 1))?;
    for pod in &crowd {
        pod.order::<()>(Order::Open(Dial::default(), 1024))?;
    }
    signal(agent.id(), Signal::CONT)?;
    // Long before any of them has taken too long.
    until(3, || {
        Ok(agent::metric("interceptor_dropped_connections_total")? >= 2048.0)
    })?;
    assert!(descriptors(agent.id())? < at_rest + 1024 + 20);
    let oldest = quiet.order::<Reply>(Order::Resume(request("GET", ROLES, &[])))?;
    assert_eq!(
        oldest.text()?,
        "quiet",
        "the crowd makes room, not one of the oldest connections"
    );
    quiet.gets("quiet")?;

    // It has the node's own address, as the kubelet does.
    let on_host = rig.run(pod("shop/on-host").on_host_network())?;
    on_host.order::<()>(Order::Open(
        Dial::to(([127, 0, 0, 1], agent::METRICS_PORT).into()),
        2000,
    ))?;
    assert_eq!(agent::page(agent::METRICS_PORT, "/readyz")?, "ready");
    Ok(())
}
