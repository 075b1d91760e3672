//! Requests the token that STS takes as a pod's web identity.

use anyhow::{Context, Result};
use k8s_openapi::api::{
    authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::api::PostParams;

use crate::{cluster::Api, model::WebIdentity};

/// The shortest that the API server grants. The token is used once, at once.
const TOKEN_SECONDS: i64 = 600;

/// A token of the pod's service account that ends with the pod.
pub(super) async fn pod_token(api: &Api, request: &WebIdentity) -> Result<String> {
    let pod = BoundObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        name: Some(request.pod.clone()),
        uid: Some(request.pod_uid.clone()),
    };
    let spec = TokenRequestSpec {
        audiences: vec![request.audience.clone()],
        bound_object_ref: Some(pod),
        expiration_seconds: Some(TOKEN_SECONDS),
    };
    let wanted = TokenRequest {
        spec,
        ..TokenRequest::default()
    };
    let ask = async move |client| {
        let accounts = kube::Api::<ServiceAccount>::namespaced(client, &request.namespace);
        accounts
            .create_token_request(&request.service_account, &PostParams::default(), &wanted)
            .await
    };
    Ok(api
        .call(ask)
        .await?
        .status
        .context("the API server gave no token")?
        .token)
}
