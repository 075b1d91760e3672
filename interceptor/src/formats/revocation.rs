//! A revocation: a source of rules with one denial, which `revoke --apply` writes and Helm does not own.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Texts;

/// What `status` shows of one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revocation {
    pub config_map: String,
    pub namespace: String,
    /// Without one, the whole namespace is revoked.
    pub service_account: Option<String>,
    /// As it was typed: `NAMESPACE` or `NAMESPACE/POD`.
    pub target: String,
    pub since: Option<Timestamp>,
    /// The user, as the command was told by the API server.
    pub by: String,
}

/// The annotations of its ConfigMap.
const TARGET: &str = "interceptor/revoked";
const ACCOUNT: &str = "interceptor/revoked-account";
const BY: &str = "interceptor/revoked-by";

impl Revocation {
    /// `None` unless that ConfigMap is one.
    pub fn of(config_map: &str, annotations: &Texts, since: Option<Timestamp>) -> Option<Self> {
        let target = annotations.get(TARGET)?;
        Some(Self {
            config_map: config_map.into(),
            namespace: target.split('/').next()?.into(),
            service_account: annotations.get(ACCOUNT).cloned(),
            target: target.clone(),
            since,
            by: annotations.get(BY).cloned().unwrap_or_default(),
        })
    }

    /// What [`Self::of`] reads it from.
    pub fn annotations(&self) -> Texts {
        let all = [
            (TARGET, Some(&self.target)),
            (ACCOUNT, self.service_account.as_ref()),
            (BY, Some(&self.by)),
        ];
        all.into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?.clone())))
            .collect()
    }

    /// Whom it cuts off, in words.
    pub fn subject(&self) -> String {
        match &self.service_account {
            Some(account) => format!("the account {}/{account}", self.namespace),
            None => format!("the namespace {}", self.namespace),
        }
    }
}
