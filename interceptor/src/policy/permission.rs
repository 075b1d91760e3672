//! Whether a namespace allows a role.

use regex_lite::RegexBuilder;
use wildmatch::WildMatchPattern;

use super::{
    Base, PERMITTED, Refusal, RoleArn, arn,
    typed::{self, quote},
};
use crate::cluster::Namespace;

/// `*` is the only wildcard.
type Glob = WildMatchPattern<'*', '\0'>;

/// Bounds the memory of an expression, and with it the time of a match.
const COMPILED_BYTES: usize = 256 * 1024;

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

#[derive(Clone)]
pub struct Permissions {
    pub enforced: bool,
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
        namespace: Option<&Namespace>,
        role: &RoleArn,
        base: Option<&Base>,
    ) -> Result<String, Refusal> {
        if !self.enforced {
            return Ok("namespaces are not restricted".into());
        }
        let annotations = &namespace.ok_or_else(|| Refusal::UnknownNamespace(name.into()))?.annotations;
        let key = self.allowed_roles_key.as_str();
        let list = annotations.get(key).filter(|_| self.allowed_roles != AllowedRoles::Ignore);
        let expression = annotations.get(PERMITTED).filter(|_| self.permitted != Permitted::Ignore);
        let outcomes = [
            list.map(|list| (key, self.check_list(list, role, base))),
            expression.map(|expression| (PERMITTED, self.check_expression(expression, role, base))),
        ];
        let mut reasons = Vec::new();
        for (key, outcome) in outcomes.into_iter().flatten() {
            match outcome {
                Ok(how) => return Ok(format!("{key}: {how}")),
                Err(why) => reasons.push(format!("{key}: {why}")),
            }
        }
        Err(if reasons.is_empty() {
            Refusal::NoRule { namespace: name.into(), fix: self.command(name, role, base) }
        } else {
            Refusal::NotAllowed { namespace: name.into(), role: role.to_string(), why: reasons.join("; ") }
        })
    }

    /// A command that makes the namespace allow just this role.
    fn command(&self, namespace: &str, role: &RoleArn, base: Option<&Base>) -> String {
        let annotation = match (self.allowed_roles, self.permitted) {
            (AllowedRoles::Ignore, Permitted::KiamV3) => {
                format!("{PERMITTED}=^{}$", regex_lite::escape(role.relative_to(base)))
            }
            (AllowedRoles::Ignore, _) => format!("{PERMITTED}={}", regex_lite::escape(role.as_str())),
            _ => format!("{}={}", self.allowed_roles_key, serde_json::json!([role.relative_to(base)])),
        };
        // A role's path may hold a quote, and an operator will paste this into a shell.
        format!("kubectl annotate namespace {namespace} '{}'", annotation.replace('\'', r"'\''"))
    }

    fn check_list(&self, list: &str, role: &RoleArn, base: Option<&Base>) -> Result<String, String> {
        let patterns: Vec<String> = if self.exact {
            serde_json::from_str(typed::bounded(list)?).map_err(|_| {
                format!(
                    r#"{} is not a JSON list such as ["app"], and this profile reads no other form"#,
                    quote(list)
                )
            })?
        } else {
            typed::list(list)?
        };
        let mut tried = Vec::new();
        for typed in &patterns {
            let pattern = match typed.starts_with("arn:") {
                _ if !self.exact => arn::expand(typed, base),
                false if !typed.to_lowercase().starts_with("arn:") => {
                    format!("{}{typed}", base.map_or("", Base::as_str))
                }
                _ => typed.clone(),
            };
            let matched = match self.allowed_roles {
                AllowedRoles::Regexp => is_match(&pattern, role.as_str()),
                _ => Ok(Glob::new(&pattern).matches(role.as_str())),
            };
            match matched {
                Ok(true) => return Ok(format!("{} matches {}", quote(&pattern), quote(role.as_str()))),
                Ok(false) => tried.push(quote(&pattern)),
                Err(why) => tried.push(format!("({why})")),
            }
        }
        if tried.len() > 8 {
            let more = tried.drain(8..).count();
            tried.push(format!("and {more} more"));
        }
        Err(format!("{} matches none of [{}]", quote(role.as_str()), tried.join(", ")))
    }

    fn check_expression(&self, typed: &str, role: &RoleArn, base: Option<&Base>) -> Result<String, String> {
        let trimmed = typed::bounded(typed)?;
        let expression = if self.exact { typed } else { trimmed };
        // Alone first: `a)|(b` would slip out of the group that anchors it.
        is_match(expression, "")?;
        let (arn, name) = (role.as_str(), role.relative_to(base));
        let (pattern, subjects) = match self.permitted {
            Permitted::KiamV4 => (format!("^{expression}$"), vec![arn]),
            Permitted::KiamV4Unanchored => (expression.into(), vec![arn]),
            Permitted::KiamV3 => (expression.into(), vec![name]),
            _ => (format!("^(?:{expression})$"), vec![arn, name]),
        };
        for subject in &subjects {
            if is_match(&pattern, subject)? {
                return Ok(format!("{} matches {}", quote(&pattern), quote(subject)));
            }
        }
        let subjects: Vec<_> = subjects.into_iter().map(quote).collect();
        let hint =
            if expression == trimmed { "" } else { " (the white space around it counts in this profile)" };
        Err(format!("{} does not match {}{hint}", quote(&pattern), subjects.join(" or ")))
    }
}

fn is_match(pattern: &str, subject: &str) -> Result<bool, String> {
    let compiled = RegexBuilder::new(pattern).size_limit(COMPILED_BYTES).build();
    let broken = |error| format!("{} is a broken regular expression: {error}", quote(pattern));
    Ok(compiled.map_err(broken)?.is_match(subject))
}
