//! Tags, source identity, session policies, chaining and a role for each container.

use anyhow::{Context, Result};
use serde_json::json;

use super::server;
use crate::{
    process::fails,
    world::{cluster::Cluster, pod::pod},
};

const OPTED_IN: [&str; 7] = [
    "clusterName=prod",
    "session.tags={cluster,namespace,service-account,pod-name,pod-uid}",
    r"session.sourceIdentity=\{namespace\}.\{pod\}",
    "session.duration=2h",
    "session.policies=true",
    "roleChaining=true",
    "containerRoles=true",
];
const POLICY: &str = r#"{"Statement":[{"Action":"s3:GetObject","Effect":"Allow","Resource":"*"}]}"#;
const FAR: &str = "arn:aws:iam::210987654321:role/";

/// Each feature works with and without the server.
pub fn both_modes() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let narrow = cluster.run(
        pod("shop/early")
            .role("early")
            .annotate("session-policy", POLICY),
    )?;
    fails(narrow.fetch(), &["403", "--session-policies"])?;
    cluster.remove(&narrow)?;

    cluster.upgrade(&OPTED_IN)?;
    features(&cluster, "direct", "7200")?;
    // The server's own credentials are a role's session, so STS would refuse more than an hour.
    server::install(
        &cluster,
        &[&OPTED_IN[..], &["session.duration=1h"]].concat(),
    )?;
    features(&cluster, "server", "3600")
}

fn features(cluster: &Cluster, mode: &str, seconds: &str) -> Result<()> {
    cluster
        .api
        .namespace(mode, &["*", &format!("{FAR}far-*")])?;
    let role = |name: &str| format!("{name}-{mode}");
    let spec = |name: &str| pod(&format!("{mode}/{name}")).role(&role(name));
    let call = |name: &str| {
        cluster
            .sts
            .calls(&role(name))
            .pop()
            .with_context(|| format!("no call for {name}"))
    };
    let containers = json!({"worker": role("worker"), "proxy": "none"}).to_string();
    let pods = cluster.run_all([
        spec("tagged")
            .annotate("session-name", "forged")
            .annotate("kubernetes-namespace", "forged")
            .with("metadata.labels.kubernetes-namespace", "forged"),
        spec("narrow")
            .annotate("session-policy", POLICY)
            .annotate("policy-arns", "arn:aws:iam::aws:policy/ReadOnlyAccess"),
        spec("invalid").annotate("session-policy", "{"),
        spec("near").annotate("target-role", &format!("{FAR}{}", role("far"))),
        spec("greedy").annotate("target-role", &format!("{FAR}admin")),
        (spec("main")
            .annotate("container-roles", &containers)
            .container("worker")
            .container("proxy")
            .fetching_first())
        .with("spec.containers.1.command.+", "--first")
        .with("spec.containers.2.command.+", "--first"),
    ])?;

    pods[0].gets(&role("tagged"))?;
    let tagged = call("tagged")?;
    let tags = (1..=5).map(|index| {
        ["Key", "Value"].map(|part| tagged.get(&format!("Tags.member.{index}.{part}")))
    });
    let expected = [
        ["eks-cluster-name", "prod"],
        ["kubernetes-namespace", mode],
        ["kubernetes-pod-name", "tagged"],
        ["kubernetes-pod-uid", &pods[0].uid],
        ["kubernetes-service-account", "default"],
    ];
    assert_eq!(tags.collect::<Vec<_>>(), expected);
    assert_eq!(
        [tagged.get("SourceIdentity"), tagged.get("DurationSeconds")],
        [&format!("{mode}.tagged"), seconds]
    );
    assert!(!format!("{tagged:?}").contains("forged"));

    pods[1].gets(&role("narrow"))?;
    let narrow = call("narrow")?;
    assert_eq!(
        [narrow.get("Policy"), narrow.get("PolicyArns.member.1.arn")],
        [POLICY, "arn:aws:iam::aws:policy/ReadOnlyAccess"]
    );
    fails(pods[2].fetch(), &["403", "not JSON"]).and(fails(call("invalid"), &[]))?;

    pods[3].gets(&role("far"))?;
    assert_eq!(
        (call("far")?.caller, call("far")?.get("DurationSeconds")),
        (role("near"), "3600")
    );
    fails(pods[4].fetch(), &["403", "does not allow the role"])?;

    assert_eq!(pods[5].first()?.role, role("main"));
    assert_eq!(
        pods[5].container("worker").running()?.first()?.role,
        role("worker")
    );
    fails(
        pods[5].container("proxy").running()?.first(),
        &["404", "no role"],
    )?;
    pods.iter()
        .try_for_each(|pod| cluster.api.delete(&pod.path))
}
