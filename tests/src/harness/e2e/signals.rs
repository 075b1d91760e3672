//! Metrics, alerts, the dashboard, Events and logs.

use std::fs;

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::{Dial, NODE_SECRET};
use serde_json::{Value, json};

use crate::{
    aws::SESSION_SECRET,
    process::{self, command, eventually, has, sh},
    stage,
    world::{
        self, FILES,
        agent::{self, METRICS_PORT},
        api::items,
        cluster::{Cluster, helm, kubectl, laptop},
        daemon,
        pod::pod,
    },
};

/// They say what happened, and hold no secret.
pub fn signals() -> Result<()> {
    let cluster = Cluster::start(&[
        "log.level=trace",
        "log.format=json",
        "exempt[0].namespace=default",
    ])?;
    cluster.api.namespace("strict", &["app"])?;
    let hostile = "admin\n{\"level\":\"ERROR\"}\x1b[2J";
    let specs = [
        pod("shop/app")
            .role("app")
            .annotate("external-id", "EXTERNAL-SECRET"),
        pod("strict/greedy").role("admin"),
        pod("shop/hostile").role(hostile),
        pod("default/exempt"),
    ];
    let pods = cluster.run_all(specs)?;
    let app = pods[0].gets("app")?;
    let token = pods[0].token()?;
    pods[0]
        .get_with(&token, "/latest/meta-data/hostname")?
        .text()?;
    pods.iter()
        .try_for_each(|pod| pod.keep_fetching(Dial::default(), 100))?;
    dashboard_has_data()?;
    alerts_link_to_their_rows()?;
    assert!(pods[1].tally()?.failed() > 5);

    has(
        kubectl("-n strict describe pod greedy")?,
        &["RoleRefused", "does not allow the role"],
    )?;
    assert_eq!(
        cluster
            .api
            .list("/api/v1/namespaces/strict/events?fieldSelector=reason%3DRoleRefused")?
            .len(),
        1
    );

    let logs = kubectl("-n kube-system logs ds/interceptor")?;
    let records: Vec<Value> = logs
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    assert!(
        records.iter().any(|record| record["level"] == "DEBUG")
            && records.iter().all(|record| record["level"] != "ERROR")
    );
    let audit = records
        .iter()
        .find(|record| record["access_key_id"] == app.key)
        .context("no audit record")?;
    let joined = [
        "pod_uid",
        "namespace",
        "service_account",
        "node",
        "role",
        "session_name",
    ]
    .map(|field| &audit[field]);
    assert_eq!(
        json!(joined),
        json!([
            pods[0].uid,
            "shop",
            "default",
            "node1",
            "arn:aws:iam::123456789012:role/app",
            "shop@default"
        ])
    );

    let outputs = [
        logs,
        agent::page(METRICS_PORT, "/metrics")?,
        kubectl("get events -A -o json")?,
        process::run(&mut laptop("status -o json"))?,
        process::run(&mut laptop("explain shop/app -o json"))?,
        process::run(&mut laptop("explain shop/hostile"))?,
    ];
    for secret in [
        SESSION_SECRET,
        NODE_SECRET,
        "EXTERNAL-SECRET",
        &token,
        "token-of-the-real-service",
        "eyJhbGci",
        "\x1b",
    ] {
        ensure!(
            !outputs.iter().any(|output| output.contains(secret)),
            "{secret:?} was printed"
        );
    }
    Ok(())
}

/// Runs every query of the dashboard, and the alerts, on a real Prometheus.
fn dashboard_has_data() -> Result<()> {
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [stage::checkout("deploy/chart/files/alerts.yaml")],
        "scrape_configs": [{"job_name": "agent", "static_configs": [{"targets": [format!("127.0.0.1:{METRICS_PORT}")]}]}],
    });
    let config = world::write("prometheus.yaml", config)?;
    let _prometheus = daemon(
        "prometheus",
        &mut command(&format!(
            "prometheus --config.file={config} --storage.tsdb.path={FILES}/tsdb"
        )),
    )?;
    let answers = |query: &str| {
        let mut curl =
            command("curl --silent --fail http://127.0.0.1:9090/api/v1/query --data-urlencode");
        let answer: Value =
            serde_json::from_str(&process::run(curl.arg(format!("query={query}")))?)?;
        ensure!(
            items(&answer["data"]["result"])
                .iter()
                .any(|series| series["value"][1] != "NaN"),
            "{query} has no data"
        );
        Ok(())
    };
    let dashboard: Value = serde_json::from_str(&fs::read_to_string(stage::checkout(
        "deploy/chart/files/dashboard.json",
    ))?)?;
    let targets = items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]));
    let queries: Vec<_> = targets
        .filter_map(|target| Some(target["expr"].as_str()?.replace("$__rate_interval", "30s")))
        .collect();
    assert!(queries.len() > 10);
    queries
        .iter()
        .try_for_each(|query| eventually(40, || answers(query)))?;
    eventually(20, || answers(r#"ALERTS{alertname="InterceptorRefusals"}"#))?;
    has(
        sh(
            "curl --silent http://127.0.0.1:9090/api/v1/query --data-urlencode 'query=ALERTS{alertname!=\"InterceptorRefusals\"}'",
        )?,
        &[r#""result":[]"#],
    )
}

/// Each alert links to a row of the manual that names it.
fn alerts_link_to_their_rows() -> Result<()> {
    let rendered = helm(&format!(
        "template {} --set metrics.rules=true,metrics.manualUrl=https://example.com/manual/",
        stage::checkout("deploy/chart").display()
    ))?;
    let failures = fs::read_to_string(stage::checkout("docs/failures.md"))?;
    let alerts: Vec<_> = rendered.split("- alert: ").skip(1).collect();
    assert!(alerts.len() > 10);
    for alert in alerts {
        let name = alert.lines().next().unwrap_or_default();
        let (_, link) = alert
            .split_once("runbook_url: https://example.com/manual/failures.md#")
            .context(name.to_owned())?;
        let anchor = format!(r#"<a id="{}">"#, link.lines().next().unwrap_or_default());
        has(
            failures
                .lines()
                .find(|row| row.contains(&anchor))
                .context(anchor)?,
            &[name],
        )?;
    }
    Ok(())
}
