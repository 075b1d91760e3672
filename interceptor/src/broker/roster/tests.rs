//! What the simulation has no step for: a restored etcd, labels that come off, and the allowance of sessions.

use std::sync::Arc;

use super::{Roster, StoredFacts};
use crate::{
    broker::tests::{FakeSource, roster},
    cluster::Change,
    model::{Few, Namespace, Pod, Versioned},
    policy::{ALLOWED_ROLES, AccessRules, Decision, Policy, ROLE, RulesInForce},
    settings::tests::policy,
    support::clock::Moment,
};

const DENY: &str = "[{name: stop, match: {namespace: shop}, deny: true}]";

fn shop(allowed: &str, version: u64) -> Versioned<Namespace> {
    let object = Namespace {
        name: "shop".into(),
        annotations: [(ALLOWED_ROLES.into(), allowed.into())].into(),
        ..Namespace::default()
    };
    Versioned { object, version }
}

fn pod(role: &str, version: u64) -> Versioned<Pod> {
    let object = Pod {
        uid: "uid".into(),
        namespace: "shop".into(),
        annotations: Few::from_iter([(ROLE.into(), role.into())]),
        ..Pod::default()
    };
    Versioned { object, version }
}

fn rules(text: &str, version: u64) -> RulesInForce {
    RulesInForce::of(AccessRules::parse(text).unwrap().into(), version)
}

/// Its one pod has the role `app`. All is at version 100.
async fn serving(policy: Policy, source: Arc<FakeSource>) -> Arc<Roster> {
    let roster = roster(policy, source);
    roster.on_rules(rules("[]", 100), Moment::now()).await;
    roster.on_namespaces(Change::Put(shop("app", 100))).await;
    roster.on_pods(Change::Put(pod("app", 100))).await;
    roster
}

fn is_granted(roster: &Roster) -> bool {
    let entry = roster.get("uid").unwrap();
    let (_, assignment) = entry.assignments().next().unwrap();
    matches!(assignment.decision, Decision::Granted(_)) && assignment.leased().is_some()
}

#[tokio::test(start_paused = true)]
async fn an_older_version_counts_only_if_it_was_asked_for_later() {
    let before = Moment::now();
    let roster = serving(policy(&[]), FakeSource::new()).await;
    roster.on_checkpoint(StoredFacts::default()).await;
    let take_older = async |kind, asked| match kind {
        "pods" => {
            roster
                .on_pods(Change::All(vec![pod("x", 5)], asked, 0))
                .await
        }
        "rules" => roster.on_rules(rules(DENY, 5), asked).await,
        _ => (roster.on_namespaces(Change::All(vec![shop("x", 5)], asked, 0))).await,
    };
    for kind in ["pods", "namespaces", "rules"] {
        take_older(kind, before).await;
        assert!(is_granted(&roster), "a slow list of {kind}");
        take_older(kind, Moment::now()).await;
        assert!(!is_granted(&roster), "{kind} from a restored etcd");

        roster.on_rules(rules("[]", 100), Moment::now()).await;
        roster.on_namespaces(Change::Put(shop("app", 100))).await;
        roster.on_pods(Change::Put(pod("app", 100))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_does_not_bring_back_a_deleted_pod() {
    let roster = serving(policy(&[]), FakeSource::new()).await;
    let stored = roster.facts_to_store();
    roster.on_pods(Change::Gone(pod("app", 101))).await;
    roster.on_checkpoint(stored).await;
    assert!(roster.get("uid").is_none());
}

#[tokio::test(start_paused = true)]
async fn an_administrators_edits_use_up_no_pods_allowance() {
    let roster = serving(policy(&[]), FakeSource::new()).await;
    for edit in 1..100 {
        let session = format!("session: {{tags: {{edit: n{edit}}}}}");
        let text = format!("[{{name: tags, match: {{namespace: shop}}, {session}}}]");
        roster
            .on_rules(rules(&text, 100 + edit), Moment::now())
            .await;
        assert!(is_granted(&roster), "after {edit} edits");
    }
}

#[tokio::test(start_paused = true)]
async fn the_servers_session_outlasts_an_edit_only_if_it_is_still_granted() {
    for (allowed, role, keeps_it) in [
        ("app, other", "app", true),
        ("app, other", "other", false),
        ("other", "app", false),
    ] {
        let server = FakeSource::new();
        let delegating = Policy {
            delegate: true,
            ..policy(&[])
        };
        let roster = serving(delegating, server.clone()).await;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;

        server.set_down(true);
        let mut changed = pod(role, 102);
        changed.object.privileged = true;
        tokio::join!(
            roster.on_namespaces(Change::Put(shop(allowed, 101))),
            roster.on_pods(Change::Put(changed)),
        );
        let is_served = roster.get("uid").unwrap().is_served();
        assert_eq!(is_served, keeps_it, "{role} among {allowed}");
    }
}

const BY_LABEL: &str = "[{name: stop, match: {namespace: shop, podLabels: {a: b}}, deny: true}]";

fn labelled(keys: &[&str], version: u64) -> Versioned<Pod> {
    let mut pod = pod("app", version);
    pod.object.labels = keys.iter().map(|&key| (key.into(), "b".into())).collect();
    pod
}

fn stored(rules: RulesInForce, pod: Versioned<Pod>) -> StoredFacts {
    StoredFacts {
        rules,
        namespaces: Vec::new(),
        pods: vec![pod],
    }
}

#[tokio::test(start_paused = true)]
async fn a_newer_pod_from_an_agent_with_older_rules_keeps_the_label_that_denies_it() {
    let roster = serving(policy(&[]), FakeSource::new()).await;
    roster.on_pods(Change::Put(labelled(&["a"], 101))).await;
    roster.on_rules(rules(BY_LABEL, 102), Moment::now()).await;
    roster
        .on_checkpoint(stored(rules("[]", 100), labelled(&[], 103)))
        .await;
    assert!(!is_granted(&roster));
}

#[tokio::test(start_paused = true)]
async fn an_older_pod_lends_only_the_labels_that_we_have_not_kept() {
    let roster = serving(policy(&[]), FakeSource::new()).await;
    roster.on_rules(rules(BY_LABEL, 102), Moment::now()).await;
    let theirs = rules(&BY_LABEL.replace("a: b", "a: b, c: b"), 99);
    assert!(
        roster
            .on_checkpoint(stored(theirs, labelled(&["a", "c"], 99)))
            .await
    );
    assert_eq!(
        roster.get("uid").unwrap().pod.labels,
        labelled(&["c"], 0).object.labels
    );
}

#[tokio::test(start_paused = true)]
async fn a_later_checkpoint_removes_a_pod_while_none_has_been_listed() {
    let roster = roster(policy(&[]), FakeSource::new());
    let mut other = pod("app", 101);
    other.object.uid = "other".into();
    for pod in [pod("app", 100), other] {
        roster
            .on_checkpoint(stored(RulesInForce::default(), pod))
            .await;
    }
    assert!(roster.get("uid").is_none() && roster.get("other").is_some());
}
