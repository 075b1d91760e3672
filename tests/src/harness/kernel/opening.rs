//! A node opens only for a cause that it has stored, even when no agent is left to object.

use anyhow::{Result, ensure};

use super::hand_over::waiting_for;
use crate::{
    process::{self, Daemon, eventually, fails, has, throughout, until},
    world::{
        agent::{self, Launch, launch},
        old_agent,
        pod::pod,
        rig::{Rig, RigPod},
    },
};

fn start(instance: &'static str, flags: &str) -> Result<Daemon> {
    Launch {
        instance,
        ..launch(flags)
    }
    .start()
}

/// The agent `before` is deleted while this one waits at the gate. It then serves the node, and says the `hint`.
fn keeps_closed(before: Daemon, launch: Launch, app: &RigPod, hint: &str) -> Result<Daemon> {
    let agent = launch.spawn()?;
    let objects = || {
        has(
            waiting_for(launch.instance)?,
            &["this node is active", hint],
        )
    };
    eventually(15, objects)?;
    before.terminate()?;
    until(15, || Ok(agent::id()? == agent.id()))?;
    throughout(2, || {
        ensure!(!app.leaks(), "{} has opened the node", launch.instance);
        Ok(())
    })?;
    app.gets("app")?;
    objects().map(|()| agent)
}

/// Neither a label that was never on nor an acceptance that was used opens it.
pub fn only_for_a_cause() -> Result<()> {
    let rig = Rig::start()?;
    rig.add_node()?;
    let label = |value: Option<&str>| rig.label_node(value);
    let named = |instance, flags| Launch {
        instance,
        ..launch(flags)
    };
    let app = rig.run(pod("shop/app").role("app"))?;
    rig.wire(&app, 2)?;

    let agent = start("first", "--accept-loss=*")?;
    let agent = keeps_closed(
        agent,
        named(
            "used",
            "--audit --profile=kube2iam --auto-discover-base-arn --accept-loss=*",
        ),
        &app,
        "{*@2}",
    )?;
    fails(agent::page(old_agent::PORT, "/healthz"), &["refused"])?;
    let agent = keeps_closed(
        agent,
        named("unlabelled", "--takeover-label=take"),
        &app,
        "{*@2}",
    )?;
    let agent = keeps_closed(
        agent,
        named("rolled-back", "--audit --accept-loss=*"),
        &app,
        "{*@2}",
    )?;

    // A label that held the node counts no more once an agent has served without it.
    label(Some("true"))?;
    let labelled = start("labelled", "--takeover-label=take")?;
    drop(agent);
    let plain = start("plain", "")?;
    drop(labelled);
    label(None)?;
    let agent = keeps_closed(
        plain,
        named("label-again", "--takeover-label=take"),
        &app,
        "{*@2}",
    )?;

    // It does count when it comes off while no agent runs.
    label(Some("true"))?;
    process::run(&mut agent::cli("ready --instance label-again --wait 10s"))?;
    agent.terminate()?;
    label(None)?;
    let agent = start("after-the-label", "--takeover-label=take")?;
    assert!(app.leaks());

    label(Some("true"))?;
    agent::status_becomes(15, "mode", "active")?;
    agent.terminate()?;
    let _accepted = start("accepted", "--audit --accept-loss=*@2")?;
    assert!(app.leaks());
    Ok(())
}
