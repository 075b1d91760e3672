//! An installation of ours, as its agents' and servers' pods show it.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};
use kube::{Client, ResourceExt};
use serde_json::Value;

use super::{
    daemon_flags::{DaemonFlags, Settings},
    daemons::{COMPONENT, NAME, agent_pods, labelled},
    objects::namespace_of,
};
use crate::{policy::RulesConfigMap, settings::arguments};

/// One Helm release, or one copy of the plain manifests.
#[derive(Clone)]
pub struct Release {
    pub rules: RulesConfigMap,
    pub follows_other_sources: bool,
    /// The newest agent's.
    pub agent: PodSpec,
    server: Option<PodSpec>,
}

impl Release {
    /// Those that have an agent there.
    pub async fn all_in(client: &Client) -> Result<Vec<Self>> {
        let mut pods = agent_pods(client, None).await?;
        pods.extend(labelled(client, "server", None).await?);
        pods.sort_by_key(ResourceExt::creation_timestamp);
        let specs = pods
            .into_iter()
            .filter_map(|pod| Some((pod.namespace()?, pod.spec?)));
        Ok(Self::all_of(specs))
    }

    /// Those whose DaemonSet is among these manifests.
    pub fn all_among(objects: &[Value]) -> Vec<Self> {
        let spec = |object: &Value| {
            let template: PodTemplateSpec =
                serde_json::from_value(object["spec"]["template"].clone()).ok()?;
            let labels = template.metadata?.labels?;
            let is_ours = labels.get(NAME)? == "interceptor" && labels.contains_key(COMPONENT);
            is_ours.then_some((namespace_of(object), template.spec?))
        };
        Self::all_of(objects.iter().filter_map(spec))
    }

    /// Of two pods of one account, the later counts.
    fn all_of(pods: impl Iterator<Item = (String, PodSpec)>) -> Vec<Self> {
        let by_account: BTreeMap<_, _> = pods
            .filter_map(|(namespace, spec)| {
                Some(((namespace, spec.service_account_name.clone()?), spec))
            })
            .collect();
        let release = |((namespace, name), agent): (&(String, String), &PodSpec)| {
            flags_after("agent", agent)?;
            Some(Self {
                rules: RulesConfigMap::of_release(namespace, name),
                follows_other_sources: is_on(agent, "INTERCEPTOR_RULE_SOURCES"),
                agent: agent.clone(),
                server: by_account
                    .get(&(namespace.clone(), format!("{name}-server")))
                    .cloned(),
            })
        };
        by_account.iter().filter_map(release).collect()
    }

    /// As its pods have them.
    pub fn flags(&self) -> DaemonFlags {
        let mut agent = flags_after("agent", &self.agent)
            .unwrap_or_default()
            .to_vec();
        if is_on(&self.agent, "INTERCEPTOR_WEB_IDENTITY") {
            agent.push("--web-identity".into());
        }
        let uses_server = arguments::peek(&agent, "--server-directory").is_some();
        let server = self.server.as_ref().filter(|_| uses_server);
        DaemonFlags {
            server: server
                .and_then(|server| flags_after("server", server))
                .map(Into::into),
            agent,
            dialect: None,
        }
    }

    /// What its flags mean.
    pub fn settings(&self) -> Result<Settings> {
        self.flags()
            .read()
            .with_context(|| format!("reading the flags of {self}"))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.rules.namespace, self.rules.release())
    }
}

/// Ours is the first. A mesh may have added another.
pub fn container_of(pod: &PodSpec) -> Option<&Container> {
    pod.containers.first()
}

/// `None` unless the pod runs that `command`.
fn flags_after<'a>(command: &str, pod: &'a PodSpec) -> Option<&'a [String]> {
    let (first, flags) = container_of(pod)?.args.as_ref()?.split_first()?;
    (first == command).then_some(flags)
}

fn is_on(pod: &PodSpec, name: &str) -> bool {
    let mut variables = container_of(pod)
        .into_iter()
        .flat_map(|container| container.env.iter().flatten());
    variables.any(|variable| variable.name == name && variable.value.as_deref() == Some("true"))
}
