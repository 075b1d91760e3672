//! An installation of ours, as its agents' and servers' pods show it.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};
use kube::{Client, ResourceExt};
use serde_json::Value;

use super::{
    daemons::{COMPONENT, NAME, agent_pods, labelled},
    objects::namespace_of,
};
use crate::{
    model::Base,
    policy::{Policy, RulesConfigMap},
    settings::{AgentFlags, ServerFlags, arguments},
};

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

    /// The agents' settings.
    pub fn flags(&self) -> Result<AgentFlags> {
        let typed = flags_after("agent", &self.agent).unwrap_or_default();
        arguments::of_daemon("agent", typed).with_context(|| format!("reading the flags of {self}"))
    }

    /// How it decides. An account that only a node could discover is `unknown_base`.
    pub fn policy(&self, unknown_base: Base) -> Result<Policy> {
        let agent = self.flags()?;
        let of_agent = agent.common.policy.as_given()?;
        let of_server = self
            .server
            .as_ref()
            .filter(|_| agent.server_directory.is_some());
        let policy = match of_server.and_then(|server| flags_after("server", server)) {
            Some(typed) => {
                let server: ServerFlags = arguments::of_daemon("server", typed)?;
                let mut flags = server.common.policy;
                // The server gives the roles, and the agents the exemptions.
                flags.exempt = agent.common.policy.exempt;
                flags.as_given()?
            }
            None => of_agent,
        };
        Ok(Policy {
            given_base: policy.given_base.or(Some(unknown_base)),
            rules_config_map: Some(self.rules.clone()),
            web_identity: is_on(&self.agent, "INTERCEPTOR_WEB_IDENTITY"),
            ..policy
        })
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
