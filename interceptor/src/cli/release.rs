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
    /// Whether other agents have other flags, as in a rollout.
    pub is_mixed: bool,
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
        let mut by_account = BTreeMap::<_, Vec<_>>::new();
        for (namespace, spec) in pods {
            let account = spec.service_account_name.clone().unwrap_or_default();
            by_account
                .entry((namespace, account))
                .or_default()
                .push(spec);
        }
        let release = |((namespace, name), agents): (&(String, String), &Vec<PodSpec>)| {
            let agent = agents.last()?;
            let flags = flags_after("agent", agent)?;
            Some(Self {
                rules: RulesConfigMap::of_release(namespace, name),
                follows_other_sources: is_on(agent, "INTERCEPTOR_RULE_SOURCES"),
                agent: agent.clone(),
                server: by_account
                    .get(&(namespace.clone(), format!("{name}-server")))
                    .and_then(|servers| servers.last().cloned()),
                is_mixed: agents
                    .iter()
                    .any(|other| flags_after("agent", other) != Some(flags)),
            })
        };
        by_account.iter().filter_map(release).collect()
    }

    /// As its pods have them.
    pub fn flags(&self) -> DaemonFlags {
        // A flag wins over its variable.
        let flags_of = |pod: &PodSpec, command: &str| {
            let switches = [
                ("INTERCEPTOR_WEB_IDENTITY", "--web-identity"),
                ("INTERCEPTOR_RULE_SOURCES", "--rule-sources"),
            ];
            let on = switches
                .into_iter()
                .filter(|(variable, _)| is_on(pod, variable));
            let typed = flags_after(command, pod)?.iter().cloned();
            Some(Vec::from_iter(on.map(|(_, flag)| flag.into()).chain(typed)))
        };
        let agent = flags_of(&self.agent, "agent").unwrap_or_default();
        let uses_server = arguments::peek(&agent, "--server-directory").is_some();
        let server = self.server.as_ref().filter(|_| uses_server);
        DaemonFlags {
            server: server.and_then(|server| flags_of(server, "server")),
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
