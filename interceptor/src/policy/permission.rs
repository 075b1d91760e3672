//! Whether a namespace allows a role.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{
    Pending, Refusal,
    keys::PERMITTED,
    pattern::{Judgement, Rule},
};
use crate::model::{Base, RoleArn, Texts};

/// A namespace with more roles than this on one node has some of them matched again.
const REMEMBERED_ROLES: usize = 64;

/// One version of a namespace's annotations. They are compiled when a pod first needs them, and
/// again only for another base, so use it with only one policy.
pub struct NamespaceRules {
    pub annotations: Texts,
    /// Only the labels that access rules read.
    pub labels: Texts,
    compiled: Mutex<Option<Arc<Compiled>>>,
}

struct Compiled {
    base: Option<Base>,
    /// Each with the key of its annotation.
    rules: Vec<(String, Rule)>,
    verdicts: Mutex<HashMap<RoleArn, Result<String, Refusal>>>,
}

impl NamespaceRules {
    pub fn new(annotations: Texts, labels: Texts) -> Self {
        Self {
            annotations,
            labels,
            compiled: Mutex::default(),
        }
    }
}

/// How the `allowed-roles` list is read. A pattern that is no ARN gets the base ARN in front.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum AllowedRoles {
    Glob,
    /// Not anchored, as in kube2iam
    Regexp,
    Ignore,
}

/// How the `permitted` expression is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Permitted {
    /// It must match the whole ARN, or the whole name after the base
    Whole,
    /// Between ^ and $ with no group, against the ARN
    KiamV4,
    /// Anywhere in the ARN
    KiamV4Unanchored,
    /// Anywhere in the name after the base
    KiamV3,
    Ignore,
}

/// How namespaces' rules are read.
#[derive(Clone)]
pub struct Permissions {
    pub enforced: bool,
    /// Without this, only access rules allow a role, and even `enforced` makes no difference.
    pub by_annotations: bool,
    pub allowed_roles_key: String,
    pub allowed_roles: AllowedRoles,
    pub permitted: Permitted,
    /// Repair nothing in a value, since the previous tool would have denied it.
    pub exact: bool,
}

impl Permissions {
    /// Says which rule allows the role, with the exact strings that were compared.
    pub fn check(
        &self,
        name: &str,
        namespace: Option<&NamespaceRules>,
        role: &RoleArn,
        base: Option<&Base>,
    ) -> Result<String, Refusal> {
        if !self.by_annotations {
            return Err(Refusal::NoAccessRule {
                role: role.to_string(),
                why: "namespaces' annotations are turned off".into(),
            });
        }
        if !self.enforced {
            return Ok("namespaces are not restricted".into());
        }
        let namespace =
            namespace.ok_or_else(|| Refusal::Pending(Pending::Namespace(name.into())))?;
        let compiled = self.compiled(namespace, base);
        if let Some(verdict) = compiled.verdicts.lock().get(role) {
            return verdict.clone();
        }
        let verdict = self.judge(name, &compiled.rules, role, base);
        let mut verdicts = compiled.verdicts.lock();
        if verdicts.len() >= REMEMBERED_ROLES {
            verdicts.clear();
        }
        verdicts.insert(role.clone(), verdict.clone());
        verdict
    }

    fn compiled(&self, namespace: &NamespaceRules, base: Option<&Base>) -> Arc<Compiled> {
        let mut compiled = namespace.compiled.lock();
        compiled.take_if(|earlier| earlier.base.as_ref() != base);
        let compile = || self.compile(&namespace.annotations, base);
        compiled.get_or_insert_with(compile).clone()
    }

    fn compile(&self, annotations: &Texts, base: Option<&Base>) -> Arc<Compiled> {
        let list = annotations
            .get(&self.allowed_roles_key)
            .filter(|_| self.allowed_roles != AllowedRoles::Ignore);
        let expression = annotations
            .get(PERMITTED)
            .filter(|_| self.permitted != Permitted::Ignore);
        let rules = [
            list.map(|list| (self.allowed_roles_key.clone(), Rule::list(list, self, base))),
            expression.map(|expression| (PERMITTED.into(), Rule::expression(expression, self))),
        ];
        Arc::new(Compiled {
            base: base.cloned(),
            rules: rules.into_iter().flatten().collect(),
            verdicts: Mutex::default(),
        })
    }

    fn judge(
        &self,
        name: &str,
        rules: &[(String, Rule)],
        role: &RoleArn,
        base: Option<&Base>,
    ) -> Result<String, Refusal> {
        let mut reasons = Vec::new();
        for (key, rule) in rules {
            match rule.judge(role, base) {
                Judgement::Allowed(how) => return Ok(format!("{key}: {how}")),
                Judgement::NotAllowed(why) => reasons.push(format!("{key}: {why}")),
            }
        }
        Err(if reasons.is_empty() {
            Refusal::NoRule {
                namespace: name.into(),
                fix: self.command(name, role, base),
            }
        } else {
            Refusal::NotAllowed {
                namespace: name.into(),
                role: role.to_string(),
                why: reasons.join("; "),
            }
        })
    }

    /// A command that makes the namespace allow just this role.
    fn command(&self, namespace: &str, role: &RoleArn, base: Option<&Base>) -> String {
        let annotation = match (self.allowed_roles, self.permitted) {
            (AllowedRoles::Ignore, Permitted::KiamV3) => {
                format!(
                    "{PERMITTED}=^{}$",
                    regex_lite::escape(role.relative_to(base))
                )
            }
            (AllowedRoles::Ignore, _) => {
                format!("{PERMITTED}={}", regex_lite::escape(role.as_str()))
            }
            _ => format!(
                "{}={}",
                self.allowed_roles_key,
                serde_json::json!([role.relative_to(base)])
            ),
        };
        // A role's path may hold a quote, and an operator will paste this into a shell.
        format!(
            "kubectl annotate namespace {namespace} '{}'",
            annotation.replace('\'', r"'\''")
        )
    }
}
