//! Which settings differ between two releases, and which of those open more.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::cli::{daemon_flags::Settings, values::Values};

/// One setting that differs.
pub struct SettingChange {
    pub told: String,
    pub widens: bool,
}

/// The agents' first, and then what differs only for the server.
pub fn between(before: &Settings, after: &Settings) -> Vec<SettingChange> {
    let mut changes = Vec::<SettingChange>::new();
    let daemons = before.effective.iter().zip(&after.effective);
    for (whose, (before, after)) in ["", "the server's "].into_iter().zip(daemons) {
        // That the server comes or goes shows in the agents' --server-directory.
        let absent = before.is_empty() || after.is_empty();
        let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        for name in names.into_iter().filter(|_| !absent) {
            let [old, new] = [before, after].map(|settings| texts(settings.get(name)));
            let told = format!("--{name} changes from {} to {}", listed(&old), listed(&new));
            if old != new && !changes.iter().any(|change| change.told == told) {
                changes.push(SettingChange {
                    told: format!("{whose}{told}"),
                    widens: widens(name, &old, &new),
                });
            }
        }
    }
    changes
}

/// Of the values that are no flags, but can leave a node without an agent, or change what one does.
pub fn beyond_flags(base: &Values, values: &Values) -> impl Iterator<Item = SettingChange> {
    let (Values(before), Values(after)) = (base, values);
    let opens = |key: &&str| match *key {
        "enabled" => after[key] == false,
        "rbac" => base.follow_other_sources() && !values.follow_other_sources(),
        "onUninstall" => after[key] == "detach",
        _ => true,
    };
    let keys = [
        "enabled",
        "rbac",
        "onUninstall",
        "nodeSelector",
        "tolerations",
        "affinity",
        "extraEnv",
        "credentials",
    ];
    keys.into_iter()
        .filter(|key| before[key] != after[key])
        .map(move |key| SettingChange {
            told: format!("{key} changes from {} to {}", before[key], after[key]),
            widens: opens(&key),
        })
}

/// Exemptions and the default role are rules, and are compared as those.
fn widens(name: &str, old: &BTreeSet<String>, new: &BTreeSet<String>) -> bool {
    match name {
        "namespace-restrictions" | "exact-namespace-rules" | "require-imdsv2" => {
            old.contains("true") || old.is_empty() && new.contains("false")
        }
        "namespace-annotations"
        | "audit"
        | "role-chaining"
        | "container-roles"
        | "web-identity"
        | "harmless-metadata"
        | "off-ec2"
        | "api-insecure" => new.contains("true"),
        "startup-taint" | "server-directory" => new.is_empty(),
        "rule-sources" => old.contains("true"),
        "uplink-guard" => new.contains("off"),
        "allowed-roles-format" | "permitted-format" => !new.contains("ignore"),
        "allow-metadata"
        | "allow-metadata-regexp"
        | "allow-node-secret"
        | "host-cgroup"
        | "takeover-label"
        | "session-tags" => !new.is_subset(old),
        // The same annotations then mean other roles, or other trust policies count.
        "base-role-arn" | "role-arn-prefix" | "role-key" | "allowed-roles-key"
        | "assume-role-arn" => true,
        _ => false,
    }
}

fn texts(setting: Option<&Value>) -> BTreeSet<String> {
    match setting {
        None => BTreeSet::new(),
        Some(Value::Array(items)) => items.iter().flat_map(|item| texts(Some(item))).collect(),
        Some(Value::String(text)) => [text.clone()].into(),
        Some(other) => [other.to_string()].into(),
    }
}

fn listed(texts: &BTreeSet<String>) -> String {
    if texts.is_empty() {
        return "nothing".into();
    }
    Vec::from_iter(texts.iter().map(String::as_str)).join(" ")
}
