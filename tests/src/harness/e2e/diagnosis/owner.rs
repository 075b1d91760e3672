//! What a pod's owner can learn with no right outside their namespace.

use std::fs;

use anyhow::{Result, ensure};
use interceptor_tests::client::{Dial, NODE_SECRET, TOKEN, request};
use serde_json::{Value, json};

use super::deeds::TEAM_TAG;
use crate::{
    aws::SESSION_SECRET,
    process::{self, eventually, fails, has},
    world::{
        FILES, KUBECONFIG, agent,
        api::text,
        cluster::{Cluster, kubectl, laptop},
        daemon, log_of,
        pod::{Pod, pod},
    },
};

const EXPLAIN: &str = "/interceptor/explain";

/// From inside the pod, from its Events, and with the command.
pub fn without_privilege() -> Result<()> {
    let values = "requireImdsv2=true,containerRoles=true,extraArgs.pod-rate=50";
    let cluster = Cluster::start(&[values])?;
    cluster.api.namespace("other", &["app"])?;
    let mixed = pod("shop/mixed").role("app").container("worker");
    let pods = cluster.run_all([
        mixed.annotate("container-roles", "worker: denied-worker"),
        pod("shop/fine").role("app").annotate("rol", "app"),
        pod("other/greedy").role("admin"),
    ])?;
    from_inside(&pods[0])?;
    from_namespace(&cluster, &pods[1])?;
    role_as_label(&cluster)?;
    events_of_crawlers(&cluster, &pods[2])?;
    tail_of_namespace(&pods[1], &pods[2])?;

    let flood = format!(
        "for call in $(seq 1000); do echo url=169.254.169.254{EXPLAIN}; done | curl --silent --config -"
    );
    has(pods[1].sh(&flood)?, &["more than 50 requests a second"])?;
    cluster.upgrade(&[values, "podExplain=false"])?;
    assert_eq!(pods[0].get_with(&pods[0].token()?, EXPLAIN)?.status, 404);
    Ok(())
}

fn own_diagnosis(container: &Pod) -> Result<Value> {
    let token = container.token()?;
    let asked = request(
        "GET",
        EXPLAIN,
        &[(TOKEN, &token), ("Accept", "application/json")],
    );
    Ok(serde_json::from_str(
        &container.send(Dial::default(), asked)?.text()?,
    )?)
}

fn from_inside(app: &Pod) -> Result<()> {
    let worker = app.container("worker").running()?;
    assert_eq!(app.get(EXPLAIN)?.status, 401);
    assert_eq!(own_diagnosis(app)?["code"], "never_called");
    app.gets("app")?;
    fails(worker.fetch(), &["403"])?;
    assert_eq!(worker.get_with(&worker.token()?, TEAM_TAG)?.status, 404);

    let of_app = own_diagnosis(app)?;
    assert_eq!(
        [&of_app["verdict"], &of_app["blockedPaths"]],
        [&json!("fine"), &json!([])]
    );
    let of_worker = own_diagnosis(&worker)?;
    assert_eq!(
        [&of_worker["code"], &of_worker["blockedPaths"]],
        [&json!("sts_denied"), &json!([TEAM_TAG])]
    );
    let as_text = worker.get_with(&worker.token()?, EXPLAIN)?.text()?;
    has(
        &as_text,
        &["verdict  sts_refused", "role/denied-worker", "fix "],
    )?;

    ensure!(!of_app.to_string().contains("worker"), "{of_app}");
    for hidden in [
        "role/app",
        "role/node",
        "i-0123",
        "ASIA",
        SESSION_SECRET,
        NODE_SECRET,
    ] {
        ensure!(
            !format!("{of_worker}{as_text}").contains(hidden),
            "{hidden} is in {of_worker}"
        );
    }
    Ok(())
}

