//! Replacing kube2iam or kiam on a node, and going back.

use anyhow::{Result, ensure};
use interceptor_tests::client::{Credentials, Dial, NODE_ROLE, ROLES, Reply};
use serde_json::json;

use crate::{
    aws::BASE,
    process::{eventually, fails, has, pause, throughout},
    world::{
        agent::{self, METRICS_PORT, status_becomes},
        cluster::{Cluster, kubectl},
        old_agent::{self, SESSION},
        pod::{Pod, annotation, pod},
    },
};

const LABEL: &str = "interceptor";

/// Fails unless the stand-in answered.
pub fn served_by_old_agent(pod: &Pod) -> Result<()> {
    let session = pod.fetch()?.session;
    ensure!(session == SESSION, "the session is {session}");
    Ok(())
}

/// Pods that the old agent serves, and that keep fetching.
fn workloads(cluster: &Cluster) -> Result<Vec<Pod>> {
    old_agent::start_stand_in(cluster)?;
    let pods =
        cluster.run_all(["cart", "billing"].map(|role| pod(&format!("shop/{role}")).role(role)))?;
    for pod in &pods {
        eventually(10, || served_by_old_agent(pod))?;
        pod.keep_fetching(Dial::default(), 20)?;
    }
    Ok(pods)
}

/// The label moves a node over and back, and no call fails.
pub fn takeover() -> Result<()> {
    let cluster = Cluster::bare()?;
    let pods = workloads(&cluster)?;
    let on_host = cluster.run(pod("shop/cni").on_host_network())?;
    on_host.keep_fetching(Dial::default(), 20)?;
    cluster.upgrade(&[
        "profile=kube2iam",
        &format!("baseRoleArn={BASE}"),
        &format!("takeoverLabel={LABEL}"),
    ])?;
    assert_eq!(
        status_becomes(15, "podsServed", 2)?["mode"],
        "standby",
        "its cache is warm"
    );
    served_by_old_agent(&pods[0])?;

    // An SDK may get its token and the role's name from one side, and the credentials from the other.
    let across = |label: Option<&str>, mode: &str| {
        // Its workers have asked for more tokens than one pod may ask of the real service.
        (0..200).try_for_each(|_| pods[0].token().map(drop))?;
        let token = pods[0].token()?;
        let name = pods[0].get_with(&token, ROLES)?.text()?;
        cluster.nodes[0].label(LABEL, label)?;
        status_becomes(15, "mode", mode)?;
        pause(1);
        pods[0]
            .get_with(&token, "/latest/meta-data/instance-id")?
            .text()?;
        Credentials::read(
            &pods[0]
                .get_with(&token, &format!("{ROLES}{name}"))?
                .text()?,
            Default::default(),
        )
    };
    assert_ne!(across(Some("true"), "active")?.session, SESSION);
    assert!(!pods[0].leaks());
    assert_eq!(across(None, "standby")?.session, SESSION);
    assert_ne!(across(Some("true"), "active")?.session, SESSION);

    for (pod, role) in pods.iter().zip(["cart", "billing"]) {
        let tally = pod.tally()?;
        assert_eq!(tally.sessions.len(), 2, "both agents served it");
        tally.ensure_all(role)?;
    }
    on_host.tally()?.ensure_all(NODE_ROLE)?;

    // While an upgrade that drops the label is held up, the agent that serves can still hear of it.
    cluster.helm(&["image.tag=missing"])?;
    let as_agent = "--as system:serviceaccount:kube-system:interceptor";
    assert_eq!(
        kubectl(&format!("auth can-i watch nodes {as_agent}"))?.trim(),
        "yes"
    );
    Ok(())
}

/// A role that STS denies keeps the node with the previous tool.
pub fn failed_takeover() -> Result<()> {
    let cluster = Cluster::bare()?;
    let pods = workloads(&cluster)?;
    cluster.sts.trust(|call| call.role() != "billing");
    cluster.nodes[0].label(LABEL, Some("true"))?;
    cluster.helm(&[&format!("takeoverLabel={LABEL}")])?;
    let named = [
        "assumed-role/node/",
        "sts:AssumeRole",
        "role/billing",
        "request ID request-",
    ];
    eventually(60, || has(&agent::status()?["waitingFor"], &named))?;
    throughout(6, || {
        ensure!(agent::status()?["mode"] == "standby");
        fails(cluster.rolled_out(), &["not complete"]).and(served_by_old_agent(&pods[1]))
    })?;
    let events = || {
        anyhow::Ok(
            cluster
                .api
                .get("/api/v1/namespaces/kube-system/events")?
                .to_string(),
        )
    };
    eventually(20, || has(events()?, &named))?;

    cluster.sts.trust(|_| true);
    eventually(45, || cluster.rolled_out())?;
    assert_ne!(pods[1].gets("billing")?.session, SESSION);
    pods[0].tally()?.ensure_all("cart")?;
    pods[1].tally()?.ensure_all("billing")
}

