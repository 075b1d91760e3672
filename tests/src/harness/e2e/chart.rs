//! From a values file, through the chart, to the settings that each daemon runs with.

use anyhow::Result;

use serde_json::json;

use crate::{
    process::{self, command, fails, has},
    stage,
    world::{
        self, agent,
        cluster::{Cluster, helm, kubectl, laptop},
    },
};

const VALUES: &str = "
server: {enabled: true}
session: {tags: [namespace, pod-uid]}
extraArgs:
  sts-rate: 1000000
  host-cgroup: [/one, /two]
  namespace-restrictions: false
  role-chaining:
";

/// Lists, numbers and switches in `extraArgs` arrive as they were meant.
pub fn values() -> Result<()> {
    let values = world::write("values.yaml", VALUES)?;
    let settings = |daemon: &str| {
        let mut helm = command(&format!(
            "helm template --values {values} --show-only templates/{daemon}.yaml"
        ));
        let rendered = process::run(helm.arg(stage::checkout("deploy/chart")))?;
        let items = rendered
            .lines()
            .filter_map(|line| line.trim().strip_prefix("- "));
        let flags = items
            .map(|item| item.trim_matches('"'))
            .filter(|item| item.starts_with("--"));
        process::run(agent::cli(&format!("{daemon} --check-config")).args(flags))
    };
    let shared = [
        "sts-rate: 1000000",
        "pod-uid",
        "namespace-restrictions: false",
        "role-chaining: true",
    ];
    has(settings("server")?, &shared)?;
    has(
        settings("agent")?,
        &[&shared[..], &["- /one", "- /two"]].concat(),
    )
}

/// An empty value would mean "every account", "every label" or "every namespace".
pub fn empty_exemptions() -> Result<()> {
    for entry in [
        r#"{namespace: x, serviceAccount: ""}"#,
        "{namespace: x, serviceAccount: null}",
        "{namespace: x, labels: {}}",
        r#"{static: true, namespace: ""}"#,
        "{static: false}",
        r#"{namespace: "a,b"}"#,
    ] {
        let values = world::write("values.yaml", format!("exempt: [{entry}]"))?;
        for flags in ["", "--skip-schema-validation"] {
            let mut helm = command(&format!("helm template {flags} --values {values}"));
            process::fails(
                process::run(helm.arg(stage::checkout("deploy/chart"))),
                &["exempt"],
            )?;
        }
    }
    Ok(())
}

/// As a subchart with other names, it runs, skips the nodes that it cannot run on, and is found by the commands.
pub fn subchart() -> Result<()> {
    let cluster = Cluster::bare()?;
    let fargate = json!({"kubernetes.io/os": "linux", "eks.amazonaws.com/compute-type": "fargate"});
    cluster.api.create(
        "/api/v1/nodes",
        json!({"metadata": {"name": "fargate", "labels": fargate}}),
    )?;
    let dependency =
        json!({"name": "interceptor", "version": "*", "condition": "interceptor.enabled"});
    world::write(
        "parent/Chart.yaml",
        json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}),
    )?;
    let parent = format!("{}/parent", world::FILES);
    process::sh(&format!(
        "mkdir {parent}/charts; cp -r {} {parent}/charts/interceptor",
        stage::checkout("deploy/chart").display()
    ))?;
    let on_linux = json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_linux]}}});
    let ours = json!({
        "enabled": true, "fullnameOverride": "credentials", "affinity": affinity, "platform": "kops",
        "commonLabels": {"team": "platform", "app.kubernetes.io/name": "other"},
        "image": {"repository": "local/interceptor", "tag": "test", "pullPolicy": "Never"},
    });
    world::write(
        "parent/values.yaml",
        json!({"global": {"region": "anywhere"}, "interceptor": ours}),
    )?;
    helm(&format!("install base {parent}"))?;
    kubectl("-n kube-system rollout status ds/credentials --timeout=90s")?;
    assert_eq!(
        kubectl("-n kube-system get ds,pods -l team=platform -o name")?
            .lines()
            .count(),
        2
    );
    assert_eq!(agent::json(&mut laptop("status"))?[0]["mode"], "active");
    has(helm("test base")?, &["Succeeded"])?;
    process::run(&mut agent::cli("detach"))?;
    fails(helm("test base"), &["Failed"])?;

    let digest = format!("sha256:{}", "0".repeat(64));
    let values = format!(
        "interceptor.image.digest={digest},interceptor.server.enabled=true,interceptor.server.affinity.podAntiAffinity.mark=x"
    );
    has(
        helm(&format!("template {parent} --set {values}"))?,
        &[&format!("interceptor:test@{digest}"), "mark: x"],
    )
}