fn from_namespace(cluster: &Cluster, fine: &Pod) -> Result<()> {
    cluster.api.account("shop", "reader", json!({}))?;
    kubectl("-n shop create role reader --verb=get,list --resource=pods,events")?;
    kubectl("-n shop create rolebinding reader --role=reader --serviceaccount=shop:reader")?;
    let kubeconfig = format!("{FILES}/reader-kubeconfig");
    fs::copy(KUBECONFIG, &kubeconfig)?;
    let token = kubectl("-n shop create token reader")?;
    kubectl(&format!(
        "--kubeconfig={kubeconfig} config set-credentials reader --token={token}"
    ))?;
    kubectl(&format!(
        "--kubeconfig={kubeconfig} config set-context --current --user=reader --namespace=shop"
    ))?;
    let explain = |target: &str| laptop(&format!("explain {target} --kubeconfig={kubeconfig}"));

    let denied = cluster.run(pod("shop/denied").role("denied").fetching_first())?;
    fails(denied.first(), &["403"])?;
    let explained = eventually(10, || {
        let explained = agent::json(&mut explain("pod/denied"))?;
        ensure!(explained["code"] == "sts_denied", "{explained}");
        Ok(explained)
    })?;
    has(&explained["fix"], &["trust policy"])?;
    has(
        &explained["notKnown"],
        &["only the agent has", "forbidden", "its namespace allows"],
    )?;

    fine.gets("app")?;
    has(
        process::run(&mut explain("fine"))?,
        &[
            "It is not known",
            "NOT KNOWN FROM HERE",
            "misspelling",
            EXPLAIN,
        ],
    )?;
    fails(process::run(&mut explain("other/greedy")), &["forbidden"])
}

/// The agent keeps no such label, so only the pod's object shows the slip.
fn role_as_label(cluster: &Cluster) -> Result<()> {
    const SLIP: &str = "iam.amazonaws.com/role is a label";
    let labels = json!({"iam.amazonaws.com/role": "app"});
    let labelled = |name| pod(name).with("metadata.labels", labels.clone());
    cluster.run_all([labelled("shop/labelled"), labelled("shop/both").role("app")])?;
    has(process::run(&mut laptop("explain shop/labelled"))?, &[SLIP])?;
    let of_both = process::run(&mut laptop("explain shop/both"))?;
    ensure!(!of_both.contains(SLIP), "{of_both}");
    Ok(())
}

/// Many pods that read blocked paths take no Event from another namespace.
fn events_of_crawlers(cluster: &Cluster, greedy: &Pod) -> Result<()> {
    let crawl = |pod: &Pod| pod.get_with(&pod.token()?, TEAM_TAG).map(drop);
    let crawlers = cluster.run_all((0..14).map(|index| pod(&format!("shop/crawler{index}"))))?;
    crawlers.iter().try_for_each(crawl)?;
    crawl(greedy)?;
    fails(greedy.fetch(), &["403"])?;
    let messages = |namespace: &str, reason: &str| {
        let events = cluster.api.list(&format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=reason%3D{reason}"
        ))?;
        anyhow::Ok(Vec::from_iter(
            events.iter().map(|event| text(&event["message"])),
        ))
    };
    eventually(10, || {
        has(
            messages("other", "MetadataBlocked")?.concat(),
            &[TEAM_TAG, "Fix: add this to the chart's `rules`"],
        )?;
        has(
            messages("other", "RoleRefused")?.concat(),
            &["does not allow", "Fix: add the role"],
        )
    })?;
    let of_crawlers = messages("shop", "MetadataBlocked")?.len();
    ensure!(
        (1..crawlers.len()).contains(&of_crawlers),
        "they have {of_crawlers} Events"
    );
    Ok(())
}

fn tail_of_namespace(inside: &Pod, outside: &Pod) -> Result<()> {
    let _tail = daemon("tail", &mut laptop("tail -n shop"))?;
    let lines = eventually(15, || {
        outside.token()?;
        inside.token()?;
        let lines = fs::read_to_string(log_of("tail"))?;
        ensure!(lines.matches(&inside.title).count() > 1, "{lines}");
        Ok(lines)
    })?;
    ensure!(!lines.contains(&outside.title), "{lines}");
    Ok(())
}
