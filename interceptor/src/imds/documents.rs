//! The JSON that SDKs read. It is laid out as EC2's is, since scripts read it with `grep` and `cut`.

use jiff::Timestamp;

use crate::{
    model::{Base, RoleArn, Session},
    support::clock,
};

/// For a pod that has no role. Istio knows that it is on AWS by an ARN in `iam/info`.
const NO_ROLE: &str = "interceptor-no-role";

/// What follows the four letters that begin an ID in IAM.
const ID_ALPHABET: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
const ID_LETTERS: usize = 17;

/// Exactly `2026-01-02T03:04:05Z`: botocore treats any other form differently.
fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// A key on each line, in this order, with a space on both sides of the colon.
fn document(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(
        fields
            .iter()
            .map(|(key, value)| key.len() + value.len() + 12)
            .sum(),
    );
    for (index, (key, value)) in fields.iter().enumerate() {
        let before = if index == 0 { "{" } else { "," };
        for part in [before, "\n  \"", key, "\" : "] {
            bytes.extend_from_slice(part.as_bytes());
        }
        // Writing text to memory cannot fail.
        let _ = serde_json::to_writer(&mut bytes, value);
    }
    bytes.extend_from_slice(b"\n}");
    bytes
}

/// The body of `security-credentials/ROLE`.
pub fn credentials(session: &Session) -> Vec<u8> {
    document(&[
        ("Code", "Success"),
        ("LastUpdated", &time(session.issued)),
        ("Type", "AWS-HMAC"),
        ("AccessKeyId", &session.access_key_id),
        ("SecretAccessKey", session.secret_access_key.expose()),
        ("Token", session.token.expose()),
        ("Expiration", &time(session.expires)),
    ])
}

/// As if the pod's role had an instance profile of the same name.
pub fn iam_info(role: &RoleArn) -> Vec<u8> {
    let digest = ring::digest::digest(&ring::digest::SHA256, role.as_str().as_bytes());
    let letter = |byte: &u8| char::from(ID_ALPHABET[usize::from(*byte) % ID_ALPHABET.len()]);
    let id: String = digest
        .as_ref()
        .iter()
        .take(ID_LETTERS)
        .map(letter)
        .collect();
    document(&[
        ("Code", "Success"),
        ("LastUpdated", &time(clock::now())),
        (
            "InstanceProfileArn",
            &role.as_str().replacen(":role/", ":instance-profile/", 1),
        ),
        ("InstanceProfileId", &format!("AIPA{id}")),
    ])
}

/// The same with a made-up profile, in the account of `base`.
pub fn iam_info_without_role(base: Option<&Base>) -> Vec<u8> {
    let account = base
        .and_then(|base| Base::of_account(base.as_str()).ok())
        .unwrap_or_else(Base::unknown_account);
    iam_info(&RoleArn::already_resolved(format!(
        "{}{NO_ROLE}",
        account.as_str()
    )))
}