/// What dashboards, alerts and probes of the old tools rely on.
pub fn profiles() -> Result<()> {
    let cluster = Cluster::start(&[
        "profile=kube2iam",
        "extraArgs.auto-discover-base-arn=true",
        "extraArgs.iam-role-key=example.com/role",
        "extraArgs.default-role=fallback",
        "extraArgs.iam-role-session-ttl=20m",
        "extraArgs.iptables=true",
        "extraArgs.host-interface=eni+",
    ])?;
    cluster.api.namespace("open", &[])?;
    let specs = [
        pod("open/renamed").annotate("example.com/role", "team/app"),
        pod("open/plain"),
        pod("open/cni").on_host_network(),
    ];
    let pods = cluster.run_all(specs)?;
    assert!(pods[0].gets("app")?.session.ends_with("-app"));
    assert_eq!(cluster.sts.calls("app")[0].get("DurationSeconds"), "2400");
    assert_eq!(
        pods[0]
            .get("/latest/meta-data/tags/instance/team")?
            .text()?,
        "shop"
    );
    assert!(!pods[0].leaks());
    pods[1].gets("fallback")?;
    pods[2].gets(NODE_ROLE)?;
    has(&agent::status()?["nodeRolePods"], &["open/cni"])?;
    has(
        agent::page(8181, "/healthz")?,
        &["instanceId", "192.0.2.10"],
    )?;
    has(
        agent::page(8181, "/metrics")?,
        &[
            "kube2iam_healthcheck_status 1",
            "kube2iam_iam_request_duration_seconds_count{code=\"Success\"",
        ],
    )?;
    assert_eq!(
        cluster
            .logs()
            .matches("--iptables no longer applies")
            .count(),
        1
    );

    cluster.upgrade(&[
        "profile=kiam",
        "acceptLoss={open}",
        "extraArgs={--port=3100,--allow-route-regexp=/instance-id,--role-base-arn-autodetect}",
    ])?;
    let rule = json!({annotation("permitted"): ".*role/app"});
    cluster.api.create(
        "/api/v1/namespaces",
        json!({"metadata": {"name": "kiam", "annotations": rule}}),
    )?;
    cluster.api.account("kiam", "default", json!({}))?;
    let pods = cluster.run_all([
        pod("kiam/app").role("app").annotate("session-name", "mine"),
        pod("kiam/other").role("other"),
    ])?;
    assert_eq!(pods[0].gets("app")?.session, "kiam-mine");
    assert_eq!(
        [
            pods[0].get("/latest/meta-data/instance-id")?.status,
            pods[0].get("/latest/meta-data/hostname")?.status
        ],
        [200, 404]
    );
    fails(pods[1].fetch(), &["500"])?;
    eventually(10, || {
        has(
            cluster.api.get("/api/v1/namespaces/kiam/events")?,
            &["KiamRoleForbidden"],
        )
    })?;
    assert_eq!(eventually(5, || agent::page(3100, "/ping"))?, "pong");
    has(
        agent::page(METRICS_PORT, "/metrics")?,
        &[
            "kiam_metadata_success_total{handler=\"credentials\"} 1",
            "kiam_sts_cacheSize",
        ],
    )
}

/// What a client can tell apart. Error bodies and keys differ by design.
fn gist(reply: Reply) -> String {
    match Credentials::read(&reply.body, Default::default()) {
        Ok(credentials) => format!("200 credentials of {}", credentials.role),
        Err(_) if reply.status == 200 => format!("200 {}", reply.body),
        Err(_) => reply.status.to_string(),
    }
}

/// The same pods ask a real kube2iam and then us.
pub fn same_as_kube2iam() -> Result<()> {
    let cluster = Cluster::bare()?;
    let _kube2iam = old_agent::start_kube2iam(
        "node1",
        "--namespace-restrictions --backoff-max-elapsed-time=100ms",
    )?;
    old_agent::dnat(true)?;
    cluster.api.namespace(
        "team",
        &[
            "app",
            "path/*",
            "denied",
            "arn:aws:iam::210987654321:role/*",
        ],
    )?;
    let other_account = "arn:aws:iam::210987654321:role/far";
    let roles = [
        "app",
        "path/deep",
        &format!("{BASE}app"),
        other_account,
        "forbidden",
        "denied",
        "",
    ];
    let specs = roles
        .iter()
        .enumerate()
        .map(|(index, role)| pod(&format!("team/pod{index}")).role(role));
    let pods = cluster.run_all(specs.chain([pod("team/plain")]))?;
    pods.iter()
        .try_for_each(|pod| cluster.address_of(pod).map(drop))?;
    let asked = ["", "app", "path/deep", "denied", "forbidden", other_account]
        .map(|role| format!("{ROLES}{role}"));
    let items = [
        "meta-data/iam/security-credentials",
        "meta-data/instance-id",
        "meta-data/tags/instance/team",
        "dynamic/instance-identity/document",
    ];
    let paths: Vec<_> = asked
        .into_iter()
        .chain(items.map(|item| format!("/latest/{item}")))
        .collect();
    let answers = || {
        let each = pods.iter().flat_map(|pod| {
            paths
                .iter()
                .map(move |path| Ok((format!("{} {path}", pod.title), gist(pod.get(path)?))))
        });
        each.collect::<Result<Vec<_>>>()
    };

    let theirs = answers()?;
    assert!(pods[0].leaks());
    cluster.upgrade(&[
        "profile=kube2iam",
        &format!("baseRoleArn={BASE}"),
        "extraArgs={--namespace-restrictions}",
    ])?;
    assert!(!pods[0].leaks());
    let differing: Vec<_> = theirs
        .iter()
        .zip(answers()?)
        .filter(|(theirs, ours)| **theirs != *ours)
        .collect();
    // The one difference that shows here: a pod with no role gets a 404, not an empty 200 or a 403.
    let listed = |((what, _), (_, ours)): &(&(String, String), (String, String))| {
        (what.starts_with("team/plain") || what.starts_with("team/pod6"))
            && what.contains("security-credentials")
            && ours == "404"
    };
    assert_eq!(
        differing
            .iter()
            .filter(|answer| !listed(answer))
            .collect::<Vec<_>>(),
        Vec::<&_>::new()
    );
    has(
        format!("{theirs:?}"),
        &[
            "credentials of app",
            "credentials of deep",
            "credentials of far",
            "\"500\"",
            "\"403\"",
        ],
    )
}
