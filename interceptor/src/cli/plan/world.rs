//! The objects that `plan` decides about, read once.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    cluster::{Everything, Object, SharedInterest},
    model::{Namespace, Pod, ServiceAccount},
    policy::{AccessRules, Facts, NamespaceRules, Policy, RulesInForce},
};

/// One side of the comparison. Each has its own namespaces, since each policy compiles them in its own way.
pub struct Side {
    pub policy: Policy,
    pub rules: Arc<AccessRules>,
    in_force: RulesInForce,
    namespaces: HashMap<String, NamespaceRules>,
    accounts: HashMap<(String, String), ServiceAccount>,
}

impl Side {
    /// With the namespaces and the service accounts among `objects`.
    pub fn new(policy: Policy, rules: Arc<AccessRules>, objects: &[Value]) -> Result<Self> {
        let mut side = Self {
            policy,
            in_force: RulesInForce::of(rules.clone(), 0),
            rules,
            namespaces: HashMap::new(),
            accounts: HashMap::new(),
        };
        for object in of_kind(objects, "Namespace") {
            let Namespace {
                name,
                annotations,
                mut labels,
            } = read(object, object)?;
            // The API server adds it to every namespace.
            labels.insert("kubernetes.io/metadata.name".into(), name.clone());
            side.namespaces
                .insert(name, NamespaceRules::new(annotations, labels));
        }
        for object in of_kind(objects, "ServiceAccount") {
            let account: ServiceAccount = read(object, object)?;
            side.accounts
                .insert((namespace_of(object), account.name.clone()), account);
        }
        Ok(side)
    }

    /// What a decision about this pod rests on.
    pub fn facts<'a>(&'a self, pod: &'a Pod) -> Facts<'a> {
        Facts {
            pod,
            namespace: self.namespaces.get(&pod.namespace),
            service_account: self
                .accounts
                .get(&(pod.namespace.clone(), pod.service_account.clone())),
            rules: &self.in_force,
        }
    }
}

/// In the order in which they were read.
pub fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

/// `Kind/name`
pub fn title(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    format!(
        "{}/{}",
        text(&object["kind"]),
        text(&object["metadata"]["name"])
    )
}

/// Reads a `part` of an object. An error names the object.
pub fn parse<T: DeserializeOwned>(part: &Value, of: &Value) -> Result<T> {
    T::deserialize(part).with_context(|| format!("reading {}", title(of)))
}

/// `default` if it names none.
pub fn namespace_of(object: &Value) -> String {
    object["metadata"]["namespace"]
        .as_str()
        .unwrap_or("default")
        .into()
}

/// The same into one of our slim objects.
pub fn read<T: Object>(part: &Value, of: &Value) -> Result<T> {
    let everything: SharedInterest = Arc::new(Everything);
    Ok(T::from_raw(parse(part, of)?, &everything))
}
