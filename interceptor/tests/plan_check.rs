//! `interceptor plan` with files of values, as a check in CI.

use std::{fs, process::Command};

use anyhow::{Context, Result};

const MANIFESTS: &str = "
kind: Namespace
metadata: {name: bank, annotations: {iam.amazonaws.com/allowed-roles: '[\"ledger\"]'}}
---
kind: Pod
metadata: {name: ledger, namespace: bank, annotations: {iam.amazonaws.com/role: ledger}}
spec: {containers: [{name: app}]}
---
kind: Pod
metadata: {name: cart, namespace: shop, annotations: {iam.amazonaws.com/role: shop/cart}}
spec: {containers: [{name: app}]}
---
{kind: Pod, metadata: {name: web, namespace: shop}, spec: {containers: [{name: app}]}}";
const GOOD: &str = "rules: [{name: shop, match: {namespace: shop}, allow: ['shop/*']}]\n";

/// The exit status, and all that it said. The `files` are `0`, `1` and so on, and the manifests are `pods`.
fn plan(words: &str, files: &[&str]) -> Result<(i32, String)> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("pods"), MANIFESTS)?;
    for (index, text) in files.iter().enumerate() {
        fs::write(folder.path().join(index.to_string()), text)?;
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_interceptor"));
    command.current_dir(&folder).env("KUBECONFIG", "absent");
    let ran = command.arg("plan").args(words.split(' ')).output()?;
    let status = ran.status.code().context("it was killed")?;
    Ok((
        status,
        String::from_utf8([ran.stdout, ran.stderr].concat())?,
    ))
}

#[track_caller]
fn exits((status, said): (i32, String), wanted: i32, part: &str) {
    assert!(
        status == wanted && said.contains(part),
        "it exited with {status}, and said: {said}"
    );
}

#[test]
fn a_good_repository_passes() -> Result<()> {
    for flags in [
        "--check --values 0",
        "--rules 0",
        "--check --values 0 --base 0",
    ] {
        exits(
            plan(&format!("{flags} -f pods"), &[GOOD])?,
            0,
            "3 workloads: 0 would change",
        );
    }
    Ok(())
}

#[test]
fn a_refusal_is_a_finding_even_if_it_is_no_change() -> Result<()> {
    let strict = format!("{GOOD}namespaceAnnotations: false");
    for flags in [
        "--check --values 0",
        "--check --values 0 --base 0",
        "--values 0 --base 0",
    ] {
        exits(
            plan(&format!("{flags} -f pods"), &[&strict])?,
            1,
            "1 would not get what they ask for",
        );
    }
    let denying = |account| {
        format!(
            "{GOOD}suggested: {{rules: [{{name: cut, match: {{namespace: shop, serviceAccount: {account}}}, deny: true}}]}}"
        )
    };
    exits(
        plan("--check --values 0 -f pods", &[&denying("default")])?,
        1,
        " 1 would not get",
    );
    exits(
        plan("--check --values 0 -f pods", &[&denying("gone")])?,
        0,
        "matches no workload",
    );
    Ok(())
}

#[test]
fn no_file_of_rules_is_dropped_unsaid() -> Result<()> {
    let other = "rules: [{name: bank, match: {namespace: bank}, allow: [ledger]}]";
    exits(
        plan("--rules 0 --rules 1 -f pods", &[GOOD, other])?,
        0,
        "role/shop/cart",
    );
    exits(
        plan("--check --values 0 --values 1 -f pods", &[GOOD, other])?,
        1,
        "1 replaces the earlier rules",
    );
    exits(
        plan("--rules 0 -f pods", &[&format!("interceptor:\n  {GOOD}")])?,
        0,
        "role/shop/cart",
    );
    let aliased = format!("aws:\n  creds:\n    {GOOD}");
    exits(plan("--rules 0 -f pods", &[&aliased])?, 2, "--values-key");
    exits(
        plan("--values 0 --values-key aws.creds -f pods", &[&aliased])?,
        0,
        "role/shop/cart",
    );
    exits(
        plan("--values 0 --values-key aws.cred -f pods", &[&aliased])?,
        2,
        "no file has values under aws.cred",
    );
    Ok(())
}

