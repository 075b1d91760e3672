//! The operator's commands, from a laptop and on the node.

use std::{fs, os::unix::fs::symlink};

use anyhow::Result;
use serde_json::json;

use crate::{
    process::{self, attempt, eventually, fails, has},
    stage,
    world::{
        FILES, agent,
        api::text,
        cluster::{Cluster, kubectl, laptop, tool},
        daemon, log_of,
        pod::pod,
    },
};

/// `explain` gives each verdict, and the other commands do as the manual says.
pub fn commands() -> Result<()> {
    let cluster = Cluster::start(&["exempt[0].namespace=kube-public"])?;
    cluster.api.namespace("strict", &["app"])?;
    cluster.api.account("kube-public", "default", json!({}))?;
    cluster.api.create(
        "/apis/node.k8s.io/v1/runtimeclasses",
        json!({"metadata": {"name": "gvisor"}, "handler": "runc"}),
    )?;
    let silent = |name: &str| pod(&format!("shop/{name}")).role("app");
    let cases = [
        (pod("shop/fine").role("app"), "fine", "valid credentials"),
        (
            pod("strict/refused").role("admin"),
            "refused",
            r#"role/admin\" matches none of [\"arn:aws:iam::123456789012:role/app\"]"#,
        ),
        (
            pod("shop/denied").role("denied"),
            "sts_refused",
            r#"["arn:aws:iam::123456789012:role/node","arn:aws:iam::123456789012:role/*/node"]"#,
        ),
        (
            pod("shop/misspelt").annotate("iam.amazonaws.com/roles", "app"),
            "no_role",
            "rename the annotation",
        ),
        (pod("kube-public/exempt"), "exempt", "namespace=kube-public"),
        (
            silent("keys").env("AWS_ACCESS_KEY_ID", "AKIAEXAMPLE"),
            "never_called",
            "static keys",
        ),
        (
            silent("irsa").env("AWS_WEB_IDENTITY_TOKEN_FILE", "/token"),
            "never_called",
            "IRSA",
        ),
        (
            silent("proxied").env("http_proxy", "http://proxy"),
            "never_called",
            "NO_PROXY",
        ),
        (
            silent("sandboxed").with("spec.runtimeClassName", "gvisor"),
            "never_called",
            "its credentials are ready",
        ),
    ];
    let pods = cluster.run_all(cases.iter().map(|(spec, ..)| spec.clone()))?;
    for (pod, (_, verdict, detail)) in pods.iter().zip(&cases) {
        if *verdict != "never_called" {
            let _ = pod.fetch();
        }
        let explained = agent::json(&mut laptop(&format!("explain {}", pod.title)))?;
        assert_eq!(explained["verdict"], *verdict, "{explained}");
        assert_eq!(
            agent::json(&mut agent::cli(&format!("explain {}", pod.title)))?["verdict"],
            *verdict
        );
        has(explained, &[detail])?;
    }
    let printed = process::run(&mut laptop("explain shop/denied"))?;
    println!("{printed}");
    has(
        &printed,
        &["STS refused", "request ID request-", "sts:AssumeRole"],
    )?;
    assert!(!printed.contains('\x1b'), "a pipe gets no colour");
    has(
        process::run(laptop("explain shop/denied").env("CLICOLOR_FORCE", "1"))?,
        &["\x1b["],
    )?;
    fails(
        process::run(&mut laptop("explain shop/absent")),
        &["there is no pod absent"],
    )?;

    pods[0].get("/latest/meta-data/instance-id")?;
    let status = agent::json(&mut laptop("status"))?[0].take();
    assert_eq!(
        [&status["imdsv1Pods"], &status["nodeRolePods"]],
        [&json!(["shop/fine"]), &json!(["kube-public/exempt"])]
    );
    symlink(
        stage::built("interceptor"),
        format!("{FILES}/kubectl-interceptor"),
    )?;
    let path = format!("{FILES}:{}", std::env::var("PATH")?);
    let printed = process::run(tool("kubectl interceptor status").env("PATH", path))?;
    println!("{printed}");
    has(printed, &["node1", "active", "strict/refused"])?;
    cluster
        .api
        .create("/api/v1/nodes", json!({"metadata": {"name": "node2"}}))?;
    assert_eq!(
        attempt(&mut laptop("status"))?.errors,
        "warning: no agent runs on node2"
    );
    let readable = format!("{FILES}/interceptor");
    fs::copy(stage::built("interceptor"), &readable)?;
    let mut nobody = process::command("setpriv --reuid=65534 --regid=65534 --clear-groups");
    fails(
        process::run(nobody.args([&readable, "status"])),
        &["only root may ask", "Permission denied"],
    )?;

    let _tail = daemon("tail", &mut laptop("tail shop/fine -o json"))?;
    eventually(15, || {
        pods[0].fetch().and(has(
            fs::read_to_string(log_of("tail"))?,
            &[r#""route":"credentials""#],
        ))
    })?;

    let before = pods[0].gets("app")?.key;
    assert_eq!(agent::json(&mut laptop("flush app"))?[0]["sessions"], 1);
    assert_ne!(pods[0].gets("app")?.key, before);

    has(
        kubectl("-n kube-system exec ds/interceptor -- interceptor preflight")?,
        &["roles must trust"],
    )?;
    let plan = agent::json(&mut laptop(
        "plan --from kube2iam --base-role-arn arn:aws:iam::123456789012:role/",
    ))?;
    let refused = crate::world::api::items(&plan)
        .iter()
        .find(|row| row["workload"] == "Pod/refused");
    assert_eq!(
        refused.map(|row| (text(&row["planned"]), row["differs"] == true)),
        Some(("none".into(), true))
    );
    Ok(())
}
