//! `interceptor plan` on manifest files, as an operator's CI runs it.

use std::{fs, process::Command};

use anyhow::Result;
use serde_json::Value;

const WORKLOADS: &str = include_str!("../fixtures/workloads.yaml");
const BASE: &str = "arn:aws:iam::123456789012:role/";

/// The exit status, the output and the errors.
fn plan(manifests: impl AsRef<[u8]>, flags: &str) -> Result<(i32, String, String)> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("all.yaml"), manifests)?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_interceptor"));
    let ran = command
        .args(["plan", "--base-role-arn", BASE, "-f"])
        .arg(folder.path())
        .args(flags.split(' '))
        .output()?;
    Ok((
        ran.status.code().unwrap_or(-1),
        String::from_utf8(ran.stdout)?,
        String::from_utf8(ran.stderr)?,
    ))
}

#[test]
fn differences_come_first_and_each_trap_is_flagged() -> Result<()> {
    let (status, json, _) = plan(WORKLOADS, "--from kube2iam -o json")?;
    let rows: Vec<Value> = serde_json::from_str(&json)?;
    let cart = format!("{BASE}cart");
    let report = format!("{BASE}report");
    let admin = format!("{BASE}admin");
    let expected = [
        (
            "DaemonSet/cni",
            "the node's role",
            "none",
            "loses the node's role",
        ),
        ("Pod/unlisted", &admin, "none", "does not allow the role"),
        (
            "CronJob/fenced",
            &report,
            &report,
            "the NetworkPolicy no-metadata",
        ),
        ("Deployment/cart", &cart, &cart, "session's name changes"),
        (
            "Deployment/misplaced",
            "none",
            "none",
            "not on its pod template",
        ),
        ("Pod/sandboxed", &cart, &cart, "session's name changes"),
        (
            "StatefulSet/misspelt",
            "none",
            "none",
            "misspelling of iam.amazonaws.com/role",
        ),
    ];
    assert_eq!((status, rows.len()), (1, expected.len()));
    for (row, (workload, today, planned, note)) in rows.iter().zip(expected) {
        assert_eq!(
            [&row["workload"], &row["today"], &row["planned"]],
            [workload, today, planned]
        );
        assert!(row.to_string().contains(note), "{row}");
    }
    Ok(())
}

#[test]
fn a_sandbox_loses_only_what_the_wire_refuses() -> Result<()> {
    let sandbox = "{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: shop}, spec: {runtimeClassName: kata, containers: [{name: app}]}}";
    let (_, text, _) = plan(sandbox, "--from kube2iam --exempt namespace=shop")?;
    assert!(text.contains("never given to a sandbox"), "{text}");
    Ok(())
}

#[test]
fn the_same_profile_changes_nothing() -> Result<()> {
    let plain: Vec<_> = WORKLOADS.split("---\n").take(3).collect();
    let (status, text, _) = plan(
        plain.join("---\n"),
        "--profile kube2iam --namespace-restrictions --iptables",
    )?;
    assert_eq!(
        (status, text.lines().last()),
        (0, Some("1 workloads: 0 would change, 0 with warnings"))
    );
    Ok(())
}

#[test]
fn manifests_read_the_same_however_they_were_saved() -> Result<()> {
    let clean = plan(WORKLOADS, "--from kiam")?;
    let windows = format!("\u{feff}{}", WORKLOADS.replace('\n', "\r\n"));
    assert_eq!(plan(&windows, "--from kiam")?, clean);
    assert_eq!(
        plan(
            windows
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
            "--from kiam"
        )?,
        clean
    );
    Ok(())
}

#[test]
fn a_broken_or_empty_file_is_an_error_that_names_it() -> Result<()> {
    let policy = format!(
        "{WORKLOADS}---\n{{kind: NetworkPolicy, metadata: {{name: odd}}, spec: {{egress: all}}}}"
    );
    for (manifests, cause) in [
        ("kind: [Pod", "all.yaml"),
        ("# nothing\n", "there is no workload"),
        (&policy, "NetworkPolicy/odd"),
    ] {
        let (status, _, errors) = plan(manifests, "--from kiam")?;
        assert!(status == 2 && errors.contains(cause), "{errors}");
    }
    Ok(())
}

#[test]
fn a_plan_that_cannot_be_written_does_not_pass() -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_interceptor"));
    command.args([
        "plan",
        "--base-role-arn",
        BASE,
        "-f",
        "fixtures/workloads.yaml",
    ]);
    let ran = command.stdout(fs::File::create("/dev/full")?).output()?;
    assert_eq!(ran.status.code(), Some(2));
    assert!(String::from_utf8(ran.stderr)?.contains("No space left"));
    Ok(())
}

#[test]
fn a_setting_that_overrides_another_is_named() -> Result<()> {
    let (_, text, _) = plan(WORKLOADS, "--exempt namespace=shop")?;
    assert!(
        text.contains("--exempt namespace=shop overrides the pod's own iam.amazonaws.com/role"),
        "{text}"
    );
    let (_, _, errors) = plan(WORKLOADS, "--discover-default-role")?;
    assert!(
        errors.contains("--discover-default-role replaces the base ARN"),
        "{errors}"
    );
    Ok(())
}

#[test]
fn a_change_of_rules_is_compared_with_those_in_force() -> Result<()> {
    let manifests = "
kind: ConfigMap
metadata: {name: interceptor-rules, namespace: kube-system, labels: {app.kubernetes.io/component: rules}}
data: {rules.yaml: '[{name: old, match: {namespace: shop}, role: old}]'}
---
{kind: Pod, metadata: {name: cart, namespace: shop}, spec: {hostNetwork: true, containers: [{name: app}]}}";
    let folder = tempfile::tempdir()?;
    let against = |rules: &[u8]| {
        let file = folder.path().join("rules.yaml");
        fs::write(&file, rules)?;
        plan(manifests, &format!("--rules {}", file.display()))
    };
    let same = format!(
        "image: {{}}\n{}rules:\n- {{name: renamed, match: {{namespace: shop}}, role: old}}",
        "# A comment.\n".repeat(50)
    );
    let as_windows_saves_it = format!("\u{feff}{}", same.replace('\n', "\r\n"));
    assert_eq!(against(as_windows_saves_it.as_bytes())?.0, 0);

    let (status, out, errors) = against(
        b"
- {name: new, match: {namespace: shop}, role: new, session: {duration: 15m}}
- {name: second, match: {namespace: 's*'}, role: other}
- {name: idle, match: {namespace: gone}, deny: true}",
    )?;
    assert_eq!(status, 1);
    for part in [
        "role/old",
        "role/new",
        "it matches the rules new, second",
        "duration would change",
    ] {
        assert!(out.contains(part), "{part} is not in {out}");
    }
    assert!(
        errors.contains("second is shadowed by the rule new")
            && errors.contains("idle matches no workload"),
        "{errors}"
    );

    let (status, _, errors) = against(b"- {name: slip, match: {namespace: shop}, rolle: a}")?;
    assert!(
        status == 2 && errors.contains("rules.yaml") && errors.contains("`rolle`"),
        "{errors}"
    );
    Ok(())
}
