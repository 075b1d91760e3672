//! One daemon's settings against another's, with the same pods.

use std::{sync::Arc, time::Duration};

use tokio::runtime::Handle;

use super::Gate;
use crate::{
    broker::{
        Cache, Fetch, Roster,
        tests::{FakeSource, put},
    },
    cluster::{Api, Change, Events},
    formats::serving::Serving,
    model::{FailureKind, Few, Namespace, Pod},
    policy::Policy,
    settings::tests::{agent, policy},
};

const AHEAD: Fetch = Fetch::Ahead {
    spread: Duration::ZERO,
};

fn pod(annotations: &[(&str, &str)]) -> Pod {
    let annotation =
        |&(key, value): &(&str, &str)| (format!("iam.amazonaws.com/{key}"), value.into());
    Pod {
        uid: "uid".into(),
        namespace: "shop".into(),
        name: "app".into(),
        annotations: annotations.iter().map(annotation).collect(),
        containers: Few::from_iter([("app".into(), None), ("proxy".into(), None)]),
        ..Pod::default()
    }
}

struct Daemon {
    gate: Arc<Gate>,
    source: Arc<FakeSource>,
}

async fn daemon(flags: &str, fetch: Fetch, pod: &Pod) -> Daemon {
    let flags: Vec<_> = flags.split_whitespace().collect();
    daemon_with(policy(&flags), &flags, fetch, pod).await
}

/// Its namespace allows only the role `app`.
async fn daemon_with(policy: Policy, flags: &[&str], fetch: Fetch, pod: &Pod) -> Daemon {
    let source = FakeSource::new();
    let roster = Roster::start(
        policy,
        Cache::new(source.clone()),
        fetch,
        &Handle::current(),
    );
    let annotations = [(
        "iam.amazonaws.com/allowed-roles".into(),
        r#"["app"]"#.into(),
    )]
    .into();
    roster
        .on_namespaces(put(Namespace {
            labels: [].into(),
            name: "shop".into(),
            annotations,
        }))
        .await;
    roster
        .on_namespaces(put(Namespace {
            name: "billing".into(),
            ..Namespace::default()
        }))
        .await;
    roster.on_pods(put(pod.clone())).await;
    let api = Api::new(kube::Config::new("http://127.0.0.1:1".parse().unwrap()));
    let accepted = agent(flags).common.accept_loss;
    Daemon {
        gate: Gate::new(
            roster,
            accepted,
            Events::new(api, "node".into()),
            "own".into(),
        ),
        source,
    }
}

impl Daemon {
    async fn serving(&self) -> Serving {
        self.gate.serving(|_, _| true).await
    }

    /// Why it may not go ahead, or nothing.
    async fn objection(&self, predecessor: &Serving) -> String {
        let losses = self.gate.losses(predecessor).await;
        let verdict = self.gate.judge(losses, &predecessor.accepted);
        verdict
            .err()
            .map(|blocked| blocked.to_string())
            .unwrap_or_default()
    }
}

async fn objection(old: &str, new: &str, pod: &Pod) -> String {
    daemon(new, AHEAD, pod)
        .await
        .objection(&daemon(old, AHEAD, pod).await.serving().await)
        .await
}

#[tokio::test(start_paused = true)]
async fn settings_that_take_a_role_or_an_exemption_away_are_stopped() {
    let on_host = Pod {
        host_network: true,
        ..pod(&[])
    };
    let narrowed = pod(&[
        ("role", "app"),
        ("policy-arns", "arn:aws:iam::aws:policy/ReadOnlyAccess"),
    ]);
    let two_roles = pod(&[("role", "app"), ("container-roles", "proxy: other")]);
    for (old, new, pod, cause) in [
        (
            "--profile=kube2iam",
            "",
            &pod(&[("role", "other")]),
            "does not allow the role",
        ),
        ("--default-role=low", "", &pod(&[]), "would have no role"),
        (
            "",
            "--role-key=example.com/role",
            &pod(&[("role", "app")]),
            "would have no role",
        ),
        ("--session-policies", "", &narrowed, "has not enabled it"),
        ("--profile=kiam", "", &on_host, "would not be exempt"),
        (
            "--exempt=namespace=shop",
            "--default-role=low",
            &pod(&[]),
            "would not be exempt",
        ),
        (
            "--container-roles --namespace-restrictions=false",
            "--container-roles",
            &two_roles,
            "role/other",
        ),
    ] {
        let objection = objection(old, new, pod).await;
        for part in ["1 pod(s)", "shop/app", cause, "acceptLoss={shop}"] {
            assert!(
                objection.contains(part),
                "from {old:?} to {new:?}: {objection:?}"
            );
        }
        assert_eq!(self::objection(old, old, pod).await, "");
    }
    let pod = pod(&[("role", "app")]);
    let without_base = daemon_with(
        Policy {
            given_base: None,
            ..policy(&[])
        },
        &[],
        AHEAD,
        &pod,
    )
    .await;
    let objection = without_base
        .objection(&daemon("", AHEAD, &pod).await.serving().await)
        .await;
    assert!(objection.contains("no base ARN"), "{objection}");
}

