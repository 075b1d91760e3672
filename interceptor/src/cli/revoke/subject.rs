//! Whom a revocation is for. A tenant can change a pod's name and labels, so it goes by the account.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::{Value, json};

use crate::{
    cli::{
        daemons::{Daemon, Way, ask_all},
        trace::Trace,
    },
    formats::{admin::Command, record::KeyQuery, report::Holder, revocation::Revocation},
    model::{is_object_name, quote},
};

/// What the operator has typed.
pub struct Target {
    pub namespace: String,
    pub pod: Option<String>,
}

/// A namespace, or one service account of it.
#[derive(PartialEq)]
pub struct Subject {
    pub namespace: String,
    pub account: Option<String>,
}

impl Target {
    /// Beside a namespace that is `given` by `-n`, a name alone is a pod's.
    pub fn read(typed: &str, given: Option<&str>) -> Result<Self> {
        let (namespace, pod) = match (typed.trim().split_once('/'), given) {
            (Some(("pod" | "pods" | "po", pod)), Some(given)) => (given, Some(pod)),
            (Some((namespace, _)), Some(given)) if namespace != given => {
                bail!(
                    "{} is not in the namespace {} that -n names",
                    quote(typed),
                    quote(given)
                )
            }
            (Some((namespace, pod)), _) => (namespace, Some(pod)),
            (None, Some(given)) => (given, Some(typed.trim())),
            (None, None) => (typed.trim(), None),
        };
        ensure!(
            is_object_name(namespace) && !namespace.contains('.'),
            "{} is no namespace's name",
            quote(namespace)
        );
        ensure!(
            pod.is_none_or(is_object_name),
            "{} is not NAMESPACE or NAMESPACE/POD",
            quote(typed)
        );
        Ok(Self {
            namespace: namespace.into(),
            pod: pod.map(Into::into),
        })
    }

    /// As `NAMESPACE` or `NAMESPACE/POD`.
    pub fn title(&self) -> String {
        let pod = self.pod.as_ref().map(|pod| format!("/{pod}"));
        self.namespace.clone() + &pod.unwrap_or_default()
    }

    /// A pod's account comes from the API server, or else from the agents, who know of pods that have gone.
    pub async fn subject(&self, way: &Way, agents: &[Daemon]) -> Result<Subject> {
        let mut subject = Subject {
            namespace: self.namespace.clone(),
            account: None,
        };
        if let Some(pod) = &self.pod {
            let mut account = self.account_in_cluster(way, pod).await;
            if account.is_none() {
                account = self.account_on_nodes(agents, pod).await;
            }
            subject.account = Some(account.with_context(|| {
                format!(
                    "no agent knows the pod {}: give the namespace alone",
                    self.title()
                )
            })?);
        }
        Ok(subject)
    }

    async fn account_in_cluster(&self, way: &Way, pod: &str) -> Option<String> {
        let Way::Cluster(client) = way else {
            return None;
        };
        let pod = Api::<Pod>::namespaced(client.clone(), &self.namespace)
            .get(pod)
            .await;
        pod.ok()?.spec?.service_account_name
    }

    async fn account_on_nodes(&self, agents: &[Daemon], pod: &str) -> Option<String> {
        let holders = ask_all::<Vec<Holder>>(agents, &Command::Holders).await;
        let mut holders = holders.into_iter().flatten().flatten();
        if let Some(running) =
            holders.find(|holder| holder.namespace == self.namespace && holder.pod == pod)
        {
            return Some(running.service_account);
        }
        let query = KeyQuery {
            namespace: Some(self.namespace.clone()),
            pod: Some(pod.into()),
            ..KeyQuery::default()
        };
        Some(Trace::of(agents, &query).await.keys.pop()?.service_account)
    }
}

impl Subject {
    /// Whom it cuts off.
    pub fn of(revocation: &Revocation) -> Self {
        Self {
            namespace: revocation.namespace.clone(),
            account: revocation.service_account.clone(),
        }
    }

    /// For a name. No namespace has a dot.
    pub fn dotted(&self) -> String {
        let account = self.account.as_ref().map(|account| format!(".{account}"));
        self.namespace.clone() + &account.unwrap_or_default()
    }

    /// The rule of this `name` that denies it.
    pub fn rule(&self, name: &str) -> Value {
        let mut selector = json!({"namespace": self.namespace});
        if let Some(account) = &self.account {
            selector["serviceAccount"] = json!(account);
        }
        json!({"name": name, "match": selector, "deny": true})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_beside_a_namespace_is_a_pods() {
        let read = |typed, given| Target::read(typed, given).map(|target| target.title()).ok();
        assert_eq!(read("shop", None).unwrap(), "shop");
        for typed in ["cart", "shop/cart", "pod/cart"] {
            assert_eq!(read(typed, Some("shop")).unwrap(), "shop/cart");
        }
        for (typed, given) in [
            ("bank/cart", Some("shop")),
            ("shop/", None),
            ("*", None),
            ("a/b/c", None),
        ] {
            assert_eq!(read(typed, given), None, "{typed}");
        }
    }
}
