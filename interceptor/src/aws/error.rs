//! What a failed call to STS means: whether to try again soon, and whom to blame.

use aws_sdk_sts::{
    error::{ProvideErrorMetadata, SdkError},
    operation::RequestId,
};

use super::trust;
use crate::{
    model::{AssumeRole, Failure, FailureKind, RoleArn},
    support::http::causes,
};

/// Codes by which the caller's credentials are the problem, not the role.
pub const STALE_CALLER: [&str; 4] = [
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
];
/// Codes that may well be gone at the next try.
const PASSING: [&str; 4] = [
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "IDPCommunicationError",
];
const ACCESS_DENIED: [&str; 2] = ["AccessDenied", "AccessDeniedException"];
const TOKEN_REJECTED: &str = "InvalidIdentityToken";

const PACKED_LIMIT: &str = " (the session's policies and tags are packed together, and pass STS's limit on that: shorten or drop some)";
const OWN_CREDENTIALS: &str =
    " (Interceptor's own AWS credentials have expired, or are not valid: renew them)";
const NO_PROVIDER: &str = " (the role's account needs an IAM OIDC provider for the cluster's issuer, with this audience, and STS must be able to fetch the issuer's keys)";

/// A failure, with what only STS's own answer tells.
pub struct StsError {
    pub failure: Failure,
    /// A policy is missing, as opposed to a parameter being wrong.
    pub is_access_denied: bool,
    /// The web identity token was not accepted, which may pass.
    pub is_token_rejected: bool,
    /// A shorter session may be given.
    pub is_too_long: bool,
}

impl StsError {
    /// Of the call `action`, made for `role`.
    pub fn new<E>(action: &str, role: Option<&RoleArn>, error: &SdkError<E>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let call = role.map_or_else(
            || format!("sts:{action}"),
            |role| format!("sts:{action} on {role}"),
        );
        let (SdkError::ServiceError(answer), Some(code)) = (error, error.code()) else {
            let status = error
                .raw_response()
                .map(|raw| format!(" (HTTP {})", raw.status()))
                .unwrap_or_default();
            return Failure::unavailable(format!(
                "{call} got no usable answer{status}: {}",
                causes(error)
            ))
            .into();
        };
        let is_passing = answer.raw().status().is_server_error()
            || PASSING.contains(&code)
            || STALE_CALLER.contains(&code);
        let kind = if is_passing {
            FailureKind::Unavailable
        } else {
            FailureKind::Denied
        };
        let said = error.message().unwrap_or_default();
        let id = error.request_id().unwrap_or("unknown");
        let meaning = match code {
            "PackedPolicyTooLarge" => PACKED_LIMIT,
            TOKEN_REJECTED => NO_PROVIDER,
            _ if STALE_CALLER.contains(&code) => OWN_CREDENTIALS,
            _ => "",
        };
        Self {
            failure: Failure::new(
                kind,
                format!("{call} failed with {code} (request ID {id}): {said}{meaning}"),
            ),
            is_access_denied: ACCESS_DENIED.contains(&code),
            is_token_rejected: code == TOKEN_REJECTED,
            is_too_long: code == "ValidationError" && said.contains("DurationSeconds"),
        }
    }

    /// Adds who was denied, and what would allow it.
    pub fn blaming(self, caller: &str, request: &AssumeRole) -> Failure {
        if !self.is_access_denied {
            return self.failure;
        }
        Failure {
            message: format!("as {caller}, {}", self.failure.message),
            trust_policy: Some(trust::for_assume_role(caller, request)),
            ..self.failure
        }
    }
}

impl From<Failure> for StsError {
    fn from(failure: Failure) -> Self {
        Self {
            failure,
            is_access_denied: false,
            is_token_rejected: false,
            is_too_long: false,
        }
    }
}

impl From<StsError> for Failure {
    fn from(error: StsError) -> Self {
        error.failure
    }
}