#[test]
fn what_widens_access_is_a_finding_and_comes_first() -> Result<()> {
    let rule = |selector: &str, effect: &str| {
        format!("rules: [{{name: r, match: {{{selector}}}, {effect}}}]")
    };
    let in_shop = |effect| rule("namespace: shop", effect);
    let nothing = || "{}".to_owned();
    // Each is the narrower, the wider, and what is said.
    for (narrow, wide, said) in [
        (
            in_shop("allow: ['shop/a*']"),
            in_shop("allow: ['shop/*']"),
            "the role shop/*",
        ),
        (
            rule("namespace: shop, serviceAccount: a", "role: a"),
            rule("namespace: 's*'", "role: a"),
            "the role a",
        ),
        (
            rule("namespaceLabels: {a: b, c: d}", "role: a"),
            rule("namespaceLabels: {a: '*'}", "role: a"),
            "the role a",
        ),
        (
            nothing(),
            in_shop("nodeSecrets: [user-data]"),
            "the node's user-data",
        ),
        (
            in_shop("metadata: [meta-data/tags/a]"),
            in_shop("metadata: ['meta-data/tags/*']"),
            "meta-data/tags/*",
        ),
        (
            in_shop("deny: true"),
            rule("namespace: shop, serviceAccount: a", "deny: true"),
            "the denial of the rule r",
        ),
        (
            in_shop("role: a, session: {policyArns: ['arn:aws:iam::aws:policy/A']}"),
            in_shop("role: a"),
            "the session policy",
        ),
        (
            "exempt: [{namespace: a, serviceAccount: b}]".into(),
            "exempt: [{namespace: a}]".into(),
            "the node's role",
        ),
        (
            in_shop("allow: ['*']"),
            in_shop("allow: ['*'], role: admin"),
            "the role admin",
        ),
        (nothing(), "rbac: {create: false}".into(), "--rule-sources"),
        (nothing(), "enabled: false".into(), "enabled"),
        (
            "startupTaint: starting".into(),
            nothing(),
            "--startup-taint",
        ),
        (nothing(), "platform: eks".into(), "the node's role"),
        (nothing(), "defaultRole: a".into(), "the role a"),
        (nothing(), "audit: true".into(), "--audit"),
        (
            "namespaceAnnotations: false".into(),
            nothing(),
            "--namespace-annotations",
        ),
        ("requireImdsv2: true".into(), nothing(), "--require-imdsv2"),
        (
            nothing(),
            "extraArgs: [--allow-node-secret=user-data]".into(),
            "user-data",
        ),
        (
            nothing(),
            "extraArgs: {namespace-restrictions: false}".into(),
            "--namespace-restrictions",
        ),
    ] {
        let (status, text) = plan("--check --base 0 --values 1", &[&narrow, &wide])?;
        let first_part = text.split("\n\n").next().unwrap_or_default();
        assert!(
            status == 1 && first_part.starts_with("WIDENS ACCESS") && first_part.contains(said),
            "{wide}: {text}"
        );
        exits(
            plan("--check --base 1 --values 0", &[&narrow, &wide])?,
            0,
            "Nothing widens access",
        );
    }
    let elsewhere = in_shop("allow: ['arn:aws:iam::210987654321:role/a']");
    exits(
        plan(
            "--check --base 0 --values 1",
            &[&in_shop("allow: ['*']"), &elsewhere],
        )?,
        1,
        "210987654321",
    );
    exits(
        plan("--check --base 0 --values 1 -f pods", &["{}", GOOD])?,
        1,
        "shop/Pod/cart  it would get",
    );
    Ok(())
}

#[test]
fn a_rule_that_goes_or_moves_down_uncovers_the_next() -> Result<()> {
    let rule =
        |role: &str| format!("{{name: {role}, match: {{namespace: kube-system}}, role: {role}}}");
    let (low, admin) = (rule("low"), rule("admin"));
    let change = |shared: &str, before: &str, after: &str| {
        let files = [before, after].map(|rules| format!("{shared}\nrules: [{rules}]"));
        plan("--check --base 0 --values 1", &[&files[0], &files[1]])
    };
    let to_admin = "pods of the rule low may now get the role admin";
    exits(change("defaultRole: admin", &low, "")?, 1, to_admin);
    exits(
        change("platform: eks", &low, "")?,
        1,
        "may now get the node's role",
    );
    exits(change("", &format!("{low}, {admin}"), &admin)?, 1, to_admin);
    exits(
        change("", &format!("{low}, {admin}"), &format!("{admin}, {low}"))?,
        1,
        to_admin,
    );
    exits(
        change("", &format!("{low}, {admin}"), &low)?,
        0,
        "Nothing widens",
    );
    let elsewhere = low.replace("kube-system", "shop");
    exits(
        change("", &format!("{elsewhere}, {admin}"), &admin)?,
        0,
        "Nothing widens",
    );
    Ok(())
}

#[test]
fn what_cannot_be_shown_to_be_safe_does_not_pass() -> Result<()> {
    let words = "--check --base 0 --values 1";
    exits(plan(words, &["", GOOD])?, 2, "0 is empty");
    let tagging = "rules: [{name: a, match: {namespace: shop}, session: {tags: {access: read}}}]";
    exits(plan(words, &[tagging, "{}"])?, 1, "the session tag access");
    exits(
        plan(words, &["{}", "tolerations: []"])?,
        1,
        "tolerations changes",
    );
    let giving = format!(
        "{GOOD}suggested: {{rules: [{{name: web, match: {{namespace: shop}}, role: web}}]}}"
    );
    exits(
        plan(&format!("{words} -f pods"), &[&giving, GOOD])?,
        1,
        "it would lose",
    );
    Ok(())
}
