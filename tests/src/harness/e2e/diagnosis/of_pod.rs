//! Causes that lie in one pod, its namespace or the rules.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Clinic, deeds::*, explain};
use crate::{
    e2e::sandboxes::escaping,
    process::{attempt, eventually, fails, has, until},
    world::{
        api::{items, text},
        cluster::{Cluster, kubectl, laptop},
        pod::{Spec, pod},
    },
};

const POLICY: &str = r#"{"Statement": {"Effect": "Allow", "Action": "s3:*", "Resource": "*"}}"#;

struct Case {
    code: &'static str,
    spec: Spec,
    deed: Deed,
    detail: &'static str,
    /// Its fix is a command or values.
    is_curable: bool,
}

fn case(code: &'static str, spec: Spec, deed: Deed, detail: &'static str) -> Case {
    Case {
        code,
        spec,
        deed,
        detail,
        is_curable: false,
    }
}

fn curable(code: &'static str, spec: Spec, deed: Deed, detail: &'static str) -> Case {
    Case {
        is_curable: true,
        ..case(code, spec, deed, detail)
    }
}

/// Those that some cases run into.
pub fn rules() -> Vec<Value> {
    let policy: Value = serde_json::from_str(POLICY).expect("it is JSON");
    vec![
        json!({"name": "incident", "match": {"namespace": "cut-off"}, "deny": true}),
        json!({"name": "teams", "match": {"namespace": "team"}, "role": "{namespace-label:team}-app"}),
        json!({"name": "fenced", "match": {"namespace": "fenced"}, "role": "app", "session": {"policy": policy}}),
    ]
}

fn cases() -> Vec<Case> {
    let app = |name: &str| pod(&format!("shop/{name}")).role("app");
    let exempt_sandbox = escaping("exempt", "app").with("metadata.namespace", "kube-public");
    let mixed_sandbox = escaping("mixed", "app").annotate("container-roles", "app: app");
    vec![
        case("served", app("fine"), fetch, "valid credentials"),
        case(
            "exempt",
            pod("kube-public/add-on"),
            fetch,
            "namespace=kube-public",
        ),
        case("no_role", pod("shop/bare"), fetch, "iam.amazonaws.com/role"),
        case(
            "fell_back",
            pod("shop/before-irsa").env("AWS_WEB_IDENTITY_TOKEN_FILE", "/token"),
            fetch,
            "IRSA",
        ),
        case(
            "role_on_account",
            pod("shop/as-for-irsa").account("annotated"),
            fetch,
            "pod template",
        ),
        case(
            "served",
            app("both").env("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://x"),
            fetch,
            "fell back",
        ),
        curable("path_blocked", app("tagged"), read_tag, TEAM_TAG),
        case("never_called", app("idle"), nothing, "never asked"),
        case(
            "token_unused",
            app("cramped"),
            take_token,
            "has not used one",
        ),
        case(
            "static_keys",
            app("keys").env("AWS_ACCESS_KEY_ID", "AKIA"),
            nothing,
            "static keys",
        ),
        case(
            "irsa",
            app("irsa").env("AWS_WEB_IDENTITY_TOKEN_FILE", "/token"),
            nothing,
            "IRSA",
        ),
        case(
            "pod_identity",
            app("eks").env("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://x"),
            nothing,
            "Pod Identity",
        ),
        case(
            "metadata_disabled",
            app("disabled").env("AWS_EC2_METADATA_DISABLED", "true"),
            nothing,
            "remove",
        ),
        case(
            "http_proxy",
            app("proxied").env("HTTP_PROXY", "http://proxy"),
            nothing,
            "NO_PROXY",
        ),
        case(
            "bad_annotation",
            pod("shop/invalid").role("not a role"),
            fetch,
            "not a role",
        ),
        case(
            "misspelt_annotation",
            app("typo").annotate("session-polcy", POLICY),
            fetch,
            "session-policy",
        ),
        curable(
            "feature_off",
            app("chained").annotate("target-role", "far"),
            fetch,
            "target-role",
        ),
        curable(
            "namespace_allows_nothing",
            pod("new/app").role("app"),
            fetch,
            "allows no roles",
        ),
        curable(
            "role_not_allowed",
            pod("strict/greedy").role("admin"),
            fetch,
            "role/admin",
        ),
        case(
            "denied_by_rule",
            pod("cut-off/app").role("app"),
            fetch,
            "incident",
        ),
        curable("rule_fails", pod("team/app"), fetch, "team"),
        case(
            "two_policies",
            pod("fenced/app").annotate("session-policy", POLICY),
            fetch,
            "fenced",
        ),
        case(
            "too_many_sessions",
            app("fickle"),
            change_roles,
            "too often",
        ),
        case(
            "sts_denied",
            pod("shop/denied").role("denied"),
            fetch,
            "AccessDenied",
        ),
        curable(
            "token_required",
            app("old-sdk"),
            fetch_without_token,
            "IMDSv2 is required",
        ),
        case(
            "bad_token",
            app("stale"),
            present_stale_token,
            "has expired",
        ),
        case("bad_request", app("forwarded"), forward, "X-Forwarded-For"),
        case(
            "other_role",
            app("confused"),
            name_other_role,
            "the pod's role is app",
        ),
        case("rate_limited", app("greedy"), flood, "requests a second"),
        case("port_taken", app("squatter"), squat, "in use"),
        case(
            "exempt_on_wire",
            exempt_sandbox,
            fetch,
            "never given to a sandbox",
        ),
        case(
            "containers_on_wire",
            mixed_sandbox,
            fetch,
            "cannot be told apart",
        ),
        case(
            "from_outside",
            app("router").privileged(),
            pass_on_call,
            "eth0",
        ),
        case(
            "no_wire",
            app("obstructed").privileged(),
            obstruct_wire,
            "veth pair",
        ),
    ]
}

