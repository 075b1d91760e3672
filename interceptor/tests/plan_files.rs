//! `interceptor plan` on files and flags as real clusters have them.

use std::{fs, process::Command};

use anyhow::Result;
use serde_json::{Value, json};

const BASE: &str = "--base-role-arn=arn:aws:iam::123456789012:role/";
const ROLE: &str = "iam.amazonaws.com/role";

struct Ran {
    status: i32,
    out: String,
    errors: String,
}

fn plan(manifests: &str, flags: &[&str]) -> Result<Ran> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, manifests)?;
    let ran = Command::new(env!("CARGO_BIN_EXE_interceptor"))
        .args(["plan", "-f"])
        .arg(file.path())
        .args(flags)
        .output()?;
    Ok(Ran {
        status: ran.status.code().unwrap_or(-1),
        out: String::from_utf8(ran.stdout)?,
        errors: String::from_utf8(ran.stderr)?,
    })
}

/// Each row as `namespace/workload role`, in order, with the planned role's name alone.
fn roles(manifests: &str, flags: &[&str]) -> Result<Vec<String>> {
    let ran = plan(
        manifests,
        &[&[BASE, "--profile=kube2iam", "-o", "json"], flags].concat(),
    )?;
    let rows: Vec<Value> =
        serde_json::from_str(&ran.out).map_err(|_| anyhow::anyhow!(ran.errors))?;
    let text = |value: &Value| {
        value
            .as_str()
            .unwrap_or_default()
            .replace(&BASE["--base-role-arn=".len()..], "")
    };
    let mut rows: Vec<_> = rows
        .iter()
        .map(|row| {
            format!(
                "{}/{} {}",
                text(&row["namespace"]),
                text(&row["workload"]),
                text(&row["planned"])
            )
        })
        .collect();
    rows.sort();
    Ok(rows)
}

fn pod(name: &str, role: &str) -> Value {
    json!({"kind": "Pod", "metadata": {"name": name, "annotations": {ROLE: role}}, "spec": {"containers": [{"name": "app"}]}})
}

fn stream(objects: &[Value]) -> String {
    objects
        .iter()
        .map(|object| format!("---\n{object}\n"))
        .collect()
}

#[track_caller]
fn has(text: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{parts:?} are not all in: {text}"
    );
}

#[test]
fn what_helm_and_kubectl_print_is_read() -> Result<()> {
    let comments = "  # A remark.\n".repeat(100);
    let commented = format!(
        "kind: Pod\nmetadata:\n{comments}  name: first\n  labels: {{a: b, a: c}}\nspec:\n  containers:\n{comments}  - name: app\n"
    );
    let deep = (0..100).fold(json!({}), |inner, _| json!({"properties": inner}));
    let many: Vec<_> = (0..3000)
        .map(|index| pod(&format!("app{index}"), "app"))
        .chain([json!({"kind": "CustomResourceDefinition", "spec": deep})])
        .collect();
    assert_eq!(roles(&(commented + &stream(&many)), &[])?.len(), 3001);
    Ok(())
}

