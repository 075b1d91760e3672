//! The truth: the cluster's objects, and what people do to them.
//!
//! A role that is withdrawn is never allowed again, a label never comes off, and each denial has a new
//! name. So a "no" that is lost cannot be mistaken for an older "yes" that arrives late.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::api_server::{ApiServer, CHART_RULES, Kind};
use crate::policy::{ALLOWED_ROLES, ROLE, RulesConfigMap};

pub const NAMESPACES: [&str; 2] = ["shop", "bank"];
/// It has no pods on the node until [`Change::StartLatePods`].
pub const LATE: &str = "late";
pub const ACCOUNTS: [&str; 3] = ["web", "batch", "admin"];
pub const LABELS: [&str; 3] = ["red", "green", "blue"];
/// One for each account in each namespace. The first is `shop/web`.
pub const PODS: usize = NAMESPACES.len() * ACCOUNTS.len();

/// What a person does. A pod is named by its place.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    StartLatePods,
    ReplacePod(usize),
    RestartContainer(usize),
    LabelPod(usize, &'static str),
    WithdrawRole(usize),
    AllowAnotherRole(&'static str),
    Deny(&'static str, Target),
    /// The oldest.
    LiftDenial,
    /// In a source of its own.
    Revoke(&'static str, Target),
    /// The oldest.
    LiftRevocation,
    AddRuleWithNewLabel,
    AddInvalidRule,
    /// The newest, which makes the rules invalid.
    MistypeDenial,
    MendRules,
}

/// The pods of a namespace that a denial is for.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    Account(&'static str),
    Label(&'static str),
}

#[derive(Clone)]
pub struct Pod {
    pub uid: String,
    pub namespace: &'static str,
    account: &'static str,
    pub role: String,
    labels: BTreeSet<&'static str>,
    restarts: usize,
}

#[derive(Clone)]
pub struct Denial {
    pub name: String,
    namespace: &'static str,
    pub target: Target,
    is_mistyped: bool,
}

impl Denial {
    pub fn matches(&self, pod: &Pod) -> bool {
        let is_target = match self.target {
            Target::Account(account) => account == pod.account,
            Target::Label(label) => pod.labels.contains(label),
        };
        is_target && self.namespace == pod.namespace
    }

    fn rule(&self) -> Value {
        let mut selector = match self.target {
            Target::Account(account) => json!({"serviceAccount": account}),
            Target::Label(label) => json!({"podLabels": {label: "yes"}}),
        };
        selector["namespace"] = self.namespace.into();
        let deny = if self.is_mistyped { "denny" } else { "deny" };
        json!({"name": self.name.rsplit('/').next(), "match": selector, deny: true})
    }

    fn config_map(&self) -> Value {
        config_map(
            self.name.split('/').next().unwrap(),
            &json!([self.rule()]).to_string(),
        )
    }
}

/// One version of the chart's ConfigMap.
pub struct Edition {
    pub text: String,
    pub valid_denials: Vec<Denial>,
}

#[derive(Default)]
pub struct Cluster {
    pub api: ApiServer,
    pub pods: Vec<Pod>,
    /// By version.
    pub editions: BTreeMap<u64, Edition>,
    /// Every denial that there ever was.
    pub denials: Vec<Denial>,
    /// The names of those that usable rules have left out.
    pub lifted: BTreeSet<String>,
    withdrawn_roles: BTreeSet<String>,
    written_denials: Vec<Denial>,
    revocations: Vec<Denial>,
    other_rules: Vec<Value>,
    has_invalid_rule: bool,
    /// Makes names unique.
    changes: usize,
}

impl Cluster {
    /// Every pod is allowed its role, and there are no rules.
    pub fn new() -> Self {
        let mut cluster = Self::default();
        cluster.publish_namespace(LATE);
        for namespace in NAMESPACES {
            cluster.publish_namespace(namespace);
            cluster.start_pods(namespace);
        }
        cluster.publish_rules();
        cluster
    }

    pub fn is_withdrawn(&self, pod: &Pod) -> bool {
        self.withdrawn_roles.contains(&pod.role)
    }

    /// Whether an administrator has ever said no to it.
    pub fn has_refused(&self, pod: &Pod) -> bool {
        self.is_withdrawn(pod) || self.denials.iter().any(|denial| denial.matches(pod))
    }

    /// Whether the pod is to get nothing, once the rules are usable.
    pub fn refuses(&self, pod: &Pod) -> bool {
        let mut denials = self.written_denials.iter().chain(&self.revocations);
        self.is_withdrawn(pod) || denials.any(|denial| denial.matches(pod))
    }

    pub fn change(&mut self, change: Change) {
        self.changes += 1;
        let name = format!("n{}", self.changes);
        match change {
            Change::StartLatePods if self.pods.len() > PODS => return,
            Change::StartLatePods => return self.start_pods(LATE),
            Change::ReplacePod(place) => {
                let pod = &mut self.pods[place];
                self.api.delete(Kind::Pods, pod.object());
                pod.uid = name;
                pod.labels.clear();
                return self.publish_pod(place);
            }
            Change::RestartContainer(place) => {
                self.pods[place].restarts += 1;
                return self.publish_pod(place);
            }
            Change::LabelPod(place, label) => {
                self.pods[place].labels.insert(label);
                return self.publish_pod(place);
            }
            Change::WithdrawRole(place) => {
                self.withdrawn_roles.insert(self.pods[place].role.clone());
                return self.publish_namespace(self.pods[place].namespace);
            }
            Change::AllowAnotherRole(namespace) => return self.publish_namespace(namespace),
            Change::Deny(namespace, target) => {
                let denial = self.denial(name, namespace, target);
                self.written_denials.insert(0, denial);
            }
            Change::Revoke(namespace, target) => {
                let denial = self.denial(format!("{name}/{name}"), namespace, target);
                self.api.put(Kind::ConfigMaps, denial.config_map());
                return self.revocations.insert(0, denial);
            }
            Change::LiftRevocation => {
                if let Some(denial) = self.revocations.pop() {
                    self.api.delete(Kind::ConfigMaps, denial.config_map());
                    self.lifted.insert(denial.name);
                }
                return;
            }
            Change::LiftDenial => drop(self.written_denials.pop()),
            Change::AddRuleWithNewLabel => self.other_rules.push(json!({
                "name": name,
                "match": {"namespace": NAMESPACES[0], "podLabels": {&name: "yes"}},
                "metadata": ["meta-data/ami-id"],
            })),
            Change::AddInvalidRule => self.has_invalid_rule = true,
            Change::MistypeDenial => {
                if let Some(denial) = self.written_denials.first_mut() {
                    denial.is_mistyped = true;
                }
            }
            Change::MendRules => {
                self.has_invalid_rule = false;
                for denial in &mut self.written_denials {
                    denial.is_mistyped = false;
                }
            }
        }
        self.publish_rules();
    }

    fn denial(&mut self, name: String, namespace: &'static str, target: Target) -> Denial {
        let denial = Denial {
            name,
            namespace,
            target,
            is_mistyped: false,
        };
        self.denials.push(denial.clone());
        denial
    }

    fn start_pods(&mut self, namespace: &'static str) {
        for account in ACCOUNTS {
            self.pods.push(Pod {
                uid: format!("{namespace}-{account}"),
                namespace,
                account,
                role: format!("{namespace}-{account}"),
                labels: BTreeSet::new(),
                restarts: 0,
            });
            self.publish_pod(self.pods.len() - 1);
        }
    }

    fn publish_pod(&self, place: usize) {
        self.api.put(Kind::Pods, self.pods[place].object());
    }

    /// Each time it also allows a role that nobody asks for, so that its annotation changes.
    fn publish_namespace(&self, name: &str) {
        let mut roles = Vec::from(ACCOUNTS.map(|account| format!("{name}-{account}")));
        roles.retain(|role| !self.withdrawn_roles.contains(role));
        roles.push(format!("unused-{}", self.changes));
        let annotations = json!({ALLOWED_ROLES: json!(roles).to_string()});
        let object = json!({"metadata": {"name": name, "annotations": annotations}});
        self.api.put(Kind::Namespaces, object);
    }

    fn publish_rules(&mut self) {
        let mut rules = self.other_rules.clone();
        rules.extend(self.written_denials.iter().map(Denial::rule));
        let invalid = json!({"name": "invalid", "match": {"namespace": NAMESPACES[0]}});
        rules.extend(self.has_invalid_rule.then_some(invalid));
        let text = json!(rules).to_string();
        let version = self
            .api
            .put(Kind::ConfigMaps, config_map(CHART_RULES, &text));

        let mut valid_denials = self.written_denials.clone();
        valid_denials.retain(|denial| !denial.is_mistyped);
        if !self.has_invalid_rule && valid_denials.len() == self.written_denials.len() {
            let names = |denials: &[Denial]| -> BTreeSet<_> {
                denials.iter().map(|denial| denial.name.clone()).collect()
            };
            self.lifted =
                &(&names(&self.denials) - &names(&valid_denials)) - &names(&self.revocations);
        }
        let edition = Edition {
            text,
            valid_denials,
        };
        self.editions.insert(version, edition);
    }
}

fn config_map(name: &str, rules: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {RulesConfigMap::KEY: rules}})
}

impl Pod {
    fn object(&self) -> Value {
        let labels: BTreeMap<_, _> = self.labels.iter().map(|&label| (label, "yes")).collect();
        let container = format!("containerd://{}", self.restarts);
        json!({
            "metadata": {
                "uid": self.uid,
                "name": self.uid,
                "namespace": self.namespace,
                "labels": labels,
                "annotations": {ROLE: self.role},
            },
            "spec": {
                "nodeName": super::NODE,
                "serviceAccountName": self.account,
                "containers": [{"name": "app"}],
            },
            "status": {"containerStatuses": [{"name": "app", "containerID": container}]},
        })
    }
}
