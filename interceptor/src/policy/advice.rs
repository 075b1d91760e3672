//! What would lift a refusal, as a command or as chart values wherever that can be said.

use clap::ValueEnum;
use serde_json::{Value, json};

use super::{MetadataPath, Pending, Refusal, Unfilled, secret};
use crate::{
    formats::{Cause, Finding},
    model::Pod,
};

/// How the reason for a blocked path ends.
pub const NOT_ON_THE_LIST: &str = "is not on the list of metadata that pods may read";

impl Refusal {
    /// What it means for this pod, and the fix.
    pub fn finding(&self, pod: &Pod) -> Finding {
        let finding = Finding::new(self.code(), self.cause());
        match self.fix(pod) {
            Some(fix) => finding.fixed_by(fix),
            None => finding,
        }
    }

    fn code(&self) -> Cause {
        match self {
            Self::BadAnnotation { .. } => Cause::BadAnnotation,
            Self::NotEnabled { .. } => Cause::FeatureOff,
            Self::Misspelt { .. } => Cause::MisspeltAnnotation,
            Self::StaticPod => Cause::StaticPod,
            Self::Pending(Pending::Namespace(_)) => Cause::NamespaceUnknown,
            Self::NoRule { .. } => Cause::NamespaceAllowsNothing,
            Self::NotAllowed { .. } | Self::NoAccessRule { .. } => Cause::RoleNotAllowed,
            Self::TooManySessions(_) => Cause::TooManySessions,
            Self::Denied(_) => Cause::DeniedByRule,
            Self::Pending(Pending::Rules) => Cause::RulesUnread,
            Self::Pending(Pending::Discovery) => Cause::MetadataDown,
            Self::Pending(Pending::Account) => Cause::NoSession,
            Self::Unfilled { .. } | Self::BadRole { .. } => Cause::RuleFails,
            Self::TwoPolicies { .. } | Self::OwnPolicy { .. } => Cause::TwoPolicies,
            Self::ContainersOnWire => Cause::ContainersOnWire,
            Self::ExemptOnWire(_) => Cause::ExemptOnWire,
            Self::FromOutside(_) => Cause::FromOutside,
        }
    }

    /// `None` where the cause's usual one applies.
    fn fix(&self, pod: &Pod) -> Option<String> {
        let namespace = &pod.namespace;
        Some(match self {
            Self::NoRule { fix, .. } => fix.clone(),
            Self::Pending(Pending::Discovery) => {
                "mend what `interceptor status` says that it waits for".into()
            }
            Self::NotAllowed { role, .. } => format!(
                "add the role to the namespace's annotation (kubectl edit namespace {namespace}), or {}",
                adding_rule(pod, "allow", role)
            ),
            Self::NoAccessRule { role, .. } => adding_rule(pod, "allow", role),
            Self::NotEnabled { flag, .. } => {
                format!("remove the annotation, or {}", enabling(flag))
            }
            Self::BadAnnotation { key, .. } => {
                format!("correct {key} in the workload's pod template")
            }
            Self::Misspelt { key, meant } => format!("rename the annotation {key} to {meant}"),
            Self::Denied(rule) if let Some(config_map) = rule.other_source() => format!(
                "once the pod may have credentials again, take the rule out of the ConfigMap {config_map}; \
for a revocation, `interceptor status` shows the command"
            ),
            Self::Denied(rule) => format!(
                "remove {rule} from the chart's `rules`, once the pod may have credentials again"
            ),
            Self::Unfilled {
                why: Unfilled::MissingLabel(key),
                ..
            } => format!("kubectl label namespace {namespace} {key}=VALUE"),
            Self::Unfilled { rule, .. } => {
                format!("correct {rule}, or the value that it cannot use")
            }
            Self::BadRole { rule, .. } => format!("correct the role of {rule}"),
            Self::TwoPolicies { .. } => "let only one rule with a policy match the pod".into(),
            Self::OwnPolicy { key, .. } => format!("remove {key} from the workload's pod template"),
            _ => return None,
        })
    }
}

impl MetadataPath {
    /// That a pod may not read it, and the rule that would let it.
    pub fn blocked_for(&self, pod: Option<&Pod>) -> Finding {
        let detail = format!("{} {NOT_ON_THE_LIST}", self.rebuilt());
        let finding = Finding::new(Cause::PathBlocked, detail);
        let Some(pod) = pod else {
            return finding;
        };
        match secret(&self.item.to_lowercase()).and_then(|secret| secret.to_possible_value()) {
            Some(secret) => {
                let rule = adding_rule(pod, "nodeSecrets", secret.get_name());
                finding.fixed_by(format!(
                    "it is a secret of the node; only if the pod must have it, {rule}"
                ))
            }
            None => finding.fixed_by(adding_rule(pod, "metadata", &self.item)),
        }
    }
}

/// The rule is JSON, so that no name in it can be read as more YAML.
fn adding_rule(pod: &Pod, grant: &str, item: &str) -> String {
    let digest = super::digest(item.as_bytes());
    let name = format!("{}-{}-{}", pod.namespace, pod.service_account, &digest[..6]);
    let rule: Value = json!({
        "name": name,
        "match": {"namespace": pod.namespace, "serviceAccount": pod.service_account},
        grant: [item],
    });
    format!("add this to the chart's `rules`: {rule}")
}

fn enabling(flag: &str) -> String {
    let value = match flag {
        "--container-roles" => "containerRoles",
        "--role-chaining" => "roleChaining",
        "--session-policies" => "session.policies",
        _ => return format!("start the agent with {flag}"),
    };
    format!("upgrade with --set {value}=true")
}
