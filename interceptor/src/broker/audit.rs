//! The records that lead from a CloudTrail entry, or from a leaked secret, to a pod.

use std::sync::Arc;

use jiff::Timestamp;
use tracing::info;

use super::Roster;
use crate::{
    formats::record::GivenKey,
    model::{Pod, RoleArn, Session},
    policy::ROLES,
    support::{clock, logs::AUDIT},
};

/// A key that a pod has been given for the first time, on its way to the node's record.
pub struct Given {
    pod: Arc<Pod>,
    /// It lacks what takes time to work out.
    key: GivenKey,
}

impl Given {
    /// With its pod, and the rule that gives it that role now.
    pub fn described(&self, roster: &Roster) -> GivenKey {
        let Self { pod, key } = self;
        let by = || {
            let role = RoleArn::already_resolved(key.role.clone());
            let basis = roster.with_facts(pod, |facts| {
                let own = roster.policy.own_decisions(facts);
                let is_own_reading = own.iter().any(|own| own.decision.role() == Some(&role));
                roster.policy.basis(facts, &role).filter(|_| is_own_reading)
            });
            basis.unwrap_or_else(|| match roster.policy.delegate {
                true => "the server's decision, as for a web identity".into(),
                false => "a rule or an annotation that changed at that moment".into(),
            })
        };
        GivenKey {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            workload: pod.workload(),
            service_account: pod.service_account.clone(),
            node: pod.node.clone(),
            by: if key.by.is_empty() {
                by()
            } else {
                key.by.clone()
            },
            ..key.clone()
        }
    }
}

/// A pod was given this session.
pub fn gave(pod: &Arc<Pod>, session: &Session) -> Given {
    info!(
        target: AUDIT,
        access_key_id = session.access_key_id,
        pod_uid = pod.uid,
        namespace = pod.namespace,
        pod = pod.name,
        service_account = pod.service_account,
        node = pod.node,
        role = session.role.as_str(),
        session_name = session.name,
        expires = %session.expires,
        "gave credentials", );
    let key = GivenKey {
        time: clock::now(),
        access_key_id: session.access_key_id.clone(),
        role: session.role.to_string(),
        session_name: Some(session.name.clone()),
        expires: Some(session.expires),
        ..GivenKey::default()
    };
    Given {
        pod: pod.clone(),
        key,
    }
}

/// What a reply of the real service says of the credentials in it. Their secrets are not read.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RelayedKey {
    pub access_key_id: Option<String>,
    expiration: Option<String>,
}

impl RelayedKey {
    /// Empty unless `path` leads to credentials.
    pub fn of(path: &str, body: &[u8]) -> Self {
        if path.contains("/security-credentials/") {
            serde_json::from_slice(body).unwrap_or_default()
        } else {
            Self::default()
        }
    }
}

/// An exempt pod read `path` from the real service.
pub fn relayed(pod: &Arc<Pod>, exemption: &str, path: &str, key: RelayedKey) -> Option<Given> {
    info!(
        target: AUDIT,
        access_key_id = key.access_key_id,
        pod_uid = pod.uid,
        namespace = pod.namespace,
        pod = pod.name,
        service_account = pod.service_account,
        node = pod.node,
        path,
        exemption,
        expires = key.expiration,
        "relayed to the real service", );
    let key = GivenKey {
        time: clock::now(),
        access_key_id: key.access_key_id?,
        role: path
            .split_once(ROLES)
            .map_or(path, |(_, name)| name)
            .trim_matches('/')
            .into(),
        expires: key
            .expiration
            .and_then(|text| text.parse::<Timestamp>().ok()),
        by: exemption.into(),
        ..GivenKey::default()
    };
    Some(Given {
        pod: pod.clone(),
        key,
    })
}
