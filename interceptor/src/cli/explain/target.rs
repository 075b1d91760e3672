//! What the operator has typed, and the pods that it means.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use k8s_openapi::{
    api::{batch::v1::Job, core::v1 as api},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Api, Client, ResourceExt, api::ListParams};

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
    pub namespace: String,
    kind: &'static str,
    name: String,
}

impl Target {
    /// In order of precedence: a namespace can be called `job`, and then `job/x` is its pod `x`.
    pub fn readings(typed: &str, current: &str) -> Result<Vec<Self>> {
        let target = |namespace: &str, kind, name: &str| {
            let target = Self {
                namespace: namespace.into(),
                kind,
                name: name.into(),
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
        let missing = |Self {
                           namespace,
                           kind,
                           name,
                       }: &Self| match *kind {
            "Pod" => format!("no pod {name} in the namespace {namespace}"),
            _ => format!("no pod of the {kind} {name} in the namespace {namespace}"),
        };
        let all: Vec<_> = readings.iter().map(missing).collect();
        let is_pod = readings.iter().all(|target| target.kind == "Pod");
        let hint = if is_pod {
            " (for a static or a deleted pod, give --node)"
        } else {
            ""
        };
        format!("there is {}{hint}", all.join(", and "))
    }

    /// A pod's name, or `Kind/name`.
    pub fn as_agents_name_it(&self) -> String {
        match self.kind {
            "Pod" => self.name.clone(),
            kind => format!("{kind}/{}", self.name),
        }
    }

    /// Of a workload: those that run, or else the last that did.
    async fn pods(&self, client: &Client) -> Result<Vec<Found>> {
        let api = Api::<api::Pod>::namespaced(client.clone(), &self.namespace);
        if self.kind == "Pod" {
            let object = api.get_opt(&self.name).await.map_err(cluster::describe)?;
            return object.map(Found::new).into_iter().collect();
        }
        let objects = api
            .list(&ListParams::default())
            .await
            .map_err(cluster::describe)?;
        let mut pods = objects
            .into_iter()
            .map(Found::new)
            .collect::<Result<Vec<_>>>()?;
        let jobs = self.jobs(client).await;
        pods.retain(|found| self.owns(found) || jobs.contains(&found.pod.workload()));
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

    /// Those that a CronJob owns, as `Job/name`. A pod's own labels show only those that it has scheduled.
    async fn jobs(&self, client: &Client) -> Vec<String> {
        if self.kind != "CronJob" {
            return Vec::new();
        }
        let api = Api::<Job>::namespaced(client.clone(), &self.namespace);
        let jobs = api
            .list_metadata(&ListParams::default())
            .await
            .into_iter()
            .flatten();
        let owned = jobs.filter(|job| self.is_among(job.owner_references()));
        owned.map(|job| format!("Job/{}", job.name_any())).collect()
    }

    fn is_among(&self, owners: &[OwnerReference]) -> bool {
        owners
            .iter()
            .any(|owner| owner.kind == self.kind && owner.name == self.name)
    }

    fn owns(&self, found: &Found) -> bool {
        self.is_among(found.object.owner_references())
            || found.pod.workload() == self.as_agents_name_it()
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
            .map(|target| format!("{} {}", target.namespace, target.as_agents_name_it()))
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
