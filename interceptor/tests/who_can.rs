//! `interceptor who-can` on manifest files, as an auditor runs it.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

/// The plain manifests have the agent, and an empty ConfigMap of rules.
const RELEASE: &str = include_str!("../../deploy/interceptor.yaml");
const CLUSTER: &str = r#"
kind: ConfigMap
metadata: {name: team, namespace: kube-system, labels: {interceptor/rules: interceptor}}
data:
  rules.yaml: |
    - {name: own, match: {namespace: "*"}, allow: ["own/{namespace}/{service-account}"]}
    - {name: teams, match: {namespaceLabels: {team: "*"}}, allow: ["team/{namespace-label:team}/*"]}
    - {name: batch, match: {namespace: shop, serviceAccount: "job-*", podLabels: {tier: batch}}, role: reports}
    - {name: open, match: {namespace: bank}, allow: ["ledger*"]}
    - {name: incident, match: {namespace: denied}, deny: true}
    - {name: cni, match: {namespace: net, serviceAccount: cni}, exempt: true}
---
kind: ConfigMap
metadata: {name: forged, namespace: shop, labels: {interceptor/rules: interceptor}}
data: {rules.yaml: '[{name: all, match: {namespace: shop}, allow: ["*"]}]'}
---
kind: Namespace
metadata: {name: shop, labels: {team: pay}}
---
kind: Namespace
metadata: {name: wide, annotations: {iam.amazonaws.com/allowed-roles: '["*"]'}}
---
kind: Namespace
metadata: {name: denied, annotations: {iam.amazonaws.com/allowed-roles: '["*"]'}}
"#;
const WIDE: &str = "wide * [] the namespace's iam.amazonaws.com/allowed-roles";

fn arn(name: &str) -> String {
    format!("arn:aws:iam::123456789012:role/{name}")
}

/// Each way, as `NAMESPACE ACCOUNT [NEEDS] BY`, with these `flags` added to the agent's.
fn ways(question: &str, flags: &str) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let flags = String::from_iter(
        flags
            .split_whitespace()
            .map(|flag| format!("            - {flag}\n")),
    );
    let release = RELEASE.replace(
        "            - agent\n",
        &format!("            - agent\n{flags}"),
    );
    fs::write(
        folder.path().join("all.yaml"),
        format!("{release}\n---{CLUSTER}"),
    )?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_interceptor"));
    let ran = command
        .args(["who-can", question, "-o", "json", "-f"])
        .arg(folder.path())
        .output()?;
    let answer: Value = serde_json::from_slice(&ran.stdout).with_context(|| format!("{ran:?}"))?;
    let line = |way: &Value| {
        let spelling = way
            .get("spelling")
            .map(|role| format!(", as {role}"))
            .unwrap_or_default();
        format!(
            "{} {} {} {}{spelling}",
            way["namespace"], way["serviceAccount"], way["needs"], way["by"]
        )
        .replace('"', "")
    };
    Ok(answer["ways"]
        .as_array()
        .context("no ways")?
        .iter()
        .map(line)
        .collect())
}

#[test]
fn it_finds_the_accounts_and_labels_that_a_tenant_could_make() -> Result<()> {
    assert_eq!(
        ways(&arn("reports"), "")?,
        [
            "shop job-* [the label tier=batch] the rule team/batch",
            WIDE
        ]
    );
    assert_eq!(
        ways("team/pay/admin", "")?,
        ["shop * [] the rule team/teams", WIDE]
    );
    assert_eq!(
        ways("own/shop/not-made-yet", "")?,
        ["shop not-made-yet [] the rule team/own", WIDE]
    );
    let of_new_namespace = "arn:aws:iam::123456789012:role/own/new/app";
    assert_eq!(
        ways(of_new_namespace, "")?,
        ["new app [] the rule team/own", WIDE]
    );
    Ok(())
}

#[test]
fn it_goes_by_the_agents_own_flags() -> Result<()> {
    assert_eq!(ways(&arn("admin"), "")?, [WIDE]);
    assert_eq!(
        ways(&arn("admin"), "--namespace-annotations=false")?,
        [""; 0]
    );
    let everyone = ["*", "shop", "wide"].map(|name| format!("{name} * [] --default-role"));
    assert_eq!(ways(&arn("admin"), "--default-role=admin")?, everyone);
    assert_eq!(
        ways(&arn("admin"), "--discover-default-role")?,
        [
            WIDE,
            "* * [] --discover-default-role, if this is the node's role"
        ]
    );
    Ok(())
}

#[test]
fn every_way_to_the_nodes_role_is_listed() -> Result<()> {
    let found = ways(
        "--node-role",
        "--platform=kops --audit --exempt-unannotated-host-network",
    )?;
    for wanted in [
        "* * [] --audit",
        "* * [hostNetwork] --exempt-unannotated-host-network",
        "kube-system * [a static pod] --platform=kops",
        "kube-system kops-controller [] --platform=kops",
        "kube-system interceptor-server [] --exempt namespace=kube-system",
        "net cni [] the rule team/cni",
        WIDE,
    ] {
        assert!(
            found.iter().any(|way| way.starts_with(wanted)),
            "{wanted} is not in {found:#?}"
        );
    }
    assert!(!found.iter().any(|way| way.starts_with("denied")));
    Ok(())
}

#[test]
fn a_name_alone_is_found_under_any_path_and_in_any_case() -> Result<()> {
    let by_template = "the rule team/own, as own";
    assert_eq!(
        ways("api", "")?,
        [
            &format!("* api [] {by_template}/*/api"),
            "bank * [] the rule team/open, as ledger*/api",
            "shop * [] the rule team/teams, as team/pay/api",
            &format!("shop api [] {by_template}/shop/api"),
            WIDE,
            &format!("wide api [] {by_template}/wide/api"),
        ]
    );
    let found = ways("Reports", "")?;
    let by_rule = "shop job-* [the label tier=batch] the rule team/batch, as reports";
    assert!(found.contains(&by_rule.into()), "{found:#?}");
    Ok(())
}
