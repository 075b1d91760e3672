//! A rollout that would take credentials away stops by itself, and says why.

use anyhow::Result;
use interceptor_tests::client::Dial;

use serde_json::json;

use super::server;
use crate::{
    aws::BASE,
    process::{attempt, eventually, fails, has, throughout},
    stage,
    world::{
        agent,
        cluster::{Cluster, helm, kubectl, laptop},
        pod::pod,
    },
};

/// The probe, an Event and `status` all say these things.
fn is_stuck(says: &[&str]) -> Result<()> {
    let status = || {
        let status = attempt(&mut laptop("status"))?;
        has(&status.out, says).map(|()| status.code)
    };
    assert_eq!(eventually(90, status)?, 1);
    for reason in ["Unhealthy", "ChangeBlocked"] {
        let events = format!("-n kube-system get events --field-selector reason={reason}");
        eventually(30, || has(kubectl(&events)?, says))?;
    }
    Ok(())
}

fn is_green() -> Result<()> {
    eventually(30, || crate::process::run(&mut laptop("status"))).map(drop)
}

/// A stricter profile stops, and the command that is printed lets it through, once.
pub fn stuck_agents() -> Result<()> {
    let base = format!("baseRoleArn={BASE}");
    let cluster = Cluster::start(&["profile=kube2iam", &base])?;
    cluster.api.namespace("loose", &[])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    let loose = cluster.run(pod("loose/app").role("loose"))?;
    loose.gets("loose")?;
    app.keep_fetching(Dial::default(), 20)?;
    let upgrade = |values: &str| {
        helm(&format!(
            "upgrade interceptor {} --reuse-values --set {values}",
            stage::checkout("deploy/chart").display()
        ))
    };

    upgrade("profile=default")?;
    is_stuck(&["1 pod(s)", "loose/app", "--set 'acceptLoss={loose}'"])?;
    throughout(2, || loose.gets("loose").map(drop))?;
    upgrade("acceptLoss={loose}")?;
    eventually(90, || cluster.rolled_out())?;
    is_green()?;
    fails(loose.fetch(), &["403"])?;
    has(
        kubectl("-n kube-system get events")?,
        &["CredentialsWithdrawn"],
    )?;

    cluster.api.allow("loose", &["loose"])?;
    eventually(10, || loose.gets("loose"))?;
    upgrade("extraArgs.role-key=example.com/role")?;
    is_stuck(&["2 pod(s)", "acceptLoss={loose@2,shop}"])?;
    // A successor that cannot even start is no less stuck.
    upgrade("image.tag=missing")?;
    eventually(60, || {
        has(attempt(&mut laptop("status"))?.out, &["ErrImageNeverPull"])
    })?;
    // One that exits is quoted.
    upgrade("image.tag=test,session.duration=5m")?;
    eventually(60, || {
        has(attempt(&mut laptop("status"))?.out, &["--session-duration"])
    })?;
    app.tally()?.ensure_all("app")
}

/// Servers that STS denies replace none, and nor do agents that cannot reach the servers.
pub fn stuck_servers() -> Result<()> {
    let cluster = Cluster::bare()?;
    let values = server::values(&cluster)?;
    cluster.upgrade(&[&values])?;
    server::rolled_out(&cluster)?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    app.keep_fetching(Dial::default(), 20)?;
    let listed = server::replicas(&cluster)?;
    let new_pod_is_served = |role: &str| {
        cluster
            .run(pod(&format!("shop/{role}")).role(role))?
            .gets(role)
    };

    cluster.helm(&[&values, "server.assumeRoleArn=denied-server"])?;
    is_stuck(&["shop/app", "role/denied-server", "AccessDenied"])?;
    assert_eq!(server::replicas(&cluster)?, listed);
    new_pod_is_served("first")?;

    let serving = agent::id()?;
    cluster.helm(&[&values, "extraArgs.server-token=/nowhere"])?;
    is_stuck(&["shop/app, shop/first", "reading our token at /nowhere"])?;
    assert_eq!(agent::id()?, serving);
    new_pod_is_served("second")?;

    // This one is good, and every pod is tried with it first.
    cluster.upgrade(&[&values, "server.assumeRoleArn=broker"])?;
    server::rolled_out(&cluster)?;
    is_green()?;
    new_pod_is_served("third")?;
    assert_eq!(cluster.sts.calls("third")[0].caller, "broker");

    // A loss that is accepted happens with the rollout, and not at the next renewal.
    cluster.api.namespace("batch", &["report"])?;
    let report = cluster.run(pod("batch/report").role("report"))?;
    report.gets("report")?;
    let shop_alone = json!({"name": "shop", "match": {"namespace": "shop"}, "allow": ["*"]});
    let rules = crate::world::write("rules.json", json!({"rules": [shop_alone]}))?;
    let chart = stage::checkout("deploy/chart");
    helm(&format!(
        "upgrade interceptor {} --reuse-values --values {rules} --set server.extraArgs={{--namespace-annotations=false}},acceptLoss=batch",
        chart.display()
    ))?;
    server::rolled_out(&cluster)?;
    eventually(15, || {
        fails(report.fetch(), &["403", "annotations are turned off"])
    })?;
    app.tally()?.ensure_all("app")
}

/// Install, a gated upgrade, a rollback and an uninstall, as Helm 3 does them.
pub fn with_helm_3() -> Result<()> {
    stage::use_part("helm-3", "helm")?;
    has(helm("version")?, &["v3."])?;
    let values =
        "onUninstall=detach,rules[0].name=own,rules[0].role=own,rules[0].match.namespace=shop";
    let cluster = Cluster::start(&[values])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    app.keep_fetching(Dial::default(), 20)?;
    helm("test interceptor")?;

    cluster.helm(&[values, "namespaceAnnotations=false"])?;
    is_stuck(&["shop/app", "acceptLoss={shop}"])?;
    helm("rollback interceptor --wait")?;
    eventually(90, || cluster.rolled_out())?;
    cluster.upgrade(&[values, "clusterName=next"])?;
    is_green()?;
    app.tally()?.ensure_all("app")?;

    helm("uninstall interceptor")?;
    assert_eq!(agent::traces()?, [""; 0]);
    assert!(app.leaks());
    Ok(())
}
