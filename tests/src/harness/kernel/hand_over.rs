//! One agent replaces another only when that does no harm.

use std::net::TcpListener;

use anyhow::Result;
use interceptor_tests::client::Dial;

use crate::{
    process::{attempt, eventually, has, pause, throughout, until},
    world::{
        agent::{self, LISTENER_PORT, Launch, launch},
        fault_proxy::Fault,
        pod::pod,
        rig::Rig,
    },
};

fn successor(flags: &str) -> Launch {
    Launch {
        instance: "next",
        ..launch(flags)
    }
}

/// What that agent's probe says.
pub fn waiting_for(instance: &str) -> Result<String> {
    Ok(attempt(&mut agent::cli(&format!("ready --instance {instance}")))?.out)
}

/// A hostNetwork pod takes the listener's port while the agent restarts.
pub fn taken_port() -> Result<()> {
    let rig = Rig::start()?;
    let first = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let on_host = rig.run(pod("shop/host").role("host").on_host_network())?;
    drop(first);
    let squatter = TcpListener::bind(("127.0.0.1", LISTENER_PORT))?;
    let _agent = launch("").spawn()?;
    eventually(10, || app.gets("app"))?;
    eventually(10, || {
        has(waiting_for("agent")?, &["Address already in use"])
    })?;
    drop(squatter);
    agent::status_becomes(10, "ready", true)?;
    on_host.gets("host").map(drop)
}

/// New settings ask for session tags, which the trust policies do not allow yet.
pub fn worse_upgrade() -> Result<()> {
    let rig = Rig::start()?;
    rig.sts
        .trust(|call| call.role() != "denied" && call.get("Tags.member.1.Key").is_empty());
    let old = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let _broken_already = rig.run(pod("shop/denied").role("denied"))?;
    app.gets("app")?;
    let new = successor("--session-tags=namespace").spawn()?;
    eventually(15, || {
        has(
            waiting_for("next")?,
            &["1 pod(s) would be refused; for shop/app", "AccessDenied"],
        )
    })?;
    throughout(3, || app.gets("app").map(drop))?;
    assert_eq!(agent::id()?, old.id());

    rig.sts.trust(|call| call.role() != "denied");
    eventually(30, || {
        crate::process::run(&mut agent::cli("ready --instance next"))
    })?;
    assert_eq!(agent::id()?, new.id());
    app.gets("app").map(drop)
}

/// An agent that never reached the API server gets the lock because the working one dies.
pub fn stale_successor() -> Result<()> {
    let rig = Rig::start()?;
    let old = launch("").start()?;
    let _new = successor("--api-server=https://127.0.0.1:1").spawn()?;
    eventually(10, || has(waiting_for("next")?, &["waiting for pods"]))?;
    let later = rig.run(pod("shop/later").role("later"))?;
    let key = later.gets("later")?.key;
    agent::has_stored(&key)?;
    rig.proxy.set(Some(Fault::Down));
    drop(old);
    // The successor gives a crashed agent 3 s to come back.
    assert_eq!(later.fetch_by(Dial::default().patient())?.key, key);
    Ok(())
}

/// A successor whose hooks do not work returns the node.
pub fn give_back() -> Result<()> {
    let rig = Rig::start()?;
    let old = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    app.keep_fetching(Dial::default(), 20)?;
    let _new = successor("--kubepods=/nowhere").spawn()?;
    eventually(15, || {
        has(waiting_for("next")?, &["waiting for hooks", "--kubepods"])
    })?;
    until(5, || Ok(agent::id()? == old.id()))?;
    eventually(5, || {
        crate::process::run(&mut agent::cli("ready --instance agent"))
    })?;
    has(
        &agent::status()?["waitingFor"]["agent next"],
        &["--kubepods"],
    )?;
    pause(3);
    assert_eq!(agent::id()?, old.id());
    app.tally()?.ensure_all("app")
}

/// The sessions that the old agent has fetched while the new one waited pass to the new one.
pub fn newer_sessions() -> Result<()> {
    let rig = Rig::start()?;
    let old = launch("--exempt=namespace=kube-system").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let first = app.gets("app")?.key;
    let exempt = rig.run(pod("kube-system/exempt"))?;
    exempt.fetch()?;
    // The lost exemption keeps it waiting, with the first session in its cache.
    let _new = successor("").spawn()?;
    eventually(15, || has(waiting_for("next")?, &["kube-system/exempt"]))?;

    crate::process::run(&mut agent::cli("flush app"))?;
    let second = app.gets("app")?.key;
    assert_ne!(second, first);
    old.terminate()?;
    assert_eq!(app.gets("app")?.key, second);
    has(
        std::fs::read_to_string(crate::world::log_of("agent"))?,
        &["going ahead, although 1 pod(s)"],
    )?;
    Ok(())
}

/// Calls that were redirected to the former port are answered there.
pub fn port_change() -> Result<()> {
    let rig = Rig::start()?;
    let old = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let on_host = rig.run(pod("shop/host").role("host").on_host_network())?;
    app.gets("app")?;
    on_host.gets("host")?;
    old.terminate()?;
    // With no agent, these are held at the former port.
    app.keep_fetching(agent::across_a_start(), 10)?;
    on_host.keep_fetching(agent::across_a_start(), 10)?;
    let _new = successor("--listener-port=61170").start()?;
    until(20, || {
        Ok(TcpListener::bind(("127.0.0.1", LISTENER_PORT)).is_ok())
    })?;
    pause(2);
    app.tally()?.ensure_all("app")?;
    on_host.tally()?.ensure_all("host")
}
