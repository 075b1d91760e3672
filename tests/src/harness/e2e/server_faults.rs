//! No failure of a server, or of the way to it, takes credentials from a pod.

use anyhow::{Result, ensure};
use interceptor_tests::client::Dial;
use rustix::process::Signal;

use super::server;
use crate::{
    process::{self, eventually, fails, sh, throughout, until},
    world::{agent, cluster::Cluster, fault_proxy::Fault, pod::pod},
};

fn server_ids() -> Result<Vec<u32>> {
    sh("pgrep -f '^/bin/interceptor server'")?
        .lines()
        .map(|id| Ok(id.parse()?))
        .collect()
}

fn signal_all(ids: &[u32], signal: Signal) -> Result<()> {
    ids.iter().try_for_each(|&id| process::signal(id, signal))
}

/// One replica hangs, and then both do while a namespace's rule is edited.
pub fn hung_servers() -> Result<()> {
    let cluster = Cluster::bare()?;
    server::install(&cluster, &[])?;
    let ids = server_ids()?;
    // Whichever replica the agent prefers, one of these is it.
    for (round, &id) in ids.iter().enumerate() {
        process::signal(id, Signal::STOP)?;
        let roles = [0, 1, 2].map(|index| format!("new{round}{index}"));
        let pods = cluster.run_all(
            roles
                .iter()
                .map(|role| pod(&format!("shop/{role}")).role(role).fetching_first()),
        )?;
        for (pod, role) in pods.iter().zip(&roles) {
            assert_eq!(&pod.first()?.role, role);
        }
        process::signal(id, Signal::CONT)?;
    }

    let app = cluster.run(pod("shop/app").role("app"))?;
    let dropped = cluster.run(pod("shop/dropped").role("dropped"))?;
    let key = app.gets("app")?.key;
    dropped.gets("dropped")?;
    app.keep_fetching(Dial::default(), 20)?;
    signal_all(&ids, Signal::STOP)?;
    for edit in 0..40 {
        cluster
            .api
            .allow("shop", &["app", "dropped", &format!("more{edit}")])?;
    }
    throughout(2, || dropped.gets("dropped").map(drop))?;
    cluster.api.allow("shop", &["app"])?;
    eventually(20, || fails(dropped.fetch(), &["503"]))?;
    assert_eq!(app.gets("app")?.key, key);
    signal_all(&ids, Signal::CONT)?;
    eventually(30, || {
        fails(dropped.fetch(), &["403", "does not allow the role"])
    })?;
    app.tally()?.ensure_all("app")
}

/// Certificates are replaced just before the API server goes, and the agent restarts meanwhile.
pub fn rotation_in_outage() -> Result<()> {
    let cluster = Cluster::bare()?;
    server::install(&cluster, &["server.extraArgs={--rotate-every=3s}"])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    app.gets("app")?;
    // So that each replica has reviewed the agent's token.
    for id in server_ids()? {
        process::signal(id, Signal::STOP)?;
        let flushed = process::run(&mut agent::cli("flush app"));
        process::signal(id, Signal::CONT)?;
        flushed?;
    }
    let rotations = || cluster.logs().matches("serving a new certificate").count();
    let before = rotations();
    until(60, || Ok(rotations() >= before + 6))?;
    cluster.proxy.set(Some(Fault::Down));
    let renews = || {
        sh("ss --kill dport = :9610")?;
        let flushed = agent::json(&mut agent::cli("flush app"))?;
        ensure!(
            flushed[0]["sessions"] == 1 && flushed[0]["failure"].is_null(),
            "{flushed}"
        );
        app.gets("app")
    };
    agent::has_stored(&renews()?.key)?;

    let crashed = agent::id()?;
    process::signal(crashed, Signal::KILL)?;
    until(20, || Ok(agent::id()? != crashed))?;
    app.gets("app")?;
    renews().map(drop)
}
