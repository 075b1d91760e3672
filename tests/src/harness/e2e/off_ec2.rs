//! A cluster with no metadata service, and no route to its address.

use anyhow::{Result, ensure};
use interceptor_tests::client::{Dial, ROLES};
use serde_json::{Value, json};

use super::{clients, server};
use crate::{
    aws::{BASE, REGION},
    process::{self, attempt, eventually, fails, has, sh, until},
    world::{
        agent,
        api::text,
        cluster::{Cluster, kubectl, laptop},
        pod::pod,
    },
};

const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
const OFF_EC2: &str = "offEc2=true,sts.region=eu-west-1";

/// Puts new keys of the role `owner` in the Secret, as Notepad would save them.
fn write_secret(cluster: &Cluster, owner: &str) -> Result<()> {
    let keys: Value = serde_json::from_str(&cluster.sts.document(owner, "secret"))?;
    let [id, secret, token] =
        ["AccessKeyId", "SecretAccessKey", "Token"].map(|key| text(&keys[key]));
    let file = format!(
        "\u{feff}[default]\r\naws_access_key_id = {id}\r\naws_secret_access_key = {secret}\r\naws_session_token = {token}\r\n"
    );
    put_in_secret(cluster, &file)
}

fn put_in_secret(cluster: &Cluster, file: &str) -> Result<()> {
    let secret = json!({"metadata": {"name": "aws"}, "stringData": {"credentials": file}});
    let api = &cluster.api;
    api.patch(&format!("{SECRETS}/aws"), secret.clone())
        .or_else(|_| api.create(SECRETS, secret))?;
    Ok(())
}

/// The kubelet looks at a pod's Secrets once a minute, or when the pod changes.
fn nudge_kubelet() -> Result<()> {
    let note = fastrand::u32(..);
    kubectl(&format!(
        "-n kube-system annotate pods --all --overwrite nudge={note}"
    ))
    .map(drop)
}

fn status_tells(parts: &[&str]) -> Result<()> {
    eventually(60, || {
        nudge_kubelet()?;
        has(attempt(&mut laptop("status"))?.out, parts)
    })
}

/// Real SDKs, a renewal of the Secret under load, and then the server on a web identity.
pub fn off_ec2() -> Result<()> {
    let cluster = Cluster::bare()?;
    sh("ip -n aws address delete 169.254.169.254/32 dev eth0
        ip -n aws address delete fd00:ec2::254/128 dev eth0
        ip -4 route delete default
        ip -6 route delete default")?;
    fails(cluster.helm(&["offEc2=true"]), &["sts.region"])?;
    cluster.helm(&[OFF_EC2, "credentials.secret=aws"])?;
    status_tells(&["no AWS credentials of its own", "key `credentials`"])?;
    write_secret(&cluster, "first")?;
    eventually(90, || nudge_kubelet().and_then(|()| cluster.rolled_out()))?;

    pods_find_what_sdks_need(&cluster)?;
    clients::get_and_renew(&cluster, &clients::quick_sdks()[..2])?;
    renewal_fails_no_call(&cluster)?;

    cluster.sts.controls.lock().cluster_keys = cluster.api.get("/openid/v1/jwks")?;
    let identity = format!("credentials.webIdentityRoleArn={BASE}by-token");
    let exempt = "exempt[0].namespace=spared";
    cluster.upgrade(&[OFF_EC2, "server.enabled=true", &identity, exempt])?;
    server::rolled_out(&cluster)?;
    cluster
        .run(pod("shop/served").role("served"))?
        .gets("served")?;
    assert_eq!(cluster.sts.calls("served")[0].caller, "by-token");
    let agents = json!(cluster.pods_of("agent")?).to_string();
    ensure!(!agents.contains("aws-credentials"), "{agents}");
    an_exemption_gives_nothing(&cluster)?;
    process::run(&mut laptop("verify"))?;
    eventually(30, || process::run(&mut laptop("status"))).map(drop)
}

fn an_exemption_gives_nothing(cluster: &Cluster) -> Result<()> {
    cluster.api.namespace("spared", &[])?;
    let spared = cluster.run(pod("spared/app"))?;
    assert_eq!(spared.get(ROLES)?.status, 404);
    assert_eq!(agent::status()?["nodeRolePods"], json!([]));
    let explained = attempt(&mut laptop("explain spared/app"))?.out;
    has(explained, &["off EC2 the node has no role"])
}

fn pods_find_what_sdks_need(cluster: &Cluster) -> Result<()> {
    let spec = pod("shop/unrouted").role("app").fetching_first();
    let app = cluster.run(spec.with(
        "spec.containers.0.securityContext.capabilities.add",
        ["NET_ADMIN"],
    ))?;
    assert_eq!(app.first()?.role, "app");
    app.sh("ip route delete default")?;
    let key = app.gets("app")?.key;
    let token = app.token()?;
    let document = app.get_with(&token, "/latest/dynamic/instance-identity/document")?;
    let document: Value = serde_json::from_str(&document.text()?)?;
    assert_eq!(
        [&document["region"], &document["accountId"]],
        [REGION, crate::aws::ACCOUNT]
    );
    for item in [
        "user-data",
        "meta-data/ami-id",
        "meta-data/spot/instance-action",
        "dynamic/instance-identity/pkcs7",
    ] {
        assert_eq!(
            app.get_with(&token, &format!("/latest/{item}"))?.status,
            404,
            "{item}"
        );
    }
    assert_eq!(
        app.get_with("made-up", "/latest/meta-data/placement/region")?
            .status,
        401
    );
    has(
        process::run(&mut laptop("explain shop/unrouted"))?,
        &[&format!("{BASE}app")],
    )?;
    eventually(10, || {
        has(
            process::run(&mut laptop(&format!("trace {key}")))?,
            &["unrouted"],
        )
    })?;
    process::run(&mut laptop("revoke shop/unrouted --apply"))?;
    fails(app.fetch(), &["403"])?;
    process::run(&mut laptop("revoke shop/unrouted --lift"))?;
    assert_eq!(agent::status()?["bootGap"], "none");
    Ok(())
}

/// Sessions last 20 s here, so each of the Secret's keys renews some.
fn renewal_fails_no_call(cluster: &Cluster) -> Result<()> {
    let busy = cluster.run(pod("shop/busy").role("busy"))?;
    busy.keep_fetching(Dial::default(), 10)?;
    put_in_secret(cluster, "[prod]")?;
    status_tells(&["the old keys stay in use", "[default] needs"])?;
    put_in_secret(
        cluster,
        "[default]\naws_access_key_id=AKIAMISTYPED\naws_secret_access_key=x",
    )?;
    status_tells(&["the old keys stay in use", "InvalidClientTokenId"])?;
    write_secret(cluster, "second")?;
    let by_second = || {
        cluster
            .sts
            .calls("")
            .iter()
            .filter(|call| call.caller == "second" && call.role() == "busy")
            .count()
    };
    until(90, || nudge_kubelet().map(|()| by_second() > 0))?;
    cluster.sts.expire_keys_of("first");
    let key = busy.fetch()?.key;
    until(30, || Ok(busy.fetch()?.key != key))?;
    busy.tally()?.ensure_all("busy")?;
    assert_eq!(cluster.agent_restarts()?, 0);

    cluster.sts.expire_keys_of("second");
    eventually(30, || {
        let explained = process::run(&mut laptop("explain shop/busy"))?;
        has(explained, &["own AWS credentials have expired"])
    })
}