#[tokio::test(start_paused = true)]
async fn an_accepted_loss_is_for_one_change() {
    let pod = pod(&[("role", "other")]);
    for (old, new, hint) in [
        ("none", "shop", None),
        ("none", "*", None),
        ("shop", "shop@2", None),
        ("none", "shpo", Some("{shop}' (there is no namespace shpo)")),
        ("shop", "shop", Some("{shop@2}")),
        ("*", "*", Some("{shop}")),
        (
            "shop",
            "shop,billing",
            Some("{billing,shop@2}' (an entry counts"),
        ),
    ] {
        let old = format!("--profile=kube2iam --accept-loss={old}");
        let objection = objection(&old, &format!("--accept-loss={new}"), &pod).await;
        assert!(
            hint.map_or(objection.is_empty(), |hint| objection.contains(hint)),
            "{new}: {objection}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_revives_no_acceptance() {
    let pod = pod(&[("role", "other")]);
    let first = daemon("--accept-loss=shop", AHEAD, &pod)
        .await
        .serving()
        .await;
    let second = daemon("--profile=kube2iam", AHEAD, &pod).await;
    second.gate.inherit(first.accepted);
    let rolled_back = daemon("--accept-loss=shop", AHEAD, &pod).await;
    let objection = rolled_back.objection(&second.serving().await).await;
    assert!(objection.contains("{shop@2}"), "{objection}");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_stops_nothing() {
    let sound = pod(&[("role", "app")]);
    let served = daemon("", AHEAD, &sound).await.serving().await;
    // An earlier release let these pass.
    for key in ["session-polcy", "external-id"] {
        let invalid = pod(&[("role", "app"), (key, "a b")]);
        assert_eq!(
            daemon("", AHEAD, &invalid).await.objection(&served).await,
            ""
        );
    }
    let forged = Pod {
        mirror_of: Some("uid".into()),
        ..sound.clone()
    };
    assert_eq!(
        daemon("", AHEAD, &forged).await.objection(&served).await,
        ""
    );

    let half_refused = pod(&[("role", "app"), ("container-roles", "proxy: other")]);
    assert_eq!(
        objection("--container-roles", "--container-roles", &half_refused).await,
        ""
    );

    let fickle = daemon("", AHEAD, &pod(&[("role", "other")])).await.gate;
    let losses = fickle.losses(&served).await;
    assert_eq!(losses.len(), 1);
    fickle.roster.on_pods(put(sound.clone())).await;
    assert!(fickle.judge(losses, &[]).is_ok());

    let failing = daemon("", AHEAD, &sound).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    *failing.source.fault.lock() = Some(FailureKind::Denied);
    tokio::time::sleep(Duration::from_mins(31)).await;
    assert!(failing.gate.roster.get("uid").unwrap().is_served());
    assert!(failing.serving().await.pods.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_is_read_during_the_proof_hides_no_loss_and_makes_none() {
    let pod = pod(&[("role", "app")]);
    let served = daemon("", AHEAD, &pod).await.serving().await;
    for (delay, fault, cause) in [
        (1, None, None),
        (1, Some(FailureKind::Denied), Some("a fault")),
        (60, Some(FailureKind::Denied), Some("namespace")),
    ] {
        let Daemon { gate, source } = daemon("", AHEAD, &pod).await;
        let shop = gate.roster.facts_to_store().namespaces.remove(0);
        gate.roster.on_namespaces(Change::Gone(shop.clone())).await;
        *source.fault.lock() = fault;
        let read = async {
            tokio::time::sleep(Duration::from_secs(delay)).await;
            gate.roster.on_namespaces(Change::Put(shop)).await;
        };
        let (losses, ()) = tokio::join!(gate.losses(&served), read);
        match (gate.judge(losses, &[]), cause) {
            (Ok(_), None) => {}
            (Err(blocked), Some(cause)) => assert!(blocked.losses.contains(cause), "{blocked}"),
            (Ok(_), Some(cause)) => panic!("after {delay} s, {cause:?} stopped nothing"),
            (Err(blocked), None) => panic!("after {delay} s: {blocked}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cached_session_does_not_vouch_for_its_source() {
    let pod = pod(&[("role", "app")]);
    let new = daemon("", AHEAD, &pod).await;
    let served = new.serving().await;
    assert_eq!(new.objection(&served).await, "");
    new.source.set_down(true);
    assert!(new.objection(&served).await.contains("a fault"));

    *new.source.fault.lock() = Some(FailureKind::Denied);
    assert_eq!(new.objection(&served).await, "");
    let as_another = Serving {
        principal: Some("another".into()),
        ..served
    };
    assert!(new.objection(&as_another).await.contains("a fault"));
}

#[tokio::test(start_paused = true)]
async fn a_server_calls_sts_only_for_requests_that_change() {
    let pod = pod(&[("role", "app")]);
    let served = daemon("", Fetch::OnDemand, &pod).await.serving().await;
    for (flags, calls) in [("", 0), ("--session-tags=namespace", 1)] {
        let new = daemon(flags, Fetch::OnDemand, &pod).await;
        assert_eq!(new.objection(&served).await, "");
        assert_eq!(new.source.calls.lock().len(), calls);
    }
}
