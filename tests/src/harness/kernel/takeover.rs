//! No failure leaves a node open, or keeps its label from giving it back.

use std::{fs, net::TcpListener};

use anyhow::{Result, ensure};

use crate::{
    process::{eventually, has, run, throughout},
    seal,
    world::{
        agent::{self, LISTENER_PORT, launch, status_becomes},
        old_agent,
        pod::pod,
        rig::Rig,
    },
};

/// A hostNetwork pod has the listener's port before the agent first starts.
pub fn port_taken_first() -> Result<()> {
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    rig.wire(&app, 2)?;
    let _squatter = TcpListener::bind(("127.0.0.1", LISTENER_PORT))?;
    let _agent = launch("").spawn()?;
    has(
        &status_becomes(15, "mode", "active")?["waitingFor"],
        &["Address already in use"],
    )?;
    app.gets("app")?;
    assert_eq!(app.open_routes(), [""; 0]);
    assert_eq!(
        agent::json(&mut agent::cli("explain shop/app"))?["verdict"],
        "fine"
    );
    Ok(())
}

/// Only `true`, `force` and `false` change the mode.
pub fn label() -> Result<()> {
    let rig = Rig::start()?;
    rig.add_node()?;
    let set = |value: &str| rig.label_node(Some(value));
    let _agent = launch("--takeover-label=take").start()?;
    let leaves_mode = |value: &str, mode: &str| {
        set(value)?;
        eventually(5, || {
            has(
                &agent::status()?["warnings"],
                &[&format!(r#"take is \"{value}\""#)],
            )
        })?;
        throughout(1, || {
            ensure!(
                agent::status()?["mode"] == mode,
                "{value:?} changed the mode"
            );
            Ok(())
        })
    };
    for value in ["off", "no", "0", "False", "True", ""] {
        leaves_mode(value, "standby")?;
    }

    // Only `force` takes a node on which a role would be lost.
    old_agent::start_stand_in(&rig)?;
    let denied = rig.run(pod("shop/denied").role("denied"))?;
    rig.wire(&denied, 2)?;
    // A proof covers the pods that the agent has heard of.
    eventually(10, || run(&mut agent::cli("explain shop/denied")))?;
    set("true")?;
    eventually(10, || {
        has(&agent::status()?["waitingFor"], &["shop/denied"])
    })?;
    set("force")?;
    let warnings = status_becomes(15, "mode", "active")?["warnings"].to_string();
    assert!(!warnings.contains("take is"), "{warnings}");
    leaves_mode("off", "active")?;

    drop(denied);
    seal::remove_cgroup(&seal::cgroup_root().join("kubepods"))?;
    status_becomes(10, "hooks", false)?;
    set("false")?;
    status_becomes(10, "mode", "standby")?;
    assert_eq!(agent::rules()?, 0);
    fs::create_dir(seal::cgroup_root().join("kubepods"))?;
    status_becomes(10, "ready", true).map(drop)
}
