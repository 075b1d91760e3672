//! Turns our types into the SDK's, and back.

use std::time::Duration;

use aws_credential_types::Credentials;
use aws_sdk_sts::types::{self, PolicyDescriptorType};
use jiff::Timestamp;

use crate::{
    model::{Failure, Narrowing, RoleArn, Session},
    support::clock,
};

/// For calls that are made as that session.
pub(super) fn signing_with(session: &Session) -> Credentials {
    let secret = session.secret_access_key.expose();
    let token = session.token.expose().into();
    Credentials::new(
        &session.access_key_id,
        secret,
        Some(token),
        Some(session.expires.into()),
        "interceptor",
    )
}

/// STS would read an empty list as a parameter.
pub(super) fn unless_empty<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(items.collect::<Vec<_>>()).filter(|items| !items.is_empty())
}

/// The managed policies that narrow a session.
pub(super) fn policy_arns(narrowing: &Narrowing) -> Option<Vec<PolicyDescriptorType>> {
    unless_empty(
        narrowing
            .arns
            .iter()
            .map(|arn| PolicyDescriptorType::builder().arn(arn).build()),
    )
}

/// What STS answered to a request for `seconds`.
pub(super) fn session(
    role: &RoleArn,
    name: &str,
    seconds: u64,
    credentials: Option<&types::Credentials>,
    request_id: Option<&str>,
) -> Result<Session, Failure> {
    let incomplete = || Failure::unavailable("STS answered without credentials");
    let credentials = credentials.ok_or_else(incomplete)?;
    if credentials.access_key_id.is_empty() || credentials.secret_access_key.is_empty() {
        return Err(incomplete());
    }
    let expires =
        Timestamp::from_second(credentials.expiration.secs()).map_err(|_| incomplete())?;
    Ok(Session {
        role: role.clone(),
        name: name.into(),
        access_key_id: credentials.access_key_id.clone(),
        secret_access_key: credentials.secret_access_key.clone().into(),
        token: credentials.session_token.clone().into(),
        // A slow clock here must not make the session look longer than was asked for.
        issued: clock::now().max(expires - Duration::from_secs(seconds)),
        expires,
        request_id: request_id.map(Into::into),
        terms: Vec::new(),
    })
}
