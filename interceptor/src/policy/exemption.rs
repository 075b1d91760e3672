//! The flag `--exempt`, which lets pods reach the real metadata service, and so the node's role.

use std::{fmt, str::FromStr, sync::Arc};

use super::rules::{AccessRule, Selector, TextPattern};
use crate::model::{is_label_key, is_object_name};

/// `namespace=NAME[,service-account=NAME][,label:KEY=VALUE]...`, or `static[,namespace=NAME]`.
#[derive(Clone, Debug, Default)]
pub struct Exemption {
    text: String,
    namespace: Option<String>,
    service_account: Option<String>,
    labels: Vec<(String, String)>,
    static_pods: bool,
}

impl Exemption {
    /// The keys of the labels that it reads.
    pub fn label_keys(&self) -> impl Iterator<Item = String> {
        self.labels.iter().map(|(key, _)| key.clone())
    }

    /// A warning, if it names something that cannot exist, and so exempts nobody.
    pub fn doubt(&self) -> Option<String> {
        let names = self.namespace.iter().chain(&self.service_account);
        let bad_names = names.filter(|name| !is_object_name(name));
        let bad_keys = self
            .labels
            .iter()
            .map(|(key, _)| key)
            .filter(|key| !is_label_key(key));
        let bad = bad_names.chain(bad_keys).next()?;
        Some(format!(
            "--exempt {self} exempts nobody: {bad:?} is no valid name, and patterns are not read"
        ))
    }

    /// The access rule that it stands for. A name in it is no pattern.
    pub fn rule(&self) -> Arc<AccessRule> {
        let label =
            |(key, value): &(String, String)| (key.clone(), TextPattern::Exact(value.clone()));
        let selector = Selector {
            namespace: self.namespace.clone().map(TextPattern::Exact),
            service_account: self.service_account.clone().map(TextPattern::Exact),
            pod_labels: self.labels.iter().map(label).collect(),
            static_pods: self.static_pods,
            ..Selector::default()
        };
        AccessRule::exempting(format!("--exempt {self}"), selector)
    }
}

/// What is wrong with the text of an exemption.
#[derive(Debug, thiserror::Error)]
pub enum InvalidExemption {
    #[error("{0:?} has no name: give one")]
    NoName(String),
    #[error(
        "{0:?} is repeated, or none of namespace=NAME, service-account=NAME, label:KEY=VALUE and static"
    )]
    UnknownTerm(String),
    #[error("write service-account=NAME here: serviceAccount is the chart's spelling")]
    ChartSpelling,
    #[error("add namespace=NAME: without it, any pod could give itself that label or account")]
    NoNamespace,
}

impl FromStr for Exemption {
    type Err = InvalidExemption;

    fn from_str(text: &str) -> Result<Self, InvalidExemption> {
        let mut rule = Self {
            text: text.trim().into(),
            ..Self::default()
        };
        for term in text.split(',').map(str::trim) {
            match term.split_once('=') {
                None if term == "static" => rule.static_pods = true,
                Some(("namespace", name)) if !name.is_empty() && rule.namespace.is_none() => {
                    rule.namespace = Some(name.into());
                }
                Some(("service-account", name))
                    if !name.is_empty() && rule.service_account.is_none() =>
                {
                    rule.service_account = Some(name.into());
                }
                Some((key, value))
                    if let Some(key) = key.strip_prefix("label:").filter(|key| !key.is_empty()) =>
                {
                    rule.labels.push((key.into(), value.into()));
                }
                Some(("namespace" | "service-account", "")) => {
                    return Err(InvalidExemption::NoName(term.into()));
                }
                Some(("serviceAccount", _)) => return Err(InvalidExemption::ChartSpelling),
                _ => return Err(InvalidExemption::UnknownTerm(term.into())),
            }
        }
        if rule.namespace.is_none() && !rule.static_pods {
            return Err(InvalidExemption::NoNamespace);
        }
        Ok(rule)
    }
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
