//! Checks SigV4 signatures and service account tokens.

use anyhow::{Context, Result, ensure};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use hyper::Request;
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde_json::Value;

use crate::http::header;

fn field<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    header(request, "authorization")?
        .split([' ', ','])
        .find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
}

/// The key that a request claims to be signed with.
pub fn access_key(request: &Request<Bytes>) -> Option<&str> {
    field(request, "Credential")?.split('/').next()
}

/// Signs the request again, and compares.
pub fn verify(request: &Request<Bytes>, secret: &str) -> Result<()> {
    let key = access_key(request).context("it is not signed")?;
    let identity = aws_credential_types::Credentials::new(key, secret, None, None, "").into();
    let date = header(request, "x-amz-date").context("it has no date")?;
    let time = jiff::civil::DateTime::strptime("%Y%m%dT%H%M%SZ", date)?
        .to_zoned(jiff::tz::TimeZone::UTC)?;
    let mut settings = SigningSettings::default();
    settings.excluded_headers = None;
    let params = v4::SigningParams::builder()
        .identity(&identity)
        .region(super::REGION)
        .name("sts");
    let params = params
        .time(time.timestamp().into())
        .settings(settings)
        .build()?
        .into();
    let names = field(request, "SignedHeaders")
        .unwrap_or_default()
        .split(';');
    let headers = names.filter_map(|name| Some((name, header(request, name)?)));
    let method = request.method().as_str();
    let target = request.uri().to_string();
    let signable =
        SignableRequest::new(method, target, headers, SignableBody::Bytes(request.body()))?;
    ensure!(
        Some(sign(signable, &params)?.signature()) == field(request, "Signature"),
        "the signature does not match"
    );
    Ok(())
}

/// The claims of a token that one of `keys`, a JWK set, has signed for STS.
pub fn claims(token: &str, keys: &Value) -> Result<Value> {
    let decode = |text: &str| URL_SAFE_NO_PAD.decode(text);
    let (signed, signature) = token.rsplit_once('.').context("it is no JWT")?;
    let signature = decode(signature)?;
    let mut keys = keys["keys"].as_array().into_iter().flatten();
    let has_signed = |key: &Value| {
        let [x, y] = ["x", "y"]
            .map(|name| decode(key[name].as_str().unwrap_or_default()).unwrap_or_default());
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, [vec![4], x, y].concat());
        key.verify(signed.as_bytes(), &signature).is_ok()
    };
    ensure!(keys.any(has_signed), "no known key has signed it");
    let claims: Value =
        serde_json::from_slice(&decode(signed.split_once('.').context("it is no JWT")?.1)?)?;
    ensure!(
        claims["aud"] == serde_json::json!(["sts.amazonaws.com"]),
        "its audience is wrong"
    );
    ensure!(
        claims["exp"].as_i64() > Some(jiff::Timestamp::now().as_second()),
        "it has expired"
    );
    Ok(claims)
}
