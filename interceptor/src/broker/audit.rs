//! The records that lead from a CloudTrail entry, or from a leaked secret, to a pod.

use tracing::info;

use crate::{
    model::{Pod, Session},
    support::logs::AUDIT,
};

/// A pod was given this session.
pub fn gave(pod: &Pod, session: &Session) {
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
        "gave credentials",
    );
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
pub fn relayed(pod: &Pod, exemption: &str, path: &str, key: &RelayedKey) {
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
        "relayed to the real service",
    );
}