/// All run side by side, so no cause may rub off on another pod.
pub fn each(clinic: &Clinic) -> Result<()> {
    let cluster = &clinic.cluster;
    cluster.api.namespace("strict", &["app"])?;
    for namespace in ["new", "cut-off", "team", "fenced"] {
        cluster.api.namespace(namespace, &[])?;
    }
    let cases = cases();
    let pods = cluster.run_all(cases.iter().map(|case| case.spec.clone()))?;
    for (case, pod) in cases.iter().zip(&pods) {
        let _may_fail = (case.deed)(cluster, pod);
        let explained = clinic.diagnoses(&pod.title, case.code, &[case.detail])?;
        let status = attempt(&mut laptop(&format!("explain {} --exit-code", pod.title)))?.code;
        assert_eq!(status, i32::from(case.code != "served"), "{}", case.code);
        if case.is_curable {
            clinic.apply(&explained)?;
        }
    }

    clinic.upgrade("")?;
    // What they have experienced has outlived the agent.
    clinic.diagnoses("shop/fine", "served", &[])?;
    clinic.diagnoses("shop/idle", "never_called", &[])?;
    clinic.diagnoses("shop/stale", "bad_token", &[])?;
    clinic.diagnoses(
        "strict/greedy",
        "role_not_allowed",
        &["would be served now"],
    )?;
    for (case, pod) in cases.iter().zip(&pods).filter(|(case, _)| case.is_curable) {
        eventually(20, || (case.deed)(cluster, pod)).context(case.code)?;
        clinic.diagnoses(&pod.title, "served", &[])?;
    }
    has(
        &explain("shop/chained")?["steps"],
        &["role/app is assumed first, and with it", "role/far"],
    )?;
    has(&explain("shop/irsa")?["steps"], &["in app, it uses IRSA"])?;
    each_container(cluster)?;
    pods.iter()
        .try_for_each(|pod| cluster.api.delete(&pod.path))
}

