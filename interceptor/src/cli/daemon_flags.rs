//! A release's flags, from its pods or from its values, and how it would decide by them.

use anyhow::{Context, Result};

use crate::{
    compat::Profile,
    model::Base,
    policy::{Policy, RulesConfigMap},
    settings::{
        AgentFlags, PolicyFlags, ServerFlags,
        arguments::{self, Effective},
    },
};

/// It stands for the role that only a node could discover.
pub const DISCOVERED_ROLE: &str = "TheNodesOwnRole";

/// As they are typed.
#[derive(Clone, Default)]
pub struct DaemonFlags {
    pub agent: Vec<String>,
    /// `None` without the server.
    pub server: Option<Vec<String>>,
    /// The tool whose flags are among them, if that is not the profile's.
    pub dialect: Option<Profile>,
}

/// What they mean.
pub struct Settings {
    pub agent: AgentFlags,
    /// Those of whoever gives the roles, with the agents' exemptions.
    pub policy: PolicyFlags,
    /// The agents' and the server's.
    pub effective: [Effective; 2],
}

impl DaemonFlags {
    /// With these after each daemon's own, as the chart adds `extraArgs`.
    #[must_use]
    pub fn with(mut self, more: &[String]) -> Self {
        self.agent.extend_from_slice(more);
        if let Some(server) = &mut self.server {
            server.extend_from_slice(more);
        }
        self
    }

    /// Fails if a daemon would not start with them.
    pub fn read(&self) -> Result<Settings> {
        let (agent, of_agent) =
            arguments::of_daemon::<AgentFlags>("agent", &self.agent, self.dialect)?;
        let mut policy = agent.common.policy.clone();
        let mut of_server = Effective::new();
        if let Some(typed) = &self.server {
            let (server, effective) =
                arguments::of_daemon::<ServerFlags>("server", typed, self.dialect)
                    .context("reading the server's flags")?;
            of_server = effective;
            policy = PolicyFlags {
                exempt: policy.exempt,
                ..server.common.policy
            };
        }
        Ok(Settings {
            agent,
            policy,
            effective: [of_agent, of_server],
        })
    }
}

impl Settings {
    /// Whether it takes the account from the node.
    pub fn discovers_base(&self) -> bool {
        let flags = &self.policy;
        let is_given = flags.base_role_arn.is_some() || flags.role_arn_prefix.is_some();
        !is_given && (flags.discover_base_role_arn || flags.discover_default_role)
    }

    /// How it decides. What only a node could discover is `nodes_base`, and [`DISCOVERED_ROLE`].
    pub fn decider(&self, rules: &RulesConfigMap, nodes_base: &Base) -> Result<Policy> {
        let mut flags = self.policy.clone();
        if flags.discover_default_role && flags.default_role.is_none() {
            flags.discover_default_role = false;
            flags.default_role = Some(DISCOVERED_ROLE.into());
        }
        if self.discovers_base() {
            flags.base_role_arn = Some(nodes_base.clone());
        }
        Ok(Policy {
            rules_config_map: Some(rules.clone()),
            web_identity: self.agent.web_identity,
            ..flags.as_given()?
        })
    }
}
