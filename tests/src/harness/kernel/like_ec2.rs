//! What clients other than SDKs rely on, and AWS's own mock in the place of the real service.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::{Dial, NODE_ROLE, ROLES, request, token_request};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::{
    aws::{BASE, REGION},
    process::{self, eventually, has, until},
    stage,
    world::{
        agent::{self, launch},
        api::text,
        cluster::laptop,
        daemon,
        pod::{Pod, pod},
        rig::Rig,
    },
};

const INFO: &str = "/latest/meta-data/iam/info";

/// Reads everything that is listed below `/latest/`, and returns the items' paths.
fn walk(pod: &Pod) -> Result<Vec<String>> {
    let mut folders = vec!["/latest/".to_owned()];
    let mut items = Vec::new();
    let token = pod.token()?;
    let read = |path: &str| {
        eventually(10, || pod.get_with(&token, path)?.text())
            .with_context(|| format!("{path} is listed"))
    };
    while let Some(folder) = folders.pop() {
        for name in read(&folder)?.lines() {
            // At the top, EC2 lists its folders without a slash.
            if name.ends_with('/') || ["dynamic", "meta-data"].contains(&name) {
                folders.push(format!("{folder}{}/", name.trim_end_matches('/')));
            } else {
                read(&format!("{folder}{name}"))?;
                items.push(format!("{folder}{name}"));
            }
        }
    }
    Ok(items)
}

/// The keys of a document, which must be laid out as EC2's are.
fn keys_of(document: &str) -> Result<Vec<&str>> {
    let fields = document
        .strip_prefix("{\n")
        .and_then(|rest| rest.strip_suffix("\"\n}"))
        .context("it has other braces")?;
    let key = |line| Some(str::strip_prefix(line, "  \"")?.split_once("\" : \"")?.0);
    fields
        .split("\",\n")
        .map(key)
        .collect::<Option<_>>()
        .context("it is not a key on each line")
}

/// Each reply's parts are no longer than EC2's, and of its alphabet. Clients keep some in fixed buffers.
pub fn lengths_and_alphabets() -> Result<()> {
    const TIME: &str = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ";
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("team/app"))?;
    let denied = rig.run(pod("shop/denied").role("denied"))?;
    let _agent = launch("").start()?;
    let fits = |text: &str, form: &str| {
        ensure!(
            Regex::new(&format!("^(?:{form})$"))?.is_match(text),
            "{text:?} is not {form}"
        );
        Ok(())
    };

    let token = app.send(Dial::default(), token_request())?;
    fits(&token.body, r"[\w=-]{56}")?;
    let [name, credentials, info] =
        [ROLES, &format!("{ROLES}app"), INFO].map(|path| app.get_with(&token.body, path));
    let (name, credentials, info) = (name?, credentials?, info?);
    fits(&name.body, r"[\w+=,.@-]{1,64}")?;
    for (document, field, form) in [
        (&credentials, "LastUpdated", TIME),
        (&credentials, "Expiration", TIME),
        (&info, "LastUpdated", TIME),
        (
            &info,
            "InstanceProfileArn",
            r"arn:aws:iam::\d{12}:instance-profile/[\w+=,.@/-]+",
        ),
        (&info, "InstanceProfileId", "AIPA[A-Z2-7]{17}"),
    ] {
        fits(
            &text(&serde_json::from_str::<Value>(&document.body)?[field]),
            form,
        )?;
    }
    for (header, value) in [&token, &name, &credentials, &info]
        .iter()
        .flat_map(|reply| &reply.headers)
    {
        let form = match header.as_str() {
            "connection" => "close",
            "content-length" | "x-aws-ec2-metadata-token-ttl-seconds" => r"\d{1,5}",
            "content-type" => "text/plain",
            "date" => r"\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT",
            "server" => "EC2ws",
            _ => anyhow::bail!("EC2 sends no {header}"),
        };
        fits(value, form)?;
    }

    // STS's own message names the node's role and its instance.
    let refusal = denied.get(&format!("{ROLES}denied"))?;
    assert_eq!(
        (refusal.status, refusal.body.as_str()),
        (403, "STS refuses its role\n")
    );
    assert_eq!(
        refusal.headers["x-interceptor-reason"],
        "STS refuses its role"
    );
    let event = eventually(10, || {
        rig.api
            .list("/api/v1/namespaces/shop/events")?
            .pop()
            .context("there is no Event")
    })?;
    ensure!(!event.to_string().contains("assumed-role"), "{event}");
    has(
        process::attempt(&mut agent::cli("explain shop/denied"))?.out,
        &["assumed-role/node"],
    )
}