#[test]
fn no_role_annotation_goes_unreported() -> Result<()> {
    let template =
        |role| json!({"metadata": {"annotations": {ROLE: role}}, "spec": {"containers": []}});
    let step = |role| json!({"metadata": {"annotations": {ROLE: role}}, "container": {}});
    let owned = |mut object: Value, kind, name| {
        object["metadata"]["ownerReferences"] = json!([{"kind": kind, "name": name}]);
        object
    };
    let objects = [
        json!({"kind": "ScaledJob", "metadata": {"name": "keda"}, "spec": {"jobTargetRef": {"template": template("queue")}}}),
        json!({"kind": "CronWorkflow", "metadata": {"name": "argo", "namespace": "ci"}, "spec": {"workflowSpec": {"templates": [step("build"), step("ship")]}}}),
        json!({"kind": "ServiceAccount", "metadata": {"name": "slip", "annotations": {ROLE: "misplaced"}}}),
        json!({"kind": "Deployment", "metadata": {"name": "web"}, "spec": {"template": template("web")}}),
        owned(
            json!({"kind": "ReplicaSet", "metadata": {"name": "web-1"}, "spec": {"template": template("web")}}),
            "Deployment",
            "web",
        ),
        owned(pod("web-1-a", "web"), "ReplicaSet", "web-1"),
        owned(pod("web-1-b", "edited"), "ReplicaSet", "web-1"),
        owned(pod("orphan-a", "orphan"), "ReplicaSet", "absent"),
        owned(pod("orphan-b", "orphan"), "ReplicaSet", "absent"),
    ];
    let expected = [
        "ci/CronWorkflow/argo .spec.workflowSpec.templates.0.metadata.annotations build",
        "ci/CronWorkflow/argo .spec.workflowSpec.templates.1.metadata.annotations ship",
        "shop/Deployment/web web",
        "shop/Pod/orphan-a orphan",
        "shop/Pod/web-1-b edited",
        "shop/ScaledJob/keda queue",
        "shop/ServiceAccount/slip none",
    ];
    assert_eq!(roles(&stream(&objects), &["-n", "shop"])?, expected);
    has(
        &plan(&stream(&objects), &[BASE])?.out,
        &["is on the ServiceAccount, and counts only on a pod template"],
    );
    Ok(())
}

