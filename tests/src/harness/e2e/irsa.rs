//! Living beside IRSA, and moving on to it.

use std::fs;

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::NODE_ROLE;
use serde_json::{Value, json};

use super::audit::row;
use crate::{
    aws::BASE,
    process::{self, attempt, eventually, fails, has, until},
    world::{
        agent,
        api::{items, text},
        cluster::{Cluster, kubectl, laptop},
        pod::{Pod, SOCKETS, pod},
        webhook::{self, sdk, with_sdk},
    },
};

const ROLE_KEY: &str = "eks.amazonaws.com/role-arn";

/// The role of the key in one line that the SDK has printed.
fn role_in(cluster: &Cluster, line: &str) -> Result<String> {
    let key = line.split_once(' ').map_or(line, |(_, key)| key);
    cluster
        .sts
        .role_of(key)
        .with_context(|| format!("the SDK said {line}"))
}

/// Its pods keep their role, lose the node's, and are explained rightly.
pub fn beside() -> Result<()> {
    let cluster = Cluster::bare()?;
    let _webhook = webhook::start(&cluster)?;
    cluster
        .api
        .account("shop", "reader", json!({ROLE_KEY: format!("{BASE}reader")}))?;
    webhook::until_it_knows("reader")?;
    let run = |name: &str| cluster.run(with_sdk(pod(&format!("shop/{name}")).account("reader")));
    let role_of = |pod: &Pod| role_in(&cluster, &pod.sh(&sdk())?);
    let early = run("early")?;
    assert_eq!(role_of(&early)?, "reader");
    early.gets(NODE_ROLE)?;

    cluster.upgrade(&["platform=eks"])?;
    let late = run("late")?;
    assert_eq!([role_of(&early)?, role_of(&late)?], ["reader"; 2]);
    assert_eq!(
        agent::json(&mut laptop("explain shop/late"))?["code"],
        "irsa"
    );

    // An SDK that is too old for IRSA would have had the node's role.
    fails(early.fetch(), &["404"])?;
    assert_eq!(early.open_routes(), [""; 0]);
    assert_eq!(
        agent::json(&mut laptop("explain shop/early"))?["code"],
        "fell_back"
    );
    let inventory = agent::json(&mut laptop("inventory"))?;
    for (name, still_calls) in [("Pod/early", true), ("Pod/late", false)] {
        let row = row(&inventory, name)?;
        assert_eq!(
            (&row["sources"], &row["stillCalls"]),
            (&json!(["irsa"]), &json!(still_calls))
        );
    }
    Ok(())
}

/// A Deployment whose pods ask the SDK for credentials again and again, and write each outcome to `log`.
fn deployment(log: &str) -> Value {
    let script = format!(
        "trap exit TERM; for i in $(seq 2000); do {} >> {log} 2>&1; sleep 0.2; done",
        sdk()
    );
    let spec = with_sdk(pod("shop/cart").account("cart"))
        .with("spec.containers.0.command", ["sh", "-c", &script]);
    let labels = json!({"app": "cart"});
    let template = json!({"metadata": {"labels": labels}, "spec": spec.manifest["spec"]});
    json!({"metadata": {"name": "cart"}, "spec": {"selector": {"matchLabels": labels}, "template": template}})
}

fn what_sts_denies_stays(cluster: &Cluster) -> Result<()> {
    cluster.api.namespace("lab", &["*"])?;
    cluster.api.account("lab", "hopeful", json!({}))?;
    cluster.sts.trust(|call| call.role() != "secret");
    let hopeful = cluster.run(pod("lab/hopeful").account("hopeful").role("secret"))?;
    fails(hopeful.fetch(), &["403"])?;
    cluster.api.account("lab", "idle", json!({}))?;
    pod("lab/idle")
        .account("idle")
        .role("idle")
        .with("spec.nodeName", "elsewhere")
        .create(&cluster.api)?;
    let printed = attempt(&mut laptop("export --to pod-identity -n lab"))?.out;
    has(
        &printed,
        &[
            "CANNOT MOVE lab/Pod/hopeful: STS denies it",
            "NOT CHECKED lab/idle",
        ],
    )?;
    ensure!(!printed.contains("role/secret"), "{printed}");
    Ok(())
}

/// What `export` prints moves a workload with no failed call, and leaves its rule unused.
pub fn move_out() -> Result<()> {
    let rule = "rules[0].name=cart,rules[0].role=cart,rules[0].match.namespace=shop,rules[0].match.serviceAccount=cart";
    let cluster = Cluster::start(&[rule])?;
    let _webhook = webhook::start(&cluster)?;
    cluster.api.account("shop", "cart", json!({}))?;
    let log = format!("{SOCKETS}/cart.log");
    cluster.api.create(
        "/apis/apps/v1/namespaces/shop/deployments",
        deployment(&log),
    )?;
    until(60, || Ok(!fs::read_to_string(&log)?.is_empty()))?;
    let inventory = || agent::json(&mut laptop("inventory"));
    assert_eq!(
        row(&inventory()?, "Deployment/cart")?["sources"],
        json!(["interceptor"])
    );
    assert_eq!(inventory()?["unusedRules"], json!([]));

    what_sts_denies_stays(&cluster)?;
    let config = process::run(&mut laptop(
        "export --to irsa -n shop -o eksctl --cluster-name prod --region eu-west-1",
    ))?;
    has(
        &config,
        &[
            "oidc-provider/cluster.example",
            "system:serviceaccount:shop:cart",
        ],
    )?;
    ensure!(!config.contains("NOT CHECKED"), "{config}");
    let config: Value = serde_saphyr::from_str(&config)?;
    for account in items(&config["iam"]["serviceAccounts"]) {
        let [namespace, name] = ["namespace", "name"].map(|key| text(&account["metadata"][key]));
        let role = text(&account["attachRoleARN"]);
        kubectl(&format!(
            "-n {namespace} annotate serviceaccount {name} {ROLE_KEY}={role}"
        ))?;
    }
    webhook::until_it_knows("cart")?;
    kubectl("-n shop rollout restart deployment/cart")?;
    eventually(90, || {
        let inventory = inventory()?;
        let row = row(&inventory, "Deployment/cart")?;
        ensure!(
            row["sources"] == json!(["irsa"]) && row["stillCalls"] == false,
            "{row}"
        );
        ensure!(inventory["unusedRules"] == json!(["cart"]), "{inventory}");
        Ok(())
    })?;
    has(
        process::run(&mut laptop("inventory"))?,
        &["rule cart", "unused"],
    )?;

    kubectl("-n shop delete deployment cart --cascade=foreground")?;
    for line in fs::read_to_string(&log)?.lines() {
        assert_eq!(role_in(&cluster, line)?, "cart");
    }
    let calls = cluster.sts.calls("cart");
    ensure!(
        calls
            .iter()
            .any(|call| call.caller == "system:serviceaccount:shop:cart")
    );
    Ok(())
}
