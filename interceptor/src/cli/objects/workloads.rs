//! Finds what makes pods, in objects of any kind. No role annotation is passed over.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use serde_json::{Value, json};

use super::{namespace_of, read, title};
use crate::model::Pod;

/// More than any chain of real owners. It ends a circle.
const MOST_OWNERS: usize = 8;
/// Where pods, and most things that make them, name their service account.
pub const ACCOUNT_KEYS: [&str; 2] = ["serviceAccountName", "serviceAccount"];

/// A pod, or the template of something that makes pods.
pub struct Workload<'a> {
    pub object: &'a Value,
    /// `Kind/name`, and the place in it if it has several.
    pub title: String,
    pub pod: Pod,
    /// It is a role annotation that stands in no pod template, so the rest of the pod is a guess.
    pub is_guessed: bool,
}

/// A part of an object that is, or may become, a pod.
struct Found {
    place: String,
    template: Value,
    is_guessed: bool,
}

/// Whether `key` is a key anywhere in the value.
pub fn mentions(value: &Value, key: &str) -> bool {
    match value {
        Value::Object(fields) => {
            fields.contains_key(key) || fields.values().any(|field| mentions(field, key))
        }
        Value::Array(items) => items.iter().any(|item| mentions(item, key)),
        _ => false,
    }
}

/// Of a ConfigMap: each role that a text gives as `role_key`, in YAML, JSON or TOML, with the text's own key.
pub fn roles_in_texts<'a>(object: &'a Value, role_key: &str) -> Vec<(&'a str, &'a str)> {
    const QUOTES: [char; 4] = [' ', '"', '\'', '\\'];
    let value_in = |rest: &'a str| {
        let assigned = rest.trim_start_matches(QUOTES).strip_prefix([':', '='])?;
        let ends = ['"', '\'', '\\', ',', '}', '#', '\r', '\n'];
        Some(
            assigned
                .trim_start_matches(QUOTES)
                .split(ends)
                .next()?
                .trim(),
        )
    };
    let texts = object["data"]
        .as_object()
        .filter(|_| object["kind"] == "ConfigMap");
    let mut roles = Vec::new();
    for (name, text) in texts.into_iter().flatten() {
        let after_key = text.as_str().unwrap_or_default().split(role_key).skip(1);
        roles.extend(
            after_key
                .filter_map(value_in)
                .map(|role| (name.as_str(), role)),
        );
    }
    roles
}

/// Each once: what an owner makes is left out, unless its role or account differs from the owner's.
pub fn among<'a>(objects: &'a [Value], role_key: &str) -> Result<Vec<Workload<'a>>> {
    each_once(objects, role_key, |object| of_object(object, role_key))
}

/// The same, with a bare pod for each account that an object names without any pod template, as a workflow does.
pub fn with_bare_accounts<'a>(objects: &'a [Value], role_key: &str) -> Result<Vec<Workload<'a>>> {
    each_once(objects, role_key, |object| {
        let bare = |account: &str| Workload {
            object,
            title: title(object),
            pod: Pod {
                namespace: namespace_of(object),
                service_account: account.into(),
                ..Pod::default()
            },
            is_guessed: false,
        };
        let mut workloads = of_object(object, role_key)?;
        if workloads.is_empty() {
            workloads.extend(accounts_in(&object["spec"]).into_iter().map(bare));
        }
        Ok(workloads)
    })
}

