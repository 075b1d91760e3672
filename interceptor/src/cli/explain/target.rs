//! What the operator has typed, and the pods that it means.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{batch::v1::Job, core::v1 as api},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};

use super::found::Found;
use crate::{
    cluster,
    model::{is_object_name, quote},
};

/// Each kind, and what kubectl takes for it besides its name in the singular and the plural.
const KINDS: [(&str, &str); 7] = [
    ("Pod", "po"),
    ("Deployment", "deploy"),
    ("ReplicaSet", "rs"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("Job", "job"),
    ("CronJob", "cj"),
];
/// Of a workload's pods, this many are explained, the newest first.
const MOST_PODS: usize = 20;

/// One way to read what was typed.
#[derive(Debug, PartialEq)]
pub struct Target {
    /// `None` for every one.
    pub namespace: Option<String>,
    pods: Pods,
}

#[derive(Debug, PartialEq)]
enum Pods {
    Named(String),
    Of { kind: &'static str, name: String },
    Labelled(String),
}

impl Target {
    /// In order of precedence: a namespace can be called `job`, and then `job/x` is its pod `x`.
    pub fn readings(typed: &str, current: &str) -> Result<Vec<Self>> {
        let target = |namespace: &str, kind, name: &str| {
            let pods = match kind {
                "Pod" => Pods::Named(name.into()),
                _ => Pods::Of {
                    kind,
                    name: name.into(),
                },
            };
            let target = Self {
                namespace: Some(namespace.into()),
                pods,
            };
            let is_name = |text: &str| is_object_name(text) && !text.starts_with('.');
            (is_name(namespace) && is_name(name)).then_some(target)
        };
        let of_kind = |namespace, word, name| target(namespace, kind_called(word)?, name);
        let readings = match typed.trim().split('/').collect::<Vec<_>>()[..] {
            [name] => [target(current, "Pod", name), None],
            [first, name] => [target(first, "Pod", name), of_kind(current, first, name)],
            [namespace, word, name] => [of_kind(namespace, word, name), None],
            _ => [None, None],
        };
        let readings: Vec<_> = readings.into_iter().flatten().collect();
        if readings.is_empty() {
            bail!(
                "{} is not POD, NAMESPACE/POD or KIND/NAME, with a kind such as pod, deploy, sts, ds, job or cronjob",
                quote(typed)
            );
        }
        Ok(readings)
    }

    /// The pods that fit a selector.
    pub fn labelled(selector: &str, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.into()),
            pods: Pods::Labelled(selector.into()),
        }
    }

    /// The pods of the first reading that has any.
    pub async fn first_found(client: &Client, readings: &[Self]) -> Result<Vec<Found>> {
        let mut outcome = Ok(Vec::new());
        for target in readings {
            // Whoever may read just one namespace is forbidden to look in a namespace `deploy`.
            outcome = target.pods(client).await;
            if outcome.as_ref().is_ok_and(|pods| !pods.is_empty()) {
                break;
            }
        }
        outcome
    }

    /// What to say when no reading has a pod.
    pub fn missing(readings: &[Self]) -> String {
        let missing = |Self { namespace, pods }: &Self| {
            let place = namespace.as_ref().map_or("any namespace".into(), |name| {
                format!("the namespace {name}")
            });
            match pods {
                Pods::Named(name) => format!("no pod {name} in {place}"),
                Pods::Of { kind, name } => format!("no pod of the {kind} {name} in {place}"),
                Pods::Labelled(selector) => format!("no pod with {selector} in {place}"),
            }
        };
        let all: Vec<_> = readings.iter().map(missing).collect();
        let is_pod = readings
            .iter()
            .all(|target| matches!(target.pods, Pods::Named(_)));
        let hint = if is_pod {
            " (for a static or a deleted pod, give --node)"
        } else {
            ""
        };
        format!("there is {}{hint}", all.join(", and "))
    }

    /// Its namespace, and a pod's name or `Kind/name`. `None` if an agent could not search for it.
    pub fn as_agents_name_it(&self) -> Option<(&str, String)> {
        let name = match &self.pods {
            Pods::Named(name) => name.clone(),
            Pods::Of { kind, name } => format!("{kind}/{name}"),
            Pods::Labelled(_) => return None,
        };
        Some((self.namespace.as_deref()?, name))
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        client: &Client,
    ) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        }
    }

    /// Those that run, or else the last that did.
    async fn pods(&self, client: &Client) -> Result<Vec<Found>> {
        let api = self.api::<api::Pod>(client);
        let wanted = match &self.pods {
            // It needs no right to list.
            Pods::Named(name) if self.namespace.is_some() => {
                let object = api.get_opt(name).await.map_err(cluster::describe)?;
                return object.map(Found::new).into_iter().collect();
            }
            Pods::Named(name) => ListParams::default().fields(&format!("metadata.name={name}")),
            Pods::Of { .. } => ListParams::default(),
            Pods::Labelled(selector) => ListParams::default().labels(selector),
        };
        let objects = api.list(&wanted).await.map_err(cluster::describe)?;
        let mut pods = objects
            .into_iter()
            .map(Found::new)
            .collect::<Result<Vec<_>>>()?;
        if let Pods::Of { kind, name } = &self.pods {
            let is_among = |owners: &[OwnerReference]| {
                owners
                    .iter()
                    .any(|owner| owner.kind == *kind && owner.name == *name)
            };
            let mut workloads = vec![format!("{kind}/{name}")];
            // A pod's own labels show only the Jobs that a CronJob has scheduled.
            if *kind == "CronJob" {
                let jobs = self.api::<Job>(client).list_metadata(&wanted).await;
                let owned = jobs
                    .into_iter()
                    .flatten()
                    .filter(|job| is_among(job.owner_references()));
                workloads.extend(owned.map(|job| format!("Job/{}", job.name_any())));
            }
            pods.retain(|found| {
                is_among(found.object.owner_references())
                    || workloads.contains(&found.pod.workload())
            });
        }
        pods.sort_by_key(|found| {
            (
                found.pod.finished,
                Reverse(found.object.creation_timestamp()),
            )
        });
        let running = pods.iter().filter(|found| !found.pod.finished).count();
        pods.truncate(running.clamp(1, MOST_PODS));
        Ok(pods)
    }
}

