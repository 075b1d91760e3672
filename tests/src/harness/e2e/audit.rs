//! A first install: audit, read the inventory, enforce, and no add-on fails a call.

use anyhow::{Context, Result};
use interceptor_tests::client::{Dial, NODE_ROLE, ROLES};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    process::{self, attempt, eventually, fails, has},
    stage,
    world::{
        self, agent,
        api::items,
        cluster::{Cluster, helm, laptop},
        pod::{Spec, pod},
    },
};

const TEAM_TAG: &str = "/latest/meta-data/tags/instance/team";

/// The row of the workload with this name.
pub fn row(inventory: &Value, name: &str) -> Result<Value> {
    let found = items(&inventory["workloads"])
        .iter()
        .find(|row| row["workload"] == name);
    found
        .cloned()
        .with_context(|| format!("{name} is not in {inventory}"))
}

fn owned_by(spec: Spec, kind: &str, name: &str) -> Spec {
    // With a version that the API server does not have, the garbage collector leaves the pod alone.
    spec.with("metadata.ownerReferences.+", json!({"apiVersion": "example.com/v1", "kind": kind, "name": name, "uid": "none", "controller": true}))
}

/// Add-ons that use the node's role, blocked metadata, a short Job and a curious tenant.
pub fn audit() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.api.namespace("monitoring", &[])?;
    for (namespace, account) in [
        ("kube-system", "aws-node"),
        ("monitoring", "boot"),
        ("shop", "report"),
        ("shop", "cut-off"),
        ("shop", "own"),
    ] {
        cluster.api.account(namespace, account, json!({}))?;
    }
    let pods = cluster.run_all([
        owned_by(
            pod("kube-system/aws-node-x1")
                .account("aws-node")
                .on_host_network(),
            "DaemonSet",
            "aws-node",
        ),
        pod("kube-system/identity")
            .with(
                "metadata.labels",
                json!({"app.kubernetes.io/name": "eks-pod-identity-agent"}),
            )
            .on_host_network(),
        pod("kube-system/proxy").on_host_network(),
        pod("monitoring/boot").account("boot"),
        pod("shop/curious"),
        pod("shop/app").role("app"),
        pod("monitoring/greedy").role("admin"),
        pod("shop/cut-off").account("cut-off"),
        pod("shop/own").account("own"),
    ])?;
    let [
        cni,
        identity,
        proxy,
        boot,
        curious,
        app,
        _greedy,
        cut_off,
        own,
    ] = &pods[..]
    else {
        unreachable!()
    };
    cni.keep_fetching(Dial::default(), 50)?;
    identity.keep_fetching(Dial::default(), 50)?;
    cluster.upgrade(&["audit=true"])?;
    assert_eq!(agent::rules()?, 0);

    assert!(boot.leaks() && curious.leaks());
    let token = curious.token()?;
    curious
        .get_with(&token, &format!("{ROLES}{NODE_ROLE}"))?
        .text()?;
    app.gets(NODE_ROLE)?;
    cut_off.get(TEAM_TAG)?.text()?;
    let job = owned_by(
        pod("shop/report-29000001-x").account("report"),
        "Job",
        "report-29000001",
    )
    .with("spec.restartPolicy", "Never");
    let job = job
        .with(
            "spec.containers.0.command",
            [
                "curl",
                "--fail",
                &format!("http://169.254.169.254{TEAM_TAG}"),
            ],
        )
        .create(&cluster.api)?;
    eventually(60, || {
        has(
            &cluster.api.get(&job.path)?["status"]["phase"],
            &["Succeeded"],
        )
    })?;
    cluster.remove(&job)?;

    // What was seen outlasts an upgrade and a crash.
    cluster.upgrade(&["audit=true", "log.level=trace"])?;
    agent::has_stored("CronJob/report")?;
    process::signal(agent::id()?, Signal::KILL)?;
    assert!(curious.leaks());
    let inventory = eventually(20, || {
        let inventory = agent::json(&mut laptop("inventory"))?;
        row(&inventory, "CronJob/report").map(|_| inventory)
    })?;
    let report = row(&inventory, "CronJob/report")?;
    assert_eq!(
        [&report["pods"], &report["wouldFail"]],
        [&json!(0), &json!(["meta-data/tags/instance/team"])]
    );
    assert_eq!(
        report["calls"]["meta-data/tags/instance/team"]["imdsv1"],
        true
    );
    let of_cni = row(&inventory, "DaemonSet/aws-node")?;
    assert_eq!(
        [&of_cni["rolesNow"][0], &of_cni["wouldGet"]],
        ["the node's role", "none"]
    );
    has(&of_cni["calls"], &[r#""imdsv1":false"#])?;
    assert!(row(&inventory, "Pod/proxy")?["lastCall"].is_null());
    has(&row(&inventory, "Pod/app")?["wouldGet"], &["role/app"])?;
    assert!(!format!("{inventory}{}", cluster.logs()).contains(&token));
    has(
        process::run(&mut laptop("inventory -n shop -o csv"))?,
        &["shop,CronJob/report,report,0,"],
    )?;
    has(
        process::run(&mut laptop("inventory"))?,
        &["would fail", "user-data"],
    )?;

    // Without the suggestion, the add-ons stop it, and the tenant does not.
    let own_values = "exempt[0].namespace=shop,exempt[0].serviceAccount=own,\
        rules[0].name=cut,rules[0].match.namespace=shop,rules[0].match.serviceAccount=cut-off,rules[0].deny=true";
    cluster.helm(&[own_values])?;
    let stuck = || {
        has(
            attempt(&mut laptop("status"))?.out,
            &["2 pod(s)", "kube-system/aws-node-x1, kube-system/identity"],
        )
    };
    eventually(60, stuck)?;

    let suggested = process::run(&mut laptop("inventory --suggest --trust monitoring"))?;
    has(
        &suggested,
        &[r#"  # - {"namespace":"shop","serviceAccount":"default"}"#],
    )?;
    assert!(!suggested.contains("shop/Pod/app"), "{suggested}");
    // The Job's namespace is not trusted, so the operator has to take its grant's comment mark off.
    let of_job = suggested
        .lines()
        .find(|line| line.contains("tags/instance/team"));
    let of_job = of_job.context("the Job's call is not in the suggestion")?;
    assert!(of_job.trim().starts_with("# - "), "{suggested}");
    let suggested = suggested.replace(of_job, &of_job.replacen("# ", "", 1));
    let values = world::write("suggested.yaml", suggested)?;
    let chart = stage::checkout("deploy/chart");
    helm(&format!(
        "upgrade interceptor {} --reuse-values --values {values}",
        chart.display()
    ))?;
    eventually(90, || cluster.rolled_out())?;
    assert!(boot.leaks() && !curious.leaks() && !proxy.leaks());
    fails(curious.fetch(), &["404"])?;
    assert!(
        own.leaks() && cut_off.get(TEAM_TAG)?.status != 200,
        "the operator's own lists stand"
    );
    app.gets("app")?;
    assert_eq!(
        cluster
            .run(pod("shop/next-report").account("report"))?
            .get(TEAM_TAG)?
            .text()?,
        "shop"
    );
    has(
        &row(&agent::json(&mut laptop("inventory"))?, "Pod/app")?["rolesNow"],
        &["role/app"],
    )?;
    has(helm("test interceptor")?, &["Succeeded"])?;

    helm(&format!(
        "upgrade interceptor {} --reuse-values --set audit=true",
        chart.display()
    ))?;
    eventually(60, || {
        has(
            attempt(&mut laptop("status"))?.out,
            &[
                "this node is active",
                "set audit to false",
                "acceptLoss={*}",
            ],
        )
    })?;
    assert!(!curious.leaks());
    cni.tally()?.ensure_all(NODE_ROLE)?;
    identity.tally()?.ensure_all(NODE_ROLE)
}