#[test]
fn what_would_break_quietly_is_a_warning() -> Result<()> {
    let namespace = |key: &str, value| json!({"kind": "Namespace", "metadata": {"name": "default", "annotations": {format!("iam.amazonaws.com/{key}"): value}}});
    let allowed = stream(&[namespace("allowed-roles", r#"["app"]"#), pod("app", "app")]);
    let leaving_profile = plan(&allowed, &["--from", "kube2iam"])?;
    has(
        &leaving_profile.out,
        &[
            "role/app  the same",
            "session's name changes from ",
            "-app to default@default",
        ],
    );

    let as_v3 = stream(&[namespace("permitted", "team-.*"), pod("app", "team-app")]);
    has(
        &plan(&as_v3, &["--profile=kiam"])?.out,
        &["only as kiam v3 read it"],
    );
    assert_eq!(
        plan(&as_v3, &["--profile=kiam", "--permitted-format=kiam-v3"])?.status,
        0
    );

    let quoted = plan(
        &allowed,
        &[
            BASE,
            "--profile=kube2iam",
            r#"--iam-role-key="iam.amazonaws.com/role""#,
        ],
    )?;
    assert_eq!(quoted.status, 1);
    has(&quoted.errors, &["--iam-role-key has literal quotes"]);
    has(
        &plan(
            &allowed,
            &["--base-role-arn='arn:aws:iam::123456789012:role/'"],
        )?
        .errors,
        &["literal quotes"],
    );

    for (no_proxy, is_proxied) in [
        ("10.0.0.0/8,169.254.170.2", true),
        (".svc, 169.254.169.254", false),
        ("*", false),
    ] {
        let mut proxied = pod("app", "app");
        proxied["spec"]["containers"][0]["env"] = json!([{"name": "http_proxy", "value": "http://proxy"}, {"name": "no_proxy", "value": no_proxy}]);
        let out = plan(&proxied.to_string(), &[BASE, "--profile=kube2iam"])?.out;
        assert_eq!(
            out.contains("add 169.254.169.254 to NO_PROXY"),
            is_proxied,
            "{no_proxy}"
        );
    }
    Ok(())
}

#[test]
fn the_tip_for_an_unknown_flag_is_right_or_absent() -> Result<()> {
    for (flags, tip) in [
        (
            &["--iam-role-session-ttl=30m"][..],
            "it is a flag of kube2iam",
        ),
        (
            &["--profile=kube2iam", "--role-base-arn=x"],
            "it is a flag of kiam",
        ),
        (
            &["--profile=kube2iam", "--iam-role-keys=x"],
            "did you mean --iam-role-key?",
        ),
        (
            &["--profile=kube2iam", "--session-cache"],
            "--help lists the flags",
        ),
    ] {
        let ran = plan("", flags)?;
        assert_eq!(ran.status, 2);
        has(&ran.errors, &[tip]);
    }
    Ok(())
}

#[test]
fn the_old_tools_flags_come_from_its_manifests() -> Result<()> {
    let part = |name, args: Value| {
        let env = json!([{"name": "ACCOUNT", "value": "123456789012"}, {"name": "HOST_IP", "valueFrom": {}}]);
        let container = json!({"name": name, "image": "example/kiam:v4", "command": ["/kiam"], "args": args, "env": env});
        let spec = json!({"containers": [container], "nodeSelector": {"control": "yes"}});
        json!({"kind": "DaemonSet", "metadata": {"name": name, "namespace": "kiam"}, "spec": {"template": {"spec": spec}}})
    };
    let manifests = stream(&[
        part(
            "agent",
            json!([
                "agent",
                "--iptables",
                "--host=$(HOST_IP)",
                "--allow-route-regexp",
                "^/latest/meta-data/placement/"
            ]),
        ),
        part(
            "server",
            json!([
                "server",
                "--bind=0.0.0.0:443",
                "--role-base-arn=arn:aws:iam::$(ACCOUNT):role/",
                "--assume-role-arn=kiam-server"
            ]),
        ),
        json!({"kind": "Namespace", "metadata": {"name": "default", "annotations": {"iam.amazonaws.com/permitted": ".*"}}}),
        pod("app", "app"),
    ]);
    let both = ["--flags-from=kiam/agent", "--flags-from=kiam/server"];
    has(
        &plan(&manifests, &both)?.out,
        &["123456789012:role/app  the same"],
    );

    let printed = plan(&manifests, &[&both[..], &["--print-values"]].concat())?.out;
    has(&printed, &["# --iptables is left out"]);
    let expected = json!({
        "profile": "kiam", "takeoverLabel": "interceptor",
        "extraArgs": ["--allow-route-regexp=^/latest/meta-data/placement/", "--role-base-arn=arn:aws:iam::123456789012:role/"],
        "server": {"enabled": true, "hostNetwork": true, "port": 9611, "assumeRoleArn": "kiam-server", "nodeSelector": {"control": "yes"}, "tolerations": []},
    });
    assert_eq!(serde_saphyr::from_str::<Value>(&printed)?, expected);
    let on_v3 = manifests
        .replace("kiam:v4", "kiam:v3.6")
        .replace("HOST_IP\",", "HTTPS_PROXY\",");
    let printed = plan(&on_v3, &[&both[..], &["--print-values"]].concat())?.out;
    has(
        &printed,
        &[
            "--permitted-format=kiam-v3",
            "\"HTTPS_PROXY\" is left out",
            "runs only on the nodes",
        ],
    );
    has(
        &plan(&manifests, &["--flags-from=kiam/gone"])?.errors,
        &["kiam/gone", "not among the manifests"],
    );
    Ok(())
}

#[test]
fn a_role_cannot_climb_out_of_its_path_and_a_rule_for_any_role_is_a_warning() -> Result<()> {
    let mut rules = tempfile::NamedTempFile::new()?;
    std::io::Write::write_all(
        &mut rules,
        b"[{name: wide, match: {namespace: '*'}, allow: ['*']}]",
    )?;
    let flag = format!("--rules={}", rules.path().display());
    let ran = plan(&stream(&[pod("app", "red/../admin")]), &[BASE, &flag])?;
    has(&ran.out, &["has a part `..`"]);
    has(
        &ran.errors,
        &["the rule wide lets every namespace name any role"],
    );
    assert_eq!(ran.status, 1);
    Ok(())
}

fn old_tool(name: &str, image: &str, args: &[&str]) -> Value {
    let spec = json!({"serviceAccountName": name, "containers": [{"name": "old", "image": image, "args": args}]});
    json!({"kind": "DaemonSet", "metadata": {"name": name, "namespace": "old"}, "spec": {"template": {"spec": spec}}})
}

#[test]
fn a_typed_flag_is_planned_and_printed_and_is_not_todays() -> Result<()> {
    let agent = old_tool("agent", "kube2iam", &["--auto-discover-default-role"]);
    let manifests = stream(&[agent, pod("app", "app"), pod("bare", "")]);
    let flags = [
        "--flags-from=old/agent",
        "--namespace-restrictions",
        "--session-duration",
        "20m",
    ];
    let ran = plan(&manifests, &flags)?;
    has(&ran.out, &["role/app  none"]);
    has(
        &ran.errors,
        &["session names change when a node is taken over"],
    );
    assert!(
        roles(&manifests, &flags[..1])?.contains(&"old/DaemonSet/agent the node's role".into())
    );
    let printed = plan(&manifests, &[&flags[..], &["--print-values"]].concat())?;
    has(
        &printed.out,
        &[
            "--auto-discover-default-role",
            "--namespace-restrictions",
            "--session-duration=20m",
        ],
    );
    Ok(())
}

#[test]
fn two_agents_that_decide_differently_are_not_merged() -> Result<()> {
    let manifests = stream(&[
        old_tool("a", "kube2iam", &[BASE, "--host-interface=eni+"]),
        old_tool("b", "kube2iam", &[BASE, "--host-interface=cali+"]),
        old_tool("c", "kube2iam", &[BASE, "--default-role=admin"]),
    ]);
    assert_eq!(
        plan(&manifests, &["--flags-from=old/a", "--flags-from=old/b"])?.status,
        0
    );
    let ran = plan(&manifests, &["--flags-from=old/a", "--flags-from=old/c"])?;
    assert_eq!(ran.status, 2);
    has(&ran.errors, &["a and c differ in --default-role=admin"]);
    Ok(())
}

#[test]
fn kiams_server_has_the_nodes_role_and_keeps_it() -> Result<()> {
    let manifests = stream(&[old_tool("hub", "kiam:v4", &["server"])]);
    has(
        &plan(&manifests, &["--flags-from=old/hub"])?.out,
        &["the node's role  the same"],
    );
    has(
        &plan(&manifests, &["--flags-from=old/hub", "--print-values"])?.out,
        &["exempt:", "serviceAccount: hub"],
    );
    has(
        &plan(&manifests, &["--profile=kiam"])?.out,
        &["the node's role  none", "it is kiam's server"],
    );
    Ok(())
}

#[test]
fn a_role_in_an_odd_place_is_told_of() -> Result<()> {
    let annotated = |key: &str| json!({"kind": "Pod", "metadata": {"generateName": "run-", "annotations": {key: "app"}}, "spec": {"containers": []}});
    let texts = json!({"config.toml": format!("\"{ROLE}\" = \"build\"\n"), "pod.yaml": format!("annotations:\n  {ROLE}: ship # why\n"), "README": format!("Use {ROLE} there.")});
    let runner = json!({"kind": "ConfigMap", "metadata": {"name": "runner"}, "data": texts});
    let manifests = stream(&[
        annotated(ROLE),
        annotated("vault.hashicorp.com/role"),
        runner,
    ]);
    assert_eq!(
        roles(&manifests, &[])?,
        [
            "default/ConfigMap/runner .data.config.toml build",
            "default/ConfigMap/runner .data.pod.yaml ship",
            "default/Pod/run-xxxxx app",
            "default/Pod/run-xxxxx none"
        ]
    );
    assert!(!plan(&manifests, &[BASE])?.out.contains("misspelling"));
    let misspelt = plan(
        &stream(&[annotated("iam.aws.amazon.com/role")]),
        &[BASE, "--check"],
    )?;
    has(
        &misspelt.out,
        &["iam.aws.amazon.com/role looks like a misspelling"],
    );
    assert_eq!(misspelt.status, 1);
    Ok(())
}
