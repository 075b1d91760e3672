//! Whatever happens to the agent's process, its sockets or its files, pods are served.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use interceptor_tests::{
    client::{Dial, ROLES},
    order::Order,
};
use rustix::process::Signal;

use super::hand_over::waiting_for;
use crate::{
    process::{self, eventually, fails, has, pause, sh, throughout, until},
    world::{
        agent::{self, LISTENER_PORT, Launch, RUN_DIR, launch},
        log_of,
        pod::pod,
        rig::Rig,
    },
};

fn log() -> Result<String> {
    Ok(fs::read_to_string(log_of("agent"))?)
}

/// Signals the agent on duty, and waits for its supervisor to replace it.
fn replace_by(signal: Signal) -> Result<()> {
    let id = agent::id()?;
    process::signal(id, signal)?;
    until(20, || Ok(agent::id()? != id))?;
    agent::status_becomes(20, "ready", true).map(drop)
}

/// The supervisor replaces an agent that crashes or hangs, and gives up on one that keeps crashing.
pub fn supervisor() -> Result<()> {
    let rig = Rig::start()?;
    let supervisor = launch("--supervise").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let key = app.gets("app")?.key;
    let token = app.token()?;
    until(5, || {
        Ok(fs::read_to_string(format!("{RUN_DIR}/checkpoint.json"))?.contains(&key))
    })?;

    // A container that is frozen whole has not hung.
    let frozen = [supervisor.id(), agent::id()?];
    frozen
        .iter()
        .try_for_each(|&id| process::signal(id, Signal::STOP))?;
    pause(4);
    frozen
        .iter()
        .try_for_each(|&id| process::signal(id, Signal::CONT))?;
    assert_eq!(agent::status()?["crashes"], 0);

    process::signal(frozen[1], Signal::KILL)?;
    // Until it has gone, a call is in flight.
    until(5, || {
        Ok(!Path::new(&format!("/proc/{}", frozen[1])).exists())
    })?;
    has(
        app.get_with(&token, &format!("{ROLES}app"))?.text()?,
        &[&key],
    )?;
    agent::status_becomes(20, "ready", true)?;

    process::signal(agent::id()?, Signal::STOP)?;
    assert_eq!(
        app.fetch_by(Dial::default().patient())?.key,
        key,
        "the next agent answers a call made in a hang"
    );
    agent::status_becomes(20, "ready", true)?;

    // The supervisor lets go of a listener whose pod has gone.
    pause(1);
    let held = process::descriptors(supervisor.id())?;
    let passing = rig.run(pod("shop/passing").role("passing"))?;
    passing.gets("passing")?;
    until(5, || Ok(process::descriptors(supervisor.id())? > held))?;
    rig.remove(passing)?;
    until(10, || Ok(process::descriptors(supervisor.id())? == held))?;
    assert_eq!(agent::metric("interceptor_crashes_total")?, 2.0);
    has(log()?, &["the agent crashed", "SIGKILL", "it hung for 3s"])?;

    replace_by(Signal::ABORT)?;

    // A new supervisor, since on a slow machine the first crashes are a minute old by now.
    supervisor.terminate()?;
    let mut supervisor = launch("--supervise").start()?;
    (1..=5).try_for_each(|_| replace_by(Signal::KILL))?;

    process::signal(agent::id()?, Signal::KILL)?;
    assert_eq!(supervisor.ended()?.code(), Some(2));
    has(log()?, &["more than 5 times in a minute"])?;
    assert!(!app.leaks());
    Ok(())
}

/// An agent that is frozen while the node is detached puts nothing back, nor does its supervisor.
pub fn frozen_detach() -> Result<()> {
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    rig.wire(&app, 2)?;
    for (instance, flags) in [("alone", ""), ("supervised", "--supervise")] {
        let _agent = Launch {
            instance,
            ..launch(flags)
        }
        .start()?;
        app.gets("app")?;
        let id = agent::id()?;
        process::signal(id, Signal::STOP)?;
        has(
            process::run(&mut agent::cli("detach"))?,
            &[agent::removal_of_all()?],
        )?;
        if flags.is_empty() {
            process::signal(id, Signal::CONT)?;
            eventually(10, || {
                has(log()?, &["the node was detached", "left the node"])
            })?;
        } else {
            eventually(10, || {
                has(waiting_for(instance)?, &["the node was detached"])
            })?;
        }
        throughout(3, || {
            let traces = agent::traces()?;
            ensure!(traces.is_empty() && app.leaks(), "it came back: {traces:?}");
            Ok(())
        })?;
    }
    Ok(())
}

/// The port is held by a pod's own connection, and listeners are destroyed.
pub fn listeners() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    let busy = rig.run(pod("shop/busy").role("busy"))?;
    let in_pod = format!("nsenter --target {} --net", busy.id());
    let set_range = |range: &str| {
        sh(&format!(
            "{in_pod} sh -c 'echo {range} > /proc/sys/net/ipv4/ip_local_port_range'"
        ))
    };
    sh(&format!(
        "{in_pod} ss --kill --listening sport = :{LISTENER_PORT}"
    ))?;
    agent::status_becomes(10, "listeners", 1)?;
    let own_server = "127.0.0.1:8080".parse()?;
    busy.order::<()>(Order::Squat(own_server))?;
    set_range(&format!("{LISTENER_PORT} {LISTENER_PORT}"))?;
    busy.order::<()>(Order::Open(Dial::to(own_server), 1))?;
    set_range("1024 65535")?;
    busy.gets("busy")?;
    has(
        sh(&format!("{in_pod} ss -tn state established"))?,
        &[&format!("127.0.0.1:{LISTENER_PORT}")],
    )?;

    // A listener of the pod's own is not displaced.
    let squatter = rig.run(pod("shop/squatter"))?;
    squatter.order::<()>(Order::Squat(([0, 0, 0, 0], LISTENER_PORT).into()))?;
    fails(
        squatter.fetch_by(Dial::default().impatient()),
        &["timed out"],
    )?;

    let on_host = rig.run(pod("shop/host").role("host").on_host_network())?;
    let destroy = format!("ss --kill --listening sport = :{LISTENER_PORT}");
    has(sh(&destroy)?, &["127.0.0.1"])?;
    eventually(10, || {
        has(sh("ss -ltn")?, &[&format!("127.0.0.1:{LISTENER_PORT}")])
    })?;
    sh(&destroy)?;
    on_host.gets("host").map(drop)
}

/// A deleted run folder comes back whole, and lets no waiting agent in.
pub fn run_folder() -> Result<()> {
    let rig = Rig::start()?;
    let old = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let key = app.gets("app")?.key;
    let token = app.token()?;
    let worse = Launch {
        instance: "next",
        ..launch("--role-key=example.com/role")
    }
    .spawn()?;
    eventually(15, || has(waiting_for("next")?, &["shop/app"]))?;

    // The waiting agent's next proof finds nobody to ask.
    throughout(3, || {
        let _gone_already = fs::remove_file(Path::new(RUN_DIR).join("admin.sock"));
        app.gets("app").map(drop)
    })?;
    // The agents may put a file back while the folder is being emptied.
    eventually(5, || Ok(fs::remove_dir_all(RUN_DIR)?))?;
    throughout(5, || app.gets("app").map(drop))?;
    assert_eq!(agent::id()?, old.id());
    has(waiting_for("next")?, &["shop/app"])?;
    assert!(Path::new(RUN_DIR).join("lock").exists());
    drop([worse, old]);
    let _restarted = launch("").start()?;
    has(
        app.get_with(&token, &format!("{ROLES}app"))?.text()?,
        &[&key],
    )
}
