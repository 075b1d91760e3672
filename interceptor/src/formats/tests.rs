//! What version 0.1.0 really wrote is read, and written again with nothing lost or changed.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    admin::{Answer, Command},
    checkpoint::Checkpoint,
    readiness::Outstanding,
    report::{Check, Explanation, Flushed, PlannedWorkload, Removed, Status, Tailed},
    server::{Delegation, Failure, Replica, Session},
};
use crate::{
    model,
    policy::{Facts, NamespaceRules},
    settings::tests::policy,
};

/// Each line of a fixture.
fn written(name: &str) -> Vec<Value> {
    let path = format!("{}/fixtures/0.1.0/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let values: Vec<_> = text
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(!values.is_empty(), "{name} is empty");
    values
}

/// Only fields may have been added.
#[track_caller]
fn assert_keeps(now: &Value, then: &Value) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (name, value) in then {
                assert_keeps(
                    now.get(name).unwrap_or_else(|| panic!("{name} is gone")),
                    value,
                );
            }
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter()
                .zip(then)
                .for_each(|(now, then)| assert_keeps(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

fn survives<T: Serialize + DeserializeOwned>(name: &str) {
    survives_as::<T, T>(name);
}

/// It also passes through the type `Inner`.
fn survives_as<T: Serialize + DeserializeOwned + From<Inner>, Inner: From<T>>(name: &str) {
    for then in written(name) {
        let read = Inner::from(T::deserialize(&then).unwrap());
        assert_keeps(&serde_json::to_value(T::from(read)).unwrap(), &then);
    }
}

#[test]
fn the_admin_socket() {
    survives::<Command>("admin-commands");
    survives::<Answer<Outstanding>>("admin-ready");
    survives::<Answer<Vec<String>>>("admin-served");
    survives::<Answer<Status>>("admin-status");
    survives::<Answer<Explanation>>("admin-explain");
}

#[test]
fn the_commands_output() {
    survives::<Vec<Status>>("status");
    survives::<Explanation>("explain");
    survives::<Tailed>("tail");
    survives::<Vec<Flushed>>("flush");
    survives::<Vec<PlannedWorkload>>("plan");
    survives::<Vec<Check>>("preflight");
    survives::<Removed>("detach");
}

#[test]
fn the_servers_requests_replies_and_directory() {
    survives_as::<Delegation, model::Delegation>("server-requests");
    survives_as::<Session, model::Session>("server-sessions");
    survives_as::<Failure, model::Failure>("server-failures");
    survives::<Replica>("directory");
}

#[test]
fn the_checkpoint() {
    survives::<Checkpoint>("checkpoint");
}

/// A server answers only an agent that has seen the same annotations.
#[test]
fn the_digest_of_annotations() {
    let policy = policy(&[]);
    let with_server =
        Checkpoint::parse(written("checkpoint").pop().unwrap().to_string().as_bytes()).unwrap();
    let namespaces: Vec<model::Namespace> =
        with_server.namespaces.into_iter().map(Into::into).collect();
    let pods: Vec<model::Pod> = with_server.pods.into_iter().map(Into::into).collect();
    for request in written("server-requests") {
        let pod = pods
            .iter()
            .find(|pod| request["podUid"] == pod.uid)
            .unwrap();
        let namespace = namespaces
            .iter()
            .find(|namespace| namespace.name == pod.namespace)
            .unwrap();
        let rules = NamespaceRules::new(namespace.annotations.clone(), [].into());
        let facts = Facts {
            pod,
            namespace: Some(&rules),
            ..Facts::new(pod, None)
        };
        assert_eq!(policy.digest(facts), request["annotations"]);
    }
}