fn each_container(cluster: &Cluster) -> Result<()> {
    let spec = pod("shop/several")
        .role("app")
        .container("worker")
        .container("proxy");
    let spec = spec
        .annotate("container-roles", "{worker: reader, proxy: none}")
        .annotate("session-policy", POLICY);
    let several = cluster.run(spec)?;
    several.gets("app")?;
    fails(
        several.container("proxy").running()?.fetch(),
        &["404", "gives this container none"],
    )?;
    let explained = explain("shop/several")?;
    assert_eq!(explained["code"], "served", "{explained}");
    let told =
        items(&explained["steps"])
            .iter()
            .filter_map(|step| match step["name"].as_str()? {
                "container" | "role" => Some(text(&step["detail"]).rsplit('/').next()?.to_owned()),
                "session policy" => Some("narrowed".into()),
                _ => None,
            });
    assert_eq!(
        Vec::from_iter(told).join(" "),
        "app app narrowed proxy none worker reader narrowed"
    );

    // A sibling that is served must not hide a container that has been forgotten.
    let spec = pod("shop/forgetful")
        .container("logs")
        .annotate("container-roles", "logs: app");
    let forgetful = cluster.run(spec)?;
    fails(forgetful.fetch(), &["404"])?;
    forgetful.container("logs").running()?.gets("app")?;
    let explained = explain("pod forgetful -n shop")?;
    assert_eq!(explained["code"], "no_role", "{explained}");
    has(&explained["cause"], &["in app"])?;
    assert_eq!(explain("shop/forgetful -c logs")?["code"], "served");
    assert_eq!(explain("forgetful -A -c app")?["code"], "no_role");
    Ok(())
}

/// Pods that have ended or not begun, and the names that kubectl's users type.
pub fn that_does_not_run(clinic: &Clinic) -> Result<()> {
    let api = &clinic.cluster.api;
    let mut template = pod("shop/report")
        .role("denied")
        .with("spec.containers.0.command", ["/bin/probe", "fetch"])
        .with("spec.restartPolicy", "Never")
        .manifest;
    template["metadata"]["name"].take();
    let job = json!({"spec": {"backoffLimit": 0, "template": template}});
    let nightly = json!({"metadata": {"name": "nightly"}, "spec": {"schedule": "@daily", "jobTemplate": job}});
    api.create("/apis/batch/v1/namespaces/shop/cronjobs", nightly)?;
    kubectl("-n shop create job report --from=cronjob/nightly")?;
    until(90, || {
        Ok(api.get("/apis/batch/v1/namespaces/shop/jobs/report")?["status"]["failed"] == 1)
    })?;
    let ended = clinic.diagnoses("job/report -n shop", "sts_denied", &["trust policy"])?;
    assert_eq!(explain("shop/cronjob/nightly")?["pod"], ended["pod"]);
    has(&ended["steps"], &["the pod has ended"])?;
    has(&ended["trustPolicy"], &["sts:AssumeRole"])?;
    let title = text(&ended["pod"]);
    api.delete(&format!(
        "/api/v1/namespaces/{}",
        title.replace('/', "/pods/")
    ))?;
    eventually(20, || {
        has(
            &clinic.diagnoses("job/report -n shop", "sts_denied", &[])?["steps"],
            &["it has been deleted"],
        )
    })?;

    let mut template = pod("shop/cart")
        .role("app")
        .fetching_first()
        .with("metadata.labels.app", "cart")
        .manifest;
    template["metadata"]["name"].take();
    let spec =
        json!({"replicas": 2, "selector": {"matchLabels": {"app": "cart"}}, "template": template});
    api.create(
        "/apis/apps/v1/namespaces/shop/deployments",
        json!({"metadata": {"name": "cart"}, "spec": spec}),
    )?;
    eventually(60, || {
        let cart = clinic.diagnoses("deploy/cart -n shop", "served", &[])?;
        has(&cart["otherPods"], &["shop/cart-", "fine"])
    })?;
    // A namespace can have a kind's name.
    api.namespace("deploy", &[])?;
    pod("deploy/cart")
        .with("spec.nodeName", Value::Null)
        .with("spec.nodeSelector.size", "huge")
        .create(api)?;
    eventually(20, || {
        clinic.diagnoses("deploy/cart", "not_started", &["not scheduled", "selector"])
    })?;
    clinic.diagnoses("deploy/cart -n shop", "served", &[])?;
    pod("shop/unpulled")
        .role("app")
        .with("spec.containers.0.image", "local/absent:1")
        .create(api)?;
    eventually(30, || {
        clinic.diagnoses(
            "pod/unpulled -n shop",
            "not_started",
            &["ErrImageNeverPull"],
        )
    })
    .map(drop)
}
