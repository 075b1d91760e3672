//! A node with no pins, as after a reboot or a scale-up.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use interceptor_tests::client::{NODE_ROLE, ROLES};
use serde_json::json;

use super::hand_over::waiting_for;
use crate::{
    process::{self, attempt, eventually, fails, has},
    world::{
        agent::{self, Launch, launch, status_becomes},
        fault_proxy::Fault,
        pod::pod,
        rig::Rig,
    },
};

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
/// Nothing listens there, while pods can still reach the real service.
const NO_METADATA: &str = "--metadata-endpoint=http://127.0.0.1:1";

/// The node is closed during every wait of the agent's start, and only readiness waits.
pub fn closed_while_starting() -> Result<()> {
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let cni = rig.run(pod("kube-system/cni").account("aws-node").on_host_network())?;
    let on_host = rig.run(pod("shop/on-host").on_host_network())?;
    rig.wire(&app, 2)?;
    let start = |instance, flags: &str, waits_for: &str| {
        process::run(&mut agent::cli("detach"))?;
        assert!(app.leaks() && on_host.leaks());
        let flags = format!("--platform=eks --rules-config-map=kube-system/rules {flags}");
        let agent = Launch {
            instance,
            ..launch(&flags)
        }
        .spawn()?;
        status_becomes(15, "mode", "active")?;
        assert_eq!([app.open_routes(), on_host.open_routes()].concat(), [""; 0]);
        // Without the API server, the pod is not even known.
        let status = if instance == "no-api" { 404 } else { 503 };
        assert_eq!(app.get_with(&app.token()?, ROLES)?.status, status);
        has(waiting_for(instance)?, &[waits_for]).map(|()| agent)
    };
    let rules = |text: &str| json!({"metadata": {"name": "rules"}, "data": {"rules.yaml": text}});
    std::fs::create_dir_all(agent::RUN_DIR)?;

    let agent = start("no-rules", "", "it does not exist")?;
    cni.gets(NODE_ROLE)?;
    drop(agent);

    let slip = r#"[{name: slip, match: {namespace: "p*"}, allow: ["{namespace}-*"]}]"#;
    rig.api.create(CONFIG_MAPS, rules(slip))?;
    let agent = start("bad-rule", "", "slip")?;
    cni.gets(NODE_ROLE)?;
    rig.api
        .patch(&format!("{CONFIG_MAPS}/rules"), rules("[]"))?;
    status_becomes(15, "podsServed", 1)?;
    app.gets("app")?;
    drop(agent);

    let agent = start("no-metadata", NO_METADATA, "finding the base ARN")?;
    cni.gets(NODE_ROLE)?;
    drop(agent);

    rig.proxy.set(Some(Fault::Answer(403)));
    let _agent = start("no-api", "", "403")?;
    rig.proxy.set(None);
    eventually(30, || app.gets("app")).map(drop)
}

/// Roles are given as soon as the real service has answered, and IMDSv1 only once it is known to be allowed.
pub fn late_metadata() -> Result<()> {
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    rig.metadata.down.store(true, Relaxed);
    let _agent = launch("").spawn()?;
    status_becomes(15, "mode", "active")?;
    assert_eq!(app.get("/latest/meta-data/instance-id")?.status, 503);
    rig.metadata.down.store(false, Relaxed);
    app.gets("app")?;
    assert_eq!(app.get(ROLES)?.text()?, "app");
    eventually(5, || process::run(&mut agent::cli("ready"))).map(drop)
}

/// `status` fails for the pods that ran before the guard, until they are gone or acknowledged.
pub fn unguarded_pods() -> Result<()> {
    let rig = Rig::start()?;
    let gone = rig.run(pod("shop/gone"))?;
    let _staying = rig.run(pod("shop/staying"))?;
    let _exempt = rig.run(pod("shop/exempt").account("trusted"))?;
    let _on_host = rig.run(pod("shop/on-host").on_host_network())?;
    let flags = "--exempt=namespace=shop,service-account=trusted";
    let first = launch(flags).start()?;
    let _late = rig.run(pod("shop/late"))?;
    let status = attempt(&mut agent::cli("status"))?;
    assert_eq!(status.code, 1);
    has(
        status.out,
        &[
            "credentials: shop/gone, shop/staying.",
            "credentials: shop/on-host",
        ],
    )?;

    rig.remove(gone)?;
    let second = Launch {
        instance: "second",
        ..launch(flags)
    }
    .start()?;
    first.terminate()?;
    status_becomes(5, "unguardedPods", ["shop/staying"])?;
    assert_eq!(
        agent::json(&mut agent::cli("acknowledge"))?,
        json!({"node1": ["shop/staying"]})
    );
    drop(second);
    let third = Launch {
        instance: "third",
        ..launch(flags)
    }
    .start()?;
    process::run(&mut agent::cli("status"))?;
    drop(third);

    let none_is_named = |instance| {
        let _agent = Launch {
            instance,
            ..launch(flags)
        }
        .start()?;
        assert_eq!(agent::status()?["unguardedPods"], json!([]), "{instance}");
        anyhow::Ok(())
    };
    process::run(&mut agent::cli("detach"))?;
    process::run(&mut agent::cli("guard"))?;
    none_is_named("after-a-boot-guard")?;
    process::run(&mut agent::cli("detach"))?;
    rig.metadata.require_tokens(1);
    none_is_named("on-a-closed-instance")
}

/// A first install leaves the add-ons that run their role, and waits to be told about them.
pub fn first_install() -> Result<()> {
    let rig = Rig::start()?;
    let add_on = |name: &str, account| pod(&format!("kube-system/{name}")).account(account);
    let cni = rig.run(add_on("cni", "aws-node").on_host_network())?;
    let csi = rig.run(add_on("csi", "ebs-csi-controller-sa"))?;
    let with_irsa =
        add_on("irsa", "cluster-autoscaler").env("AWS_WEB_IDENTITY_TOKEN_FILE", "/token");
    let others = [
        rig.run(with_irsa)?,
        rig.run(add_on("proxy", "kube-proxy").on_host_network())?,
        rig.run(pod("shop/cni").account("aws-node"))?,
    ];
    let stops = |instance| {
        let agent = Launch {
            instance,
            ..launch("")
        }
        .spawn()?;
        let says = ["restart: kube-system/cni, kube-system/csi.", "platform=eks"];
        eventually(15, || has(waiting_for(instance)?, &says))?;
        status_becomes(15, "mode", "active")?;
        cni.gets(NODE_ROLE)?;
        csi.gets(NODE_ROLE)?;
        ensure!(others.iter().all(|other| !other.leaks()));
        anyhow::Ok(agent)
    };
    drop(stops("first")?);
    // The DaemonSet deletes an agent that is not ready, whatever its successor is.
    let second = stops("second")?;
    assert!(
        !rig.run(add_on("later", "aws-node").on_host_network())?
            .leaks()
    );

    let told = Launch {
        instance: "told",
        ..launch("--platform=eks")
    }
    .start()?;
    second.terminate()?;
    cni.gets(NODE_ROLE)?;
    drop(told);
    let _decided = launch("").start()?;
    eventually(5, || fails(cni.fetch(), &["404"]))?;
    has(
        agent::status()?["warnings"].to_string(),
        &["get none: kube-system/cni"],
    )
}
