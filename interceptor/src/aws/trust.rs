//! The trust policy that would allow a call that STS denied.

use serde_json::{Value, json};

use crate::{
    model::{AssumeRole, WebIdentity},
    support::jwt,
};

/// `caller` is a role's ARN where that is known, and else a session's.
pub fn for_assume_role(caller: &str, request: &AssumeRole) -> Value {
    let more = [
        (!request.tags.is_empty(), "sts:TagSession"),
        (request.source_identity.is_some(), "sts:SetSourceIdentity"),
    ];
    let more: Vec<_> = more
        .into_iter()
        .filter_map(|(needed, action)| needed.then_some(action))
        .collect();
    let allow = |action: Value| {
        let mut statement = allowing(caller);
        statement["Action"] = action;
        statement
    };
    let mut statements = vec![allow("sts:AssumeRole".into())];
    if request.external_id.is_some() {
        statements[0]["Condition"]["StringEquals"] =
            json!({"sts:ExternalId": "THE POD'S EXTERNAL ID"});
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

/// IAM refuses a role's ARN without its path, and a session's ARN does not show the path. So such a
/// role is named in a condition, under any path. A role's name is unique in its account.
fn allowing(caller: &str) -> Value {
    match role_of_session(caller) {
        Some((account, name)) => json!({
        "Effect": "Allow",
        "Principal": {"AWS": format!("{account}:root")},
        "Condition": {"ArnLike": {"aws:PrincipalArn": [format!("{account}:role/{name}"), format!("{account}:role/*/{name}")]}},
        }),
        None => json!({"Effect": "Allow", "Principal": {"AWS": caller}}),
    }
}

/// Whom a trust policy must name, in words that are the same for all sessions of one role.
pub fn principal(caller: &str) -> String {
    match role_of_session(caller) {
        Some((account, name)) => format!(
            "the role {name} of {account}, by the ARN that `aws iam get-role --role-name {name}` gives"
        ),
        None => caller.into(),
    }
}

/// The start of its account's IAM ARNs, and its role's name.
fn role_of_session(arn: &str) -> Option<(String, &str)> {
    let (account, rest) = arn.split_once(":assumed-role/")?;
    Some((account.replace(":sts:", ":iam:"), rest.split('/').next()?))
}
