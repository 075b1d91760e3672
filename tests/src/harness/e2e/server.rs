//! `interceptor server`: the only caller of STS.

use std::{
    collections::BTreeSet,
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use interceptor_tests::{
    client::{Dial, NODE_ROLE},
    order::Order,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    pki::Authority,
    process::{self, attempt, command, eventually, fails, has, sh, until},
    world::{
        self, agent,
        api::{items, text},
        cluster::{Cluster, kubectl, laptop, tool},
        pod::pod,
    },
};

const DIRECTORY: &str = "/api/v1/namespaces/kube-system/configmaps/interceptor-server";

/// The chart's values for two servers with an AWS identity of their own, which alone STS trusts from here on.
pub fn values(cluster: &Cluster) -> Result<String> {
    let own: Value = serde_json::from_str(&cluster.sts.document("control-plane", "server"))?;
    let variables = [
        ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("AWS_SESSION_TOKEN", "Token"),
    ];
    let variables = variables.iter().enumerate().map(|(index, (name, field))| {
        format!(
            "server.extraEnv[{index}].name={name},server.extraEnv[{index}].value={}",
            text(&own[field])
        )
    });
    let variables = variables.collect::<Vec<_>>().join(",");
    cluster
        .sts
        .trust(|call| call.caller != NODE_ROLE && !call.role().starts_with("denied"));
    Ok(format!("server.enabled=true,{variables}"))
}

/// Installs the chart with those, and waits for both.
pub fn install(cluster: &Cluster, more: &[&str]) -> Result<()> {
    cluster.upgrade(&[&[values(cluster)?.as_str()], more].concat())?;
    rolled_out(cluster)
}

/// Waits until there are just two replicas, of the newest kind, and both are listed.
pub fn rolled_out(cluster: &Cluster) -> Result<()> {
    kubectl("-n kube-system rollout status deploy/interceptor-server --timeout=90s")?;
    // The rollout is complete while a former replica is still ending.
    until(60, || {
        Ok(cluster.pods_of("server")?.len() == 2 && replicas(cluster)?.len() == 2)
    })
}

/// The directory's entries.
pub fn replicas(cluster: &Cluster) -> Result<Vec<Value>> {
    let data = cluster.api.get(DIRECTORY)?["data"].take();
    data.as_object()
        .into_iter()
        .flatten()
        .map(|(_, entry)| Ok(serde_json::from_str(&text(entry))?))
        .collect()
}

/// The servers decide a pod's role, so they too follow the instance's profile.
pub fn default_role() -> Result<()> {
    let cluster = Cluster::bare()?;
    install(
        &cluster,
        &[
            "extraArgs={--discover-default-role}",
            "server.extraArgs={--discover-default-role}",
        ],
    )?;
    let plain = cluster.run(pod("shop/plain"))?;
    plain.gets(NODE_ROLE)?;
    *cluster.metadata.role.lock() = Some("second");
    eventually(60, || plain.gets("second"))?;
    assert_eq!(cluster.sts.calls("second")[0].caller, "control-plane");
    *cluster.metadata.role.lock() = None;
    eventually(60, || fails(plain.fetch(), &["404"]))
}

/// Pods are served through the server, also when replicas die.
pub fn server() -> Result<()> {
    let cluster = Cluster::bare()?;
    install(&cluster, &[])?;
    let first_call = |role: &str| {
        let pod = cluster.run(pod(&format!("shop/{role}")).role(role).fetching_first())?;
        ensure!(pod.first()?.role == role);
        Ok(pod)
    };
    let app = first_call("app")?;
    app.keep_fetching(Dial::default(), 50)?;
    cluster.api.namespace("strict", &["app"])?;
    fails(
        cluster.run(pod("strict/greedy").role("admin"))?.fetch(),
        &["403", "does not allow the role"],
    )?;
    one_node_gets_only_its_own(&cluster, &app.uid)?;

    let noisy = cluster.run(pod("shop/noisy"))?;
    let address = text(&replicas(&cluster)?[0]["address"]);
    // Past the budget for strangers, its own oldest connections are closed.
    noisy.order::<()>(Order::Open(Dial::to(address.parse()?), 2100))?;
    until(3, || {
        Ok(noisy
            .sh("netstat -tn | grep -c CLOSE_WAIT")?
            .parse::<u32>()?
            >= 50)
    })?;

    cluster.proxy.silence();
    first_call("unwatched")?;

    // Whichever replica the agent prefers, one of these is it.
    for (index, id) in sh("pgrep -f '^/bin/interceptor server'")?
        .lines()
        .enumerate()
    {
        let listed = replicas(&cluster)?;
        process::signal(id.parse()?, Signal::KILL)?;
        process::run(&mut agent::cli("flush app"))?;
        first_call(&format!("after{index}"))?;
        // It is back once its new certificate is listed.
        until(60, || {
            let now = replicas(&cluster)?;
            Ok(now.len() == 2 && now != listed)
        })?;
    }
    let before = app.gets("app")?.key;
    process::run(&mut laptop("flush app"))?;
    assert_ne!(
        app.gets("app")?.key,
        before,
        "a flush from a laptop reaches the servers too"
    );

    cluster.sts.controls.lock().lifetime = Some(25);
    let brief = first_call("brief")?;
    kubectl("-n kube-system scale deploy/interceptor-server --replicas=0")?;
    until(15, || Ok(replicas(&cluster)?.is_empty()))?;
    let held = brief.gets("brief")?;
    eventually(40, || fails(brief.fetch(), &["503"]))?;
    assert!(
        held.expires
            .duration_since(jiff::Timestamp::now())
            .as_secs()
            <= 5,
        "it was served until it expired"
    );
    fails(first_call("late").map(drop), &["503"])?;
    has(
        process::run(&mut agent::cli("explain shop/late"))?,
        &["no server is listed"],
    )?;
    has(
        attempt(&mut agent::cli("status"))?.out,
        &["cannot fetch", "no server is listed"],
    )?;
    let status = attempt(&mut laptop("status"))?;
    assert_eq!(status.code, 1);
    has(status.out, &["waiting for a server", "none is ready"])?;
    assert!(
        cluster
            .sts
            .calls("")
            .iter()
            .all(|call| call.caller == "control-plane")
    );
    app.tally()?.ensure_all("app")
}

/// Asks a server for the session of a pod in `shop` whose role has its name, with a token of the pod `holder`.
pub fn ask_as(
    cluster: &Cluster,
    holder: &Value,
    audience: &str,
    name: &str,
    uid: &str,
) -> Result<String> {
    let address = text(&replicas(cluster)?[0]["address"]);
    let digest = world::api::digest(&[("role", name), ("allowed-roles", r#"["*"]"#)]);
    let body = json!({"namespace": "shop", "pod": name, "podUid": uid, "annotations": digest});
    let token = cluster.api.token(holder, audience)?;
    let mut curl = command("curl --silent --insecure --write-out %{http_code}");
    curl.args(["--oauth2-bearer", &token, "--data", &body.to_string()]);
    process::run(curl.arg(format!("https://{address}/v1/session")))
}

fn one_node_gets_only_its_own(cluster: &Cluster, own_uid: &str) -> Result<()> {
    cluster
        .api
        .create("/api/v1/nodes", json!({"metadata": {"name": "node2"}}))?;
    let elsewhere = |spec: world::pod::Spec| {
        spec.with("spec.nodeName", "node2")
            .with("spec.tolerations.+", json!({"operator": "Exists"}))
    };
    let rich = elsewhere(pod("shop/rich").role("rich")).create(&cluster.api)?;
    let other_agent =
        elsewhere(pod("kube-system/other-agent").account("interceptor")).create(&cluster.api)?;
    let ask = |holder: &Value, audience, name, uid| ask_as(cluster, holder, audience, name, uid);
    let ours = cluster.pods_of("agent")?.remove(0);
    let theirs = cluster.api.get(&other_agent.path)?;
    has(
        ask(&ours, "interceptor-server", "rich", &rich.uid)?,
        &["not on the node node1", "403"],
    )?;
    has(
        ask(&theirs, "interceptor-server", "app", own_uid)?,
        &["not on the node node2", "403"],
    )?;
    has(
        ask(&ours, "https://cluster.example", "app", own_uid)?,
        &["401"],
    )?;
    has(
        ask(
            &cluster.api.get(&rich.path)?,
            "interceptor-server",
            "rich",
            &rich.uid,
        )?,
        &["401"],
    )?;
    // A kubelet may create a mirror pod on its own node, in any namespace.
    let mirror = pod("shop/mirror")
        .role("mirror")
        .annotate("kubernetes.io/config.mirror", "made-up");
    let mirror = elsewhere(mirror).create(&cluster.api)?;
    has(
        ask(&theirs, "interceptor-server", "mirror", &mirror.uid)?,
        &["static pod", "403"],
    )?;
    assert_eq!(
        cluster.sts.calls("rich").len() + cluster.sts.calls("mirror").len(),
        0
    );
    has(
        ask(&theirs, "interceptor-server", "rich", &rich.uid)?,
        &["SESSION-SECRET/rich", "200"],
    )
}

/// Certificates rotate and are reloaded, and no call fails.
pub fn certificates() -> Result<()> {
    let cluster = Cluster::bare()?;
    install(&cluster, &["server.extraArgs={--rotate-every=1s}"])?;
    // Each has a session of its own, and a flush makes the agent ask for them all at once.
    let pods = cluster.run_all((0..6).map(|index| pod(&format!("shop/app{index}")).role("app")))?;
    pods.iter()
        .try_for_each(|pod| pod.keep_fetching(Dial::default(), 50))?;
    let mut listed = BTreeSet::new();
    let mut served = BTreeSet::new();
    let began = Instant::now();
    while served.len() < 5 {
        ensure!(
            began.elapsed() < process::patience(90),
            "it has not rotated"
        );
        // With its connections cut, the agent must verify whichever certificate is being served.
        sh("ss --kill dport = :9610")?;
        process::run(&mut agent::cli("flush app"))?;
        let address = text(&replicas(&cluster)?[0]["address"]);
        let shown = sh(&format!(
            "curl --silent --insecure --output /dev/null --write-out '%{{certs}}' https://{address}/"
        ))?;
        let certificate = shown
            .split("-----")
            .nth(2)
            .context("curl shows no certificate")?
            .replace('\n', "");
        listed.extend(
            replicas(&cluster)?
                .iter()
                .flat_map(|replica| items(&replica["certificates"]).iter().map(text)),
        );
        ensure!(
            listed.contains(&certificate),
            "a certificate was served before it was listed"
        );
        served.insert(certificate);
        std::thread::sleep(Duration::from_millis(200));
    }

    let supply = |authority: &Authority| {
        let pair = authority.issue(&["interceptor-server"])?;
        let data = json!({"tls.crt": STANDARD.encode(pair.certificate), "tls.key": STANDARD.encode(pair.key)});
        let secret = world::write(
            "secret.json",
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls"}, "data": data}),
        )?;
        kubectl(&format!("-n kube-system apply -f {secret}"))
    };
    let is_served = |authority: &Authority| {
        let ca = world::write("server-ca.pem", authority.certificate())?;
        replicas(&cluster)?.iter().try_for_each(|replica| {
            let address = text(&replica["address"]);
            sh(&format!(
                "curl --silent --cacert {ca} --connect-to ::{address} https://interceptor-server/"
            ))
            .map(drop)
        })
    };
    let first = &cluster.authority;
    let second = &Authority::new()?;
    supply(first)?;
    // The agent has the node's run folder at the same path.
    let trusted = format!("{}/servers.pem", agent::RUN_DIR);
    fs::write(&trusted, first.certificate() + &second.certificate())?;
    install(
        &cluster,
        &[
            "server.tlsSecret=tls",
            &format!("extraArgs.server-ca={trusted}"),
        ],
    )?;
    eventually(30, || is_served(first))?;
    let strangers = format!("{}/strangers.pem", agent::RUN_DIR);
    fs::write(&strangers, Authority::new()?.certificate())?;
    let preflight = "-n kube-system exec ds/interceptor -- interceptor preflight";
    has(kubectl(preflight)?, &["a server answers"])?;
    fails(
        kubectl(&format!("{preflight} --server-ca={strangers}")),
        &["invalid peer certificate"],
    )?;
    supply(second)?;
    eventually(90, || {
        // A change to a pod makes the kubelet refresh its volumes.
        kubectl(&format!(
            "-n kube-system annotate pods --overwrite -l app.kubernetes.io/component=server touch={}",
            fastrand::u32(..)
        ))?;
        process::run(&mut agent::cli("flush app")).and(is_served(second))
    })?;
    pods.iter()
        .try_for_each(|pod| pod.tally()?.ensure_all("app"))
}

/// IRSA's annotation is served, with no change to the pod.
pub fn web_identity() -> Result<()> {
    let cluster = Cluster::bare()?;
    install(
        &cluster,
        &[
            "server.webIdentity=true",
            "profile=kiam",
            "platform=eks",
            "server.assumeRoleArn=kiam-server",
        ],
    )?;
    cluster.api.namespace("irsa", &[])?;
    let account = |role: &str| {
        cluster.api.account(
            "irsa",
            role,
            json!({"eks.amazonaws.com/role-arn": format!("{}{role}", crate::aws::BASE)}),
        )?;
        cluster.run(pod(&format!("irsa/{role}")).account(role).fetching_first())
    };
    fails(account("unverified")?.first(), &["STS"])?;
    let explained = process::run(&mut laptop("explain irsa/unverified"))?;
    has(&explained, &["InvalidIdentityToken", "IAM OIDC provider"])?;
    assert!(!explained.contains("trust policy"), "{explained}");
    cluster.sts.controls.lock().cluster_keys = cluster.api.get("/openid/v1/jwks")?;

    cluster.sts.controls.lock().token_hiccups = 2;
    let reader = account("reader")?;
    assert_eq!(reader.first()?.role, "reader");
    let call = cluster
        .sts
        .calls("reader")
        .pop()
        .context("STS was not called")?;
    assert_eq!(
        (call.get("Action"), call.caller.as_str()),
        (
            "AssumeRoleWithWebIdentity",
            "system:serviceaccount:irsa:reader"
        )
    );
    has(call.get("BoundPod"), &[&reader.uid])?;
    assert!(
        !reader.sh("env")?.contains("AWS_"),
        "the pod is not mutated"
    );
    fails(account("denied")?.first(), &["STS"])?;
    has(
        agent::json(&mut agent::cli("explain irsa/denied"))?,
        &["oidc-provider/cluster.example", "irsa:denied"],
    )?;

    // A preset is for the add-ons whose accounts name no role.
    let narrow = json!({"eks.amazonaws.com/role-arn": format!("{}narrow", crate::aws::BASE)});
    for (add_on, annotations, role) in [
        ("ebs-csi-controller-sa", narrow, "narrow"),
        ("efs-csi-node-sa", json!({}), NODE_ROLE),
    ] {
        cluster.api.account("kube-system", add_on, annotations)?;
        let spec = pod(&format!("kube-system/{add_on}")).account(add_on);
        assert_eq!(cluster.run(spec.fetching_first())?.first()?.role, role);
    }

    for (account, may) in [("interceptor", "no"), ("interceptor-server", "yes")] {
        let mut ask =
            tool("kubectl auth can-i create serviceaccounts --subresource=token -n irsa --as");
        assert_eq!(
            attempt(ask.arg(format!("system:serviceaccount:kube-system:{account}")))?.out,
            may
        );
    }

    // kiam's trust policies name the role of --assume-role-arn.
    kubectl("annotate namespace shop iam.amazonaws.com/permitted=.*")?;
    cluster.run(pod("shop/app").role("app"))?.gets("app")?;
    assert_eq!(cluster.sts.calls("app")[0].caller, "kiam-server");
    Ok(())
}
