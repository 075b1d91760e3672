//! `plan --values` reads what Helm would install.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::{
    process::{self, attempt, command},
    stage,
    world::{self, FILES, agent},
};

const SEEDS: u64 = 30;
const POD: &str =
    "{kind: Pod, metadata: {name: app, namespace: shop}, spec: {containers: [{name: app}]}}";

/// What each value can be. Null takes the chart's default away.
fn choices() -> Value {
    let rule = |name: &str| json!({"name": name, "match": {"namespace": name}, "role": name});
    json!({
        "audit": [true, false, null],
        "platform": ["eks", "kops", ""],
        "profile": ["kube2iam", "kiam", "default", null],
        "baseRoleArn": ["arn:aws:iam::123456789012:role/", "arn:aws:iam::210987654321:role/apps/"],
        "defaultRole": ["fallback", ""],
        "clusterName": ["prod", null],
        "requireImdsv2": [true, false, null],
        "wire": [false, true, null],
        "podExplain": [false, null],
        "exempt": [[{"namespace": "net", "serviceAccount": "cni"}], [{"static": true}, {"namespace": "a", "labels": {"z": "1", "app": "b"}}], [], null],
        "rules": [[rule("shop")], [rule("bank"), rule("web")], null],
        "suggested": [{"rules": [rule("batch")]}, {"exempt": [{"namespace": "logs"}]}, null],
        "namespaceAnnotations": [false, true, null],
        "session": [{"duration": "15m", "name": "{pod}"}, {"tags": ["namespace", "pod-uid"], "policies": true}, {"sourceIdentity": "{namespace}", "name": null}],
        "roleChaining": [true, false],
        "containerRoles": [true, null],
        "sts": [{"region": "eu-west-1", "proxy": "http://proxy:3128"}, {"endpoint": "https://sts.example.com"}],
        "credentials": [{"secret": "aws"}, null],
        "apiServer": ["https://api.example.com"],
        "watchPeriod": ["30s"],
        "startupSpread": ["1m", null],
        "takeoverLabel": ["interceptor", ""],
        "startupTaint": ["starting"],
        "listenerPort": [61170, null],
        "log": [{"level": "debug"}, {"format": "json"}],
        "rbac": [{"create": false}, {"ruleSources": true}],
        "metrics": [{"port": 9000}],
        "extraArgs": [["--sts-rate=5", "--allow-metadata", "meta-data/tags*"], {"sts-rate": 1_000_000, "host-cgroup": ["/a", "/b"]}, {"namespace-restrictions": false, "session-policies": "", "sts-rate": 7}, null],
        "server": [{"enabled": true, "webIdentity": true}, {"enabled": true, "assumeRoleArn": "hub", "port": 9611, "tlsSecret": "tls"}, {"enabled": true, "extraArgs": ["--session-duration=20m"], "metricsPort": 9001}, {"enabled": false, "webIdentity": false}],
    })
}

/// Against the rendered chart, `plan` must find nothing that differs: no setting, no rule and no role.
pub fn as_helm_reads_them() -> Result<()> {
    let chart = stage::checkout("deploy/chart").display().to_string();
    let parent = format!("{FILES}/parent");
    let dependency = json!({"name": "interceptor", "version": "*"});
    world::write(
        "parent/Chart.yaml",
        json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}),
    )?;
    fs::create_dir_all(format!("{parent}/charts"))?;
    symlink(&chart, format!("{parent}/charts/interceptor"))?;

    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let is_subchart = seed % 3 == 0;
        let mut file = || match some_values(&mut random) {
            values if is_subchart => {
                json!({"interceptor": values, "other": {"audit": 1}}).to_string()
            }
            values => values.to_string(),
        };
        agree(
            if is_subchart { &parent } else { &chart },
            &[file(), file(), file()],
        )?;
    }
    for as_typed in [
        "namespaceAnnotations: no\nroleChaining: Yes",
        "\u{feff}platform: eks\r\n---\r\nwire: off\r\n",
        "platform: eks\nplatform: kops",
        "podLabels: &labels {app: cni}\nexempt: [{namespace: net, labels: {<<: *labels}}]",
        "offEc2: true\nsts: {region: eu-west-1}",
        "# Nothing is set.",
    ] {
        agree(&chart, &[as_typed.into()])?;
    }
    for invalid in [
        "namespaceAnnotation: false",
        "server: {webidentity: true}",
        "server: {webIdentity: true}",
        "namespaceAnnotations: 'false'",
        "audit: 'no'",
        "platform: gke",
        "offEc2: true",
        "credentials: {secret: a, file: /b/c}",
        "rules: {}",
        "exempt: [{namespace: a, serviceAccount: ''}]",
        "exempt: [{serviceAccount: a}]",
        "exempt: [{namespace: 'a,b'}]",
    ] {
        let flag = format!("--values {}", world::write("invalid.yaml", invalid)?);
        let by_helm = attempt(&mut command(&format!("helm template {chart} {flag}")))?;
        let planned = attempt(&mut agent::cli(&format!(
            "plan {flag} -f {}",
            world::write("pod.yaml", POD)?
        )))?;
        assert_eq!(
            (by_helm.code, planned.code),
            (1, 2),
            "{invalid}: {}",
            planned.out
        );
    }
    Ok(())
}

fn some_values(random: &mut fastrand::Rng) -> Value {
    let all = choices();
    let choose = |(key, choices): (&String, &Value)| {
        let value = random.choice(choices.as_array()?)?;
        (random.u8(..3) == 0).then(|| (key.clone(), value.clone()))
    };
    Map::from_iter(all.as_object().into_iter().flatten().filter_map(choose)).into()
}

fn agree(chart: &str, files: &[String]) -> Result<()> {
    let mut flags = String::new();
    for (index, text) in files.iter().enumerate() {
        flags += &format!(
            " --values {}",
            world::write(&format!("{index}.yaml"), text)?
        );
    }
    let rendered = process::run(&mut command(&format!(
        "helm template interceptor {chart} -n guard {flags}"
    )))?;
    let manifests = world::write("rendered.yaml", format!("{rendered}\n---\n{POD}"))?;
    let ran = attempt(&mut agent::cli(&format!(
        "plan -o json -f {manifests} {flags}"
    )))?;
    let rows: Vec<Value> = serde_json::from_str(&ran.out).unwrap_or_default();
    let differing: Vec<_> = rows.iter().filter(|row| row["differs"] == true).collect();
    let is_compared = rows
        .iter()
        .any(|row| row["workload"] == "Pod/app" && row["today"] != "unknown");
    ensure!(
        is_compared && differing.is_empty(),
        "{files:#?} gave {differing:#?} {}",
        ran.errors
    );
    Ok(())
}