/// Also with its group, as in `deployment.apps`.
fn kind_called(word: &str) -> Option<&'static str> {
    let word = word.split('.').next()?;
    let singular = word.strip_suffix('s').unwrap_or(word);
    let is_meant =
        |(kind, short): &(&str, &str)| word == *short || singular.eq_ignore_ascii_case(kind);
    KINDS.into_iter().find(is_meant).map(|(kind, _)| kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(typed: &str) -> Vec<String> {
        let readings = Target::readings(typed, "here").unwrap_or_default();
        readings
            .iter()
            .filter_map(Target::as_agents_name_it)
            .map(|(namespace, name)| format!("{namespace} {name}"))
            .collect()
    }

    #[test]
    fn a_namespace_comes_before_a_kind() {
        assert_eq!(read("cart"), ["here cart"]);
        assert_eq!(read("shop/cart"), ["shop cart"]);
        assert_eq!(read("pod/cart"), ["pod cart", "here cart"]);
        assert_eq!(read("jobs/cart"), ["jobs cart", "here Job/cart"]);
        assert_eq!(read("Deployment/cart"), ["here Deployment/cart"]);
        assert_eq!(read("shop/deployments.apps/cart"), ["shop Deployment/cart"]);
        assert_eq!(read("sts/cart"), ["sts cart", "here StatefulSet/cart"]);
        assert_eq!(
            [read("shop/"), read("a/b/c"), read("../x")].concat(),
            [""; 0]
        );
    }
}
