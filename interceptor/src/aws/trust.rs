//! The trust policy that would allow a call that STS denied.

use serde_json::{Value, json};

use crate::{
    model::{AssumeRole, WebIdentity},
    support::jwt,
};

/// `caller` may be a role's ARN or a session's.
pub fn for_assume_role(caller: &str, request: &AssumeRole) -> Value {
    let more = [
        (!request.tags.is_empty(), "sts:TagSession"),
        (request.source_identity.is_some(), "sts:SetSourceIdentity"),
    ];
    let more: Vec<_> = more
        .into_iter()
        .filter_map(|(needed, action)| needed.then_some(action))
        .collect();
    let allow = |action: Value| json!({"Effect": "Allow", "Principal": {"AWS": principal(caller)}, "Action": action});
    let mut statements = vec![allow("sts:AssumeRole".into())];
    if request.external_id.is_some() {
        statements[0]["Condition"] =
            json!({"StringEquals": {"sts:ExternalId": "THE POD'S EXTERNAL ID"}});
    }
    // sts:SetSourceIdentity does not know the external ID, so it cannot share that condition.
    statements.extend((!more.is_empty()).then(|| allow(more.into())));
    json!({"Version": "2012-10-17", "Statement": statements})
}

/// `None` if the token cannot be read.
pub fn for_web_identity(token: &str, request: &WebIdentity) -> Option<Value> {
    let claims = jwt::unverified_claims(token)?;
    let issuer = claims["iss"].as_str()?.trim_start_matches("https://");
    let (account, _) = request.role.as_str().split_once(":role/")?;
    let statement = json!({
        "Effect": "Allow",
        "Principal": {"Federated": format!("{account}:oidc-provider/{issuer}")},
        "Action": "sts:AssumeRoleWithWebIdentity",
        "Condition": {"StringEquals": {format!("{issuer}:sub"): claims["sub"], format!("{issuer}:aud"): request.audience}},
    });
    Some(json!({"Version": "2012-10-17", "Statement": [statement]}))
}

/// A trust policy names a role, where STS names one of its sessions.
pub fn principal(caller: &str) -> String {
    match caller.split_once(":assumed-role/") {
        Some((account, rest)) => {
            format!(
                "{}:role/{}",
                account.replace(":sts:", ":iam:"),
                rest.split('/').next().unwrap_or(rest)
            )
        }
        None => caller.into(),
    }
}
