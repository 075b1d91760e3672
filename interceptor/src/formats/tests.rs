//! What earlier releases really wrote is read, and written again with nothing lost or changed.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    admin::{Answer, Command},
    checkpoint::Checkpoint,
    inventory::Inventory,
    readiness::Outstanding,
    report::{
        Check, Explanation, Flushed, Holder, PlannedWorkload, Removed, RulesHealth, Status, Tailed,
    },
    server::{Delegation, Failure, Replica, Session},
    serving::Serving,
    wires::LeftWires,
};
use crate::{
    model::{self, Versioned},
    policy::{Facts, NamespaceRules},
    settings::tests::policy,
};

/// Each line of a fixture.
fn written(name: &str) -> Vec<Value> {
    let path = format!("{}/fixtures/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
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
    survives::<Command>("0.1.0/admin-commands");
    survives::<Answer<Outstanding>>("0.2.0/admin-ready");
    survives::<Answer<Serving>>("0.2.0/admin-serving");
    survives::<Answer<Inventory>>("0.2.0/admin-inventory");
    survives::<Answer<RulesHealth>>("0.2.0/admin-rules");
    survives::<Answer<Vec<Holder>>>("0.2.0/admin-holders");
    survives::<Answer<Status>>("0.2.0/admin-status");
    survives::<Answer<Explanation>>("0.2.0/admin-explain");
}

#[test]
fn the_commands_output() {
    survives::<Vec<Status>>("0.2.0/status");
    survives::<Explanation>("0.2.0/explain");
    survives::<Tailed>("0.1.0/tail");
    survives::<Vec<Flushed>>("0.1.0/flush");
    survives::<Vec<PlannedWorkload>>("0.1.0/plan");
    survives::<Vec<Check>>("0.1.0/preflight");
    survives::<Removed>("0.1.0/detach");
}

#[test]
fn the_servers_requests_replies_and_directory() {
    survives_as::<Delegation, model::Delegation>("0.1.0/server-requests");
    survives_as::<Session, model::Session>("0.1.0/server-sessions");
    survives_as::<Failure, model::Failure>("0.1.0/server-failures");
    survives::<Replica>("0.1.0/directory");
}

#[test]
fn the_run_folder() {
    survives::<Checkpoint>("0.1.0/checkpoint");
    survives::<Checkpoint>("0.2.0/checkpoint");
    survives::<LeftWires>("0.2.0/wires");
}

/// A server answers only an agent that has seen the same annotations.
#[test]
fn the_digest_of_annotations() {
    let policy = policy(&[]);
    let with_server = Checkpoint::parse(
        written("0.1.0/checkpoint")
            .pop()
            .unwrap()
            .to_string()
            .as_bytes(),
    )
    .unwrap();
    let namespaces: Vec<Versioned<model::Namespace>> =
        with_server.namespaces.into_iter().map(Into::into).collect();
    let pods: Vec<Versioned<model::Pod>> = with_server.pods.into_iter().map(Into::into).collect();
    for request in written("0.1.0/server-requests") {
        let pod = pods
            .iter()
            .map(|stored| &stored.object)
            .find(|pod| request["podUid"] == pod.uid)
            .unwrap();
        let namespace = namespaces
            .iter()
            .map(|stored| &stored.object)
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