fn each_once<'a>(
    objects: &'a [Value],
    role_key: &str,
    workloads_of: impl Fn(&'a Value) -> Result<Vec<Workload<'a>>>,
) -> Result<Vec<Workload<'a>>> {
    let by_title: HashMap<_, _> = objects
        .iter()
        .map(|object| ((namespace_of(object), title(object)), object))
        .collect();
    // The titles of its owner, of that one's owner and so on.
    let owners = |object: &Value| {
        let namespace = namespace_of(object);
        let next = |owner: &String| owner_of(by_title.get(&(namespace.clone(), owner.clone()))?);
        std::iter::successors(owner_of(object), next)
            .take(MOST_OWNERS)
            .collect::<Vec<_>>()
    };
    let is_retired =
        |object: &Value| object["kind"] == "ReplicaSet" && object["spec"]["replicas"] == 0;
    let mut in_order: Vec<_> = objects
        .iter()
        .filter(|object| !is_retired(object))
        .map(|object| (owners(object), object))
        .collect();
    in_order.sort_by_key(|(owners, _)| owners.len());

    let mut seen = HashSet::new();
    let mut workloads = Vec::new();
    for (mut owners, object) in in_order {
        let is_owned = !owners.is_empty();
        let root = owners.pop().unwrap_or_else(|| title(object));
        for workload in workloads_of(object)? {
            let likeness = (
                workload.pod.namespace.clone(),
                root.clone(),
                workload.pod.service_account.clone(),
                workload.pod.annotations.get(role_key).cloned(),
            );
            if seen.insert(likeness) || !is_owned {
                workloads.push(workload);
            }
        }
    }
    Ok(workloads)
}

fn accounts_in(value: &Value) -> BTreeSet<&str> {
    match value {
        Value::Object(fields) => {
            let below = fields.values().flat_map(accounts_in);
            let here = ACCOUNT_KEYS.iter().filter_map(|key| value[key].as_str());
            below.chain(here).collect()
        }
        Value::Array(items) => items.iter().flat_map(accounts_in).collect(),
        _ => BTreeSet::new(),
    }
}

/// A static pod's mirror is its node's, which makes no pods.
fn owner_of(object: &Value) -> Option<String> {
    let owner = object["metadata"]["ownerReferences"]
        .as_array()?
        .iter()
        .find(|owner| owner["kind"] != "Node")?;
    Some(format!(
        "{}/{}",
        owner["kind"].as_str()?,
        owner["name"].as_str()?
    ))
}

fn of_object<'a>(object: &'a Value, role_key: &str) -> Result<Vec<Workload<'a>>> {
    let mut found = Vec::new();
    search(object, "", &Value::Null, role_key, &mut found);
    found.extend(
        roles_in_texts(object, role_key)
            .into_iter()
            .map(|(name, role)| Found {
                place: format!(".data.{name}"),
                template: json!({"metadata": {"annotations": {role_key: role}}}),
                is_guessed: true,
            }),
    );
    // Beside a template, an annotation on the object itself is a slip, which gets a warning.
    if found.len() > 1 {
        found.retain(|found| found.place != ".metadata.annotations");
    }
    let has_several = found.len() > 1;
    let workload = |Found {
                        place,
                        template,
                        is_guessed,
                    }| {
        let pod = Pod {
            namespace: namespace_of(object),
            ..read(&template, object)?
        };
        let title = if has_several {
            format!("{} {place}", title(object))
        } else {
            title(object)
        };
        Ok(Workload {
            object,
            title,
            pod,
            is_guessed,
        })
    };
    found.into_iter().map(workload).collect()
}

/// `account` is the nearest one that is named above this place.
fn search(value: &Value, place: &str, account: &Value, role_key: &str, found: &mut Vec<Found>) {
    let place_of = |step: &dyn std::fmt::Display| format!("{place}.{step}");
    match value {
        Value::Object(_)
            if value["spec"]["containers"].is_array()
                && (!place.is_empty() || value["kind"] == "Pod") =>
        {
            found.push(Found {
                place: place.into(),
                template: value.clone(),
                is_guessed: false,
            });
        }
        Value::Object(fields) if fields.contains_key(role_key) => {
            let texts = fields.iter().filter(|(_, field)| field.is_string());
            let annotations: Value = texts
                .map(|(key, text)| (key.clone(), text.clone()))
                .collect();
            let template = json!({"metadata": {"annotations": annotations}, "spec": {"serviceAccountName": account}});
            found.push(Found {
                place: place.into(),
                template,
                is_guessed: true,
            });
        }
        Value::Object(fields) => {
            let named = ACCOUNT_KEYS
                .iter()
                .find_map(|key| fields.get(*key).filter(|name| name.is_string()));
            for (key, field) in fields {
                search(
                    field,
                    &place_of(key),
                    named.unwrap_or(account),
                    role_key,
                    found,
                );
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                search(item, &place_of(&index), account, role_key, found);
            }
        }
        _ => {}
    }
}
