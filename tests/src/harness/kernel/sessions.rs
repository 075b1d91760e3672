//! What is asked of STS, and how it is reached.

use std::{fs, future::ready, time::Duration};

use anyhow::Result;
use interceptor_tests::client::NODE_ROLE;
use serde_json::json;

use crate::{
    aws::{self, BASE},
    http,
    process::{eventually, fails, has, until},
    world::{
        self, CA,
        agent::{self, Launch, launch},
        pod::pod,
        rig::Rig,
    },
};

/// Pods share a session only if every input is equal.
pub fn sharing() -> Result<()> {
    let rig = Rig::start()?;
    rig.sts.controls.lock().delay = Duration::from_millis(300);
    let _agent = launch("").start()?;
    let run = |name: &str, id| {
        rig.run(
            pod(&format!("shop/{name}"))
                .role("shared")
                .annotate("external-id", id),
        )
    };

    let alike: Vec<_> = (0..5)
        .map(|index| run(&format!("alike{index}"), "first-id"))
        .collect::<Result<_>>()?;
    until(5, || Ok(rig.sts.calls("shared").len() == 1))?;
    let key = alike[0].gets("shared")?.key;
    for pod in &alike {
        assert_eq!(pod.gets("shared")?.key, key);
    }
    let other = run("other", "second-id")?;
    assert_ne!(
        other.gets("shared")?.key,
        key,
        "another external ID is another session"
    );
    let calls = rig.sts.calls("");
    assert_eq!(
        calls
            .iter()
            .map(|call| call.get("ExternalId"))
            .collect::<Vec<_>>(),
        ["first-id", "second-id"]
    );
    let asked = ["RoleArn", "RoleSessionName", "DurationSeconds"].map(|name| calls[0].get(name));
    assert_eq!(asked, [&format!("{BASE}shared"), "shop@default", "3600"]);

    alike.into_iter().try_for_each(|pod| rig.remove(pod))?;
    agent::status_becomes(5, "sessions", 1).map(drop)
}

/// With TLS, a CA bundle and a proxy.
pub fn endpoints() -> Result<()> {
    let rig = Rig::start()?;
    let mut names = (0..).map(|index| format!("role{index}"));
    let mut fetch_with = |flags: String| {
        let agent = Launch {
            flags,
            ..launch("")
        }
        .start()?;
        let role = names.next().unwrap_or_default();
        let outcome = rig
            .run(pod(&format!("shop/{role}")).role(&role))?
            .gets(&role);
        agent.terminate().and(outcome)
    };
    fetch_with(format!("--sts-ca-bundle={CA} --sts-proxy={}", aws::PROXY))?;
    world::resolve_sts()?;
    fetch_with(format!("--sts-ca-bundle={CA}"))?;
    fails(fetch_with(String::new()), &["503"])?;
    has(
        fs::read_to_string(world::log_of("agent"))?,
        &["UnknownIssuer"],
    )
}

/// A pod that names no role gets a session of the node's role, and never the node's own keys.
pub fn discovered_default_role() -> Result<()> {
    let rig = Rig::start()?;
    let agent = launch("--discover-default-role").start()?;
    let plain = rig.run(pod("shop/plain"))?;
    assert_eq!(plain.gets(NODE_ROLE)?.session, "shop@default");
    assert_eq!(
        rig.sts.calls(NODE_ROLE)[0].get("RoleArn"),
        format!("{BASE}{NODE_ROLE}")
    );
    assert!(!plain.leaks());
    rig.run(pod("shop/app").role("app"))?.gets("app")?;
    has(
        agent::json(&mut agent::cli("explain shop/plain"))?,
        &["role/node, by --discover-default-role"],
    )?;

    // The checkpoint has the former role, and the service is too slow for a starting agent to wait for.
    agent.terminate()?;
    *rig.metadata.role.lock() = Some("second");
    *rig.metadata.delay.lock() = Duration::from_millis(300);
    let agent = launch("--discover-default-role").start()?;
    plain.gets("second")?;

    *rig.metadata.role.lock() = Some("third");
    eventually(45, || plain.gets("third"))?;

    // A profile that is removed is not an outage of the service.
    agent.terminate()?;
    *rig.metadata.role.lock() = None;
    let _agent = launch("--discover-default-role").start()?;
    fails(plain.fetch(), &["404"])
}

/// A caller that is a session itself cannot have more than an hour, and its pods are served all the same.
pub fn too_long() -> Result<()> {
    let rig = Rig::start()?;
    let rules =
        json!([{"name": "long", "match": {"namespace": "shop"}, "session": {"duration": "4h"}}]);
    let source = json!({"metadata": {"name": "rules"}, "data": {"rules.yaml": rules.to_string()}});
    rig.api
        .create("/api/v1/namespaces/kube-system/configmaps", source)?;
    let _agent = launch("--assume-role-arn=hub --rules-config-map=kube-system/rules").start()?;
    rig.run(pod("shop/app").role("app"))?.gets("app")?;
    let calls = rig.sts.calls("app");
    let asked: Vec<_> = calls
        .iter()
        .map(|call| call.get("DurationSeconds"))
        .collect();
    assert_eq!(asked, ["14400", "3600"]);
    Ok(())
}

/// The SDK's variables for endpoints count, and no proxy is asked for the credentials of Pod Identity's agent.
pub fn own_credentials() -> Result<()> {
    let rig = Rig::start()?;
    let document = rig.sts.document("pod-identity", "agent");
    http::listen(([127, 0, 0, 1], 2703).into(), move |stream| {
        let document = document.clone();
        http::serve(stream, move |_| {
            ready(Some(http::reply(200, document.clone())))
        })
    })?;
    let start_with = |variable: &str, value: &str| {
        let flags = format!(
            "--supervise=false --sts-ca-bundle={CA} --sts-proxy={}",
            aws::PROXY
        );
        let agent = world::daemon(
            "agent",
            Launch {
                flags,
                ..launch("")
            }
            .command()?
            .env(variable, value),
        )?;
        agent::status_becomes(30, "ready", true).map(|_| agent)
    };
    let agent = start_with(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "http://127.0.0.1:2703/v1/credentials",
    )?;
    rig.run(pod("shop/app").role("app"))?.gets("app")?;
    assert_eq!(rig.sts.calls("app")[0].caller, "pod-identity");
    agent.terminate()?;

    for (variable, host) in [
        ("AWS_USE_FIPS_ENDPOINT", "sts-fips.eu-west-1.amazonaws.com"),
        ("AWS_USE_DUALSTACK_ENDPOINT", "sts.eu-west-1.api.aws"),
    ] {
        let agent = start_with(variable, "true")?;
        pod(&format!("shop/{host}")).role(host).create(&rig.api)?;
        eventually(15, || has(rig.sts.asked_of_proxy.lock().clone(), &[host]))?;
        agent.terminate()?;
    }
    Ok(())
}
