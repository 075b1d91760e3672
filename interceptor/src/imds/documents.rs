//! The JSON that SDKs read.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::model::{RoleArn, Session};

/// Exactly `2026-01-02T03:04:05Z`: botocore treats any other form differently.
fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// The body of `security-credentials/ROLE`.
pub fn credentials(session: &Session) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(rename_all = "PascalCase")]
    struct Document<'a> {
        code: &'a str,
        last_updated: String,
        r#type: &'a str,
        access_key_id: &'a str,
        secret_access_key: &'a str,
        token: &'a str,
        expiration: String,
    }
    let document = Document {
        code: "Success",
        last_updated: time(session.issued),
        r#type: "AWS-HMAC",
        access_key_id: &session.access_key_id,
        secret_access_key: session.secret_access_key.expose(),
        token: session.token.expose(),
        expiration: time(session.expires),
    };
    let mut bytes = Vec::with_capacity(document.token.len() + 256);
    serde_json::to_writer(&mut bytes, &document).map_or_else(|_| Vec::new(), |()| bytes)
}

/// As if the pod's role had an instance profile of the same name.
pub fn iam_info(role: &RoleArn) -> String {
    let id = hex::encode_upper(ring::digest::digest(
        &ring::digest::SHA256,
        role.as_str().as_bytes(),
    ));
    json!({
        "Code": "Success",
        "LastUpdated": time(crate::support::clock::now()),
        "InstanceProfileArn": role.as_str().replacen(":role/", ":instance-profile/", 1),
        "InstanceProfileId": format!("AIPA{}", &id[..17]),
    })
    .to_string()
}
