//! One policy with its rules, and the objects that its decisions rest on.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde_json::Value;

use super::{namespace_of, of_kind, read};
use crate::{
    model::{Namespace, Pod, ServiceAccount},
    policy::{Facts, NamespaceRules, Policy, RulesInForce},
};

/// The API server adds it to every namespace.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// One side of a comparison. Each has its own namespaces, since each policy compiles them in its own way.
pub struct Side {
    pub policy: Policy,
    pub rules: RulesInForce,
    pub namespaces: HashMap<String, NamespaceRules>,
    /// By namespace and name.
    pub accounts: BTreeMap<(String, String), ServiceAccount>,
}

impl Side {
    /// With the namespaces and the service accounts among `objects`.
    pub fn new(policy: Policy, rules: RulesInForce, objects: &[Value]) -> Result<Self> {
        let mut side = Self {
            policy,

            rules,
            namespaces: HashMap::new(),
            accounts: BTreeMap::new(),
        };
        for object in of_kind(objects, "Namespace") {
            let Namespace {
                name,
                annotations,
                mut labels,
            } = read(object, object)?;
            labels.insert(NAME_LABEL.into(), name.clone());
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

    /// Calls `read` with [`Self::facts`], in which a namespace or an account that is missing is a bare one.
    pub fn with_bare_facts<T>(&self, pod: &Pod, read: impl FnOnce(Facts) -> T) -> T {
        let labels = [(NAME_LABEL.into(), pod.namespace.clone())];
        let namespace = NamespaceRules::new([].into(), labels.into());
        let account = ServiceAccount::default();
        let facts = self.facts(pod);
        read(Facts {
            namespace: facts.namespace.or(Some(&namespace)),
            service_account: facts.service_account.or(Some(&account)),
            ..facts
        })
    }

    /// What a decision about this pod rests on.
    pub fn facts<'a>(&'a self, pod: &'a Pod) -> Facts<'a> {
        Facts {
            pod,
            namespace: self.namespaces.get(&pod.namespace),
            service_account: self
                .accounts
                .get(&(pod.namespace.clone(), pod.service_account.clone())),
            rules: &self.rules,
        }
    }
}
