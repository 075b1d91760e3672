//! Opening what was stored, whole or damaged.

use std::{fs, sync::Arc};

use super::{
    file::{FILE, SET_ASIDE, save},
    *,
};
use crate::{
    broker::{
        Roster,
        tests::{FakeSource, roster},
    },
    policy::{Policy, RulesConfigMap, RulesInForce},
    settings::tests::policy,
    support::clock::Moment,
};

const VERSION_1: &str = include_str!("../../../fixtures/checkpoint-v1.json");

async fn opened(contents: &str) -> (tempfile::TempDir, Arc<Roster>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FILE), contents).unwrap();
    let source = FakeSource::new();
    source.set_down(true);
    let roster = roster(policy(&[]), source);
    restore(&mut read(&RunDir(folder.path().into())), &roster).await;
    (folder, roster)
}

#[tokio::test(start_paused = true)]
async fn version_1_opens_whole() {
    let (folder, roster) = opened(VERSION_1).await;
    let entry = roster.get("0b5e2f6a-1c3d-4e5f-8a9b-0c1d2e3f4a5b").unwrap();
    let session = entry
        .assignments()
        .next()
        .unwrap()
        .1
        .leased()
        .unwrap()
        .session()
        .unwrap();
    assert_eq!(session.secret_access_key.expose(), "fixture-secret");

    let facts = Checkpoint::parse(VERSION_1.as_bytes()).unwrap().facts;
    let checkpoint = Checkpoint {
        facts,
        ..snapshot(&roster)
    };
    save(&checkpoint, &RunDir(folder.path().into())).unwrap();
    let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(
        json(&fs::read_to_string(folder.path().join(FILE)).unwrap()),
        json(VERSION_1)
    );
}

#[tokio::test(start_paused = true)]
async fn the_rules_and_labels_of_0_2_0_decide_as_they_did() {
    let stored = include_str!("../../../fixtures/0.2.0/checkpoint.jsonl");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FILE), stored.lines().next().unwrap()).unwrap();
    let rules_config_map = RulesConfigMap {
        namespace: "kube-system".into(),
        name: "interceptor-rules".into(),
    };
    let policy = Policy {
        rules_config_map: Some(rules_config_map),
        ..policy(&[])
    };
    let roster = roster(policy, FakeSource::new());
    restore(&mut read(&RunDir(folder.path().into())), &roster).await;

    let named = |name: &str| roster.select(|pod| pod.name == name).remove(0);
    assert!(named("cut").denial().is_some());
    let cart = named("cart");
    let role = cart.leases().next().unwrap().request().role().unwrap();
    assert!(role.to_string().ends_with("role/pay/shop"));

    // They have no version, so a successor that has heard other rules cannot tell which are newer.
    let none = || RulesInForce::of(Arc::default(), 100);
    roster.on_rules(none(), Moment::now()).await;
    assert!(named("cut").denial().is_none());
    let restored = restore(&mut read(&RunDir(folder.path().into())), &roster).await;
    assert!(restored.was_newer && named("cut").denial().is_some());
    roster.on_rules(none(), Moment::now()).await;
    assert!(named("cut").denial().is_none(), "after a list");
}

#[tokio::test(start_paused = true)]
async fn a_torn_or_unknown_checkpoint_is_set_aside() {
    for contents in [
        &VERSION_1[..VERSION_1.len() / 2],
        "",
        &VERSION_1.replacen("\"version\": 1", "\"version\": 2", 1),
    ] {
        let (folder, roster) = opened(contents).await;
        assert!(roster.select(|_| true).is_empty());
        assert_eq!(
            fs::read_to_string(folder.path().join(SET_ASIDE)).unwrap(),
            contents
        );
        assert!(!folder.path().join(FILE).exists());
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_that_is_no_longer_granted_is_dropped() {
    let (_folder, roster) = opened(&VERSION_1.replace(r#"[\"reader\"]"#, "[]")).await;
    assert_eq!(roster.select(|_| true).len(), 1);
    assert!(roster.cache.leases().is_empty());
}