/// Scripts, Fluent Bit, Istio and whatever walks the tree.
pub fn other_clients() -> Result<()> {
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let plain = rig.run(pod("shop/plain"))?;
    let agent = launch("--allow-metadata=meta-data/tags/instance/team").start()?;

    let cut = app.sh(&format!(
        "curl -s http://169.254.169.254{ROLES}app | grep AccessKeyId | cut -d: -f2"
    ))?;
    assert_eq!(cut.trim_end(), format!(" \"{}\",", app.gets("app")?.key));
    let credentials = [
        "Code",
        "LastUpdated",
        "Type",
        "AccessKeyId",
        "SecretAccessKey",
        "Token",
        "Expiration",
    ];
    assert_eq!(
        keys_of(&app.get(&format!("{ROLES}app"))?.text()?)?,
        credentials
    );
    for pod in [&app, &plain] {
        let info = pod.get(INFO)?.text()?;
        assert_eq!(
            keys_of(&info)?,
            [
                "Code",
                "LastUpdated",
                "InstanceProfileArn",
                "InstanceProfileId"
            ]
        );
        ensure!(
            info.contains("arn:aws:iam::123456789012:") && !info.contains(&format!("/{NODE_ROLE}")),
            "{info}"
        );
    }
    has(
        walk(&app)?.join(" "),
        &[
            "/outpost-arn",
            "/tags/instance/team",
            "/placement/region",
            "/document",
            &format!("{ROLES}app"),
        ],
    )?;
    has(walk(&plain)?.join(" "), &[INFO])?;
    agent.terminate()?;

    let _agent = launch("--profile=kube2iam --require-imdsv2 --auto-discover-base-arn").start()?;
    // Under a profile, a token passes until the real service has given its verdict.
    until(5, || Ok(app.get_with("INVALID", "/")?.status == 401))?;
    let real = Dial::default().send(&token_request())?.text()?;
    assert_eq!(app.get_with(&real, "/")?.status, 200);
    assert_eq!(app.get_with(&real, ROLES)?.text()?, "app");
    rig.metadata
        .down
        .store(true, std::sync::atomic::Ordering::Relaxed);
    assert_eq!(
        app.get_with("one-that-cannot-be-checked", ROLES)?.text()?,
        "app"
    );
    Ok(())
}

/// `plan` finds a custom resource that has no pod, and the flags of a running kube2iam.
pub fn plan_of_cluster() -> Result<()> {
    let rig = Rig::start()?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    let spec = json!({"group": "example.com", "scope": "Namespaced", "names": {"kind": "Nightly", "plural": "nightlies"}, "versions": versions});
    rig.api.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        json!({"metadata": {"name": "nightlies.example.com"}, "spec": spec}),
    )?;
    let nightly = json!({"apiVersion": "example.com/v1", "kind": "Nightly", "metadata": {"name": "backup"}, "spec": {"podAnnotations": {"example.com/role": "backup"}}});
    eventually(20, || {
        rig.api.create(
            "/apis/example.com/v1/namespaces/shop/nightlies",
            nightly.clone(),
        )
    })?;
    let args = [
        "--iptables=true",
        "--node=$(NODE_NAME)",
        "--iam-role-key=example.com/role",
        "--base-role-arn=arn:aws:iam::210987654321:role/",
    ];
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "old", "image": "kube2iam", "args": args}]}});
    let set = json!({"metadata": {"name": "old"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
    rig.api
        .create("/apis/apps/v1/namespaces/kube-system/daemonsets", set)?;

    let rows = agent::json(&mut laptop("plan -n shop --flags-from kube-system/old"))?;
    assert_eq!(rows.as_array().map(Vec::len), Some(1));
    assert_eq!(
        [&rows[0]["workload"], &rows[0]["planned"]],
        ["Nightly/backup", "arn:aws:iam::210987654321:role/backup"]
    );
    has(
        process::run(&mut laptop(
            "plan --flags-from kube-system/old --print-values",
        ))?,
        &["profile: kube2iam", "--iam-role-key=example.com/role"],
    )
}

/// A metadata service that we did not write stands in for the real one.
pub fn aws_mock() -> Result<()> {
    const AT: &str = "127.0.0.1:1338";
    let rig = Rig::start()?;
    let mut mock = Command::new(stage::built("clients/ec2-metadata-mock"));
    let _mock = daemon(
        "ec2-metadata-mock",
        mock.args(["--hostname=127.0.0.1", "--port=1338", "--imdsv2"])
            .env("HOME", "/nonexistent"),
    )?;
    let dial = Dial::to(AT.parse()?);
    let token = eventually(20, || dial.send(&token_request())?.text())?;
    let real = |path: &str| {
        dial.send(&request(
            "GET",
            path,
            &[(interceptor_tests::client::TOKEN, &token)],
        ))?
        .text()
    };

    // The mock's own keys, account and region are made up, and STS would not take them.
    let own: Value = serde_json::from_str(&rig.sts.document(NODE_ROLE, "agent"))?;
    let flags = format!(
        "--metadata-endpoint=http://{AT} --foreign-tokens --region={REGION} --base-role-arn={BASE}"
    );
    let mut command = launch(&flags).command()?;
    let variables = [
        ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("AWS_SESSION_TOKEN", "Token"),
    ];
    let _agent = daemon(
        "agent",
        command.envs(variables.map(|(name, field)| (name, text(&own[field])))),
    )?;
    agent::status_becomes(30, "ready", true)?;

    let app = rig.run(pod("shop/app").role("app"))?;
    app.gets("app")?;
    assert_eq!(app.get(ROLES)?.status, 401, "the mock requires tokens");
    let ours = app.token()?;
    let items = walk(&app)?;
    ensure!(items.len() > 30, "{items:?}");
    for item in [
        "/latest/meta-data/placement/region",
        "/latest/meta-data/mac",
        "/latest/dynamic/instance-identity/document",
    ] {
        assert_eq!(app.get_with(&ours, item)?.text()?, real(item)?);
    }
    for secret in [
        "/latest/user-data",
        "/latest/dynamic/instance-identity/pkcs7",
        &format!("{ROLES}{}", real(ROLES)?),
    ] {
        real(secret)?;
        assert_eq!(app.get_with(&ours, secret)?.status, 404, "{secret}");
    }
    assert_eq!(
        [
            app.get_with(&token, ROLES)?.status,
            app.get_with("INVALID", ROLES)?.status
        ],
        [200, 401]
    );
    Ok(())
}
