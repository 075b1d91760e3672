//! The fake STS. By default it grants every role whose name does not start with `denied`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hyper::Request;
use interceptor_tests::client::{NODE_ROLE, NODE_SECRET};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    ACCOUNT,
    limits::{self, Parameters},
    signatures,
};
use crate::http::{self, Reply, header, reply};

/// It is part of every secret key and token, except the node's.
pub const SESSION_SECRET: &str = "SESSION-SECRET";
/// Real tokens are about this long.
const TOKEN_PADDING: usize = 700;

/// How every call fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Throttled,
    Down,
}

/// One call that arrived.
#[derive(Clone, Debug)]
pub struct Call {
    pub at: Instant,
    /// The name of the calling role, or the subject of a token.
    pub caller: String,
    pub parameters: Parameters,
    /// `Success` or the error's code.
    pub code: &'static str,
}

impl Call {
    /// A parameter, or nothing.
    pub fn get(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    /// The name of the role that was asked for.
    pub fn role(&self) -> &str {
        self.get("RoleArn").rsplit('/').next().unwrap_or_default()
    }
}

type Trust = Box<dyn Fn(&Call) -> bool + Send>;

/// What a scenario can change while STS runs.
#[derive(Default)]
pub struct Controls {
    pub delay: Duration,
    pub fault: Option<Fault>,
    /// Ends sessions after this many seconds, whatever was asked for.
    pub lifetime: Option<u64>,
    /// Stands for every trust policy.
    pub trust: Option<Trust>,
    /// So many web identity tokens are rejected first, as when STS cannot fetch the issuer's keys.
    pub token_hiccups: usize,
    /// The API server's public keys, as a JWK set.
    pub cluster_keys: Value,
}

impl Controls {
    fn has_hiccup(&mut self) -> bool {
        let left = self.token_hiccups.checked_sub(1);
        self.token_hiccups = left.unwrap_or(0);
        left.is_some()
    }
}

#[derive(Clone)]
struct Key {
    id: String,
    secret: String,
    token: String,
    role: String,
    arn: String,
    expires: Timestamp,
}

/// It remembers every call and every key.
#[derive(Default)]
pub struct Sts {
    pub controls: Mutex<Controls>,
    /// The head of each request that its proxy got.
    pub asked_of_proxy: Mutex<String>,
    calls: Mutex<Vec<Call>>,
    keys: Mutex<HashMap<String, Key>>,
}

type Error = (u16, &'static str, String);

impl Sts {
    /// Each call that asked for this role, or for any if it is empty.
    pub fn calls(&self, role: &str) -> Vec<Call> {
        let wanted =
            |call: &&Call| !call.role().is_empty() && (role.is_empty() || call.role() == role);
        self.calls.lock().iter().filter(wanted).cloned().collect()
    }

    /// From here on, grants only the calls that pass.
    pub fn trust(&self, trust: impl Fn(&Call) -> bool + Send + 'static) {
        self.controls.lock().trust = Some(Box::new(trust));
    }

    /// The role that an access key was issued for.
    pub fn role_of(&self, key: &str) -> Option<String> {
        self.keys.lock().get(key).map(|key| key.role.clone())
    }

    /// As when a role's credentials have been rotated.
    pub fn expire_keys_of(&self, role: &str) {
        self.keys
            .lock()
            .values_mut()
            .filter(|key| key.role == role)
            .for_each(|key| key.expires = Timestamp::MIN);
    }

    /// New credentials, as the metadata service presents them.
    pub fn document(&self, role: &str, session: &str) -> String {
        let key = self.issue(&format!("{}{role}", super::BASE), session, 6 * 3600);
        json!({
            "Code": "Success", "Type": "AWS-HMAC", "LastUpdated": format!("{:.0}", Timestamp::now()),
            "AccessKeyId": key.id, "SecretAccessKey": key.secret, "Token": key.token,
            "Expiration": format!("{:.0}", key.expires),
        })
        .to_string()
    }

    fn issue(&self, role_arn: &str, session: &str, seconds: u64) -> Key {
        let random = |length| {
            (0..length)
                .map(|_| fastrand::uppercase())
                .collect::<String>()
        };
        let role = role_arn.rsplit('/').next().unwrap_or_default();
        let account = role_arn.split(':').nth(4).unwrap_or(ACCOUNT);
        let mark = if role == NODE_ROLE {
            NODE_SECRET
        } else {
            SESSION_SECRET
        };
        let key = Key {
            id: format!("ASIA{}", random(16)),
            secret: format!("{mark}-{}", random(25)),
            token: format!("{mark}/{role}/{session}/{}", random(TOKEN_PADDING)),
            role: role.into(),
            arn: format!("arn:aws:sts::{account}:assumed-role/{role}/{session}"),
            expires: Timestamp::now() + Duration::from_secs(seconds),
        };
        self.keys.lock().insert(key.id.clone(), key.clone());
        key
    }

    /// Answers one connection.
    pub(super) async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin) {
        http::serve(stream, |request| self.respond(request)).await;
    }

    async fn respond(&self, request: Request<Bytes>) -> Option<Reply> {
        let parameters = form_urlencoded::parse(request.body())
            .into_owned()
            .collect();
        let mut call = Call {
            at: Instant::now(),
            caller: String::new(),
            parameters,
            code: "Success",
        };
        let action = call.get("Action").to_owned();
        let id = format!("request-{:08x}", fastrand::u32(..));
        // kube2iam asks EC2 first, and would pick the real host of any region that is listed.
        if action == "DescribeRegions" {
            return Some(reply(
                200,
                "<DescribeRegionsResponse><regionInfo/></DescribeRegionsResponse>",
            ));
        }
        let (delay, fault) = {
            let controls = self.controls.lock();
            (controls.delay, controls.fault)
        };
        tokio::time::sleep(delay).await;
        let outcome = match fault {
            Some(Fault::Down) => Err((0, "Down", String::new())),
            Some(Fault::Throttled) => Err((400, "Throttling", "Rate exceeded".into())),
            None => self.result(&request, &mut call),
        };
        call.code = outcome
            .as_ref()
            .err()
            .map_or(call.code, |(_, code, _)| code);
        self.calls.lock().push(call);
        let mut reply = match outcome {
            Ok(result) => reply(
                200,
                format!(
                    "<{action}Response><{action}Result>{result}</{action}Result>\
                     <ResponseMetadata><RequestId>{id}</RequestId></ResponseMetadata></{action}Response>"
                ),
            ),
            Err((0, ..)) => return None,
            Err((status, code, message)) => reply(
                status,
                format!(
                    "<ErrorResponse><Error><Type>Sender</Type><Code>{code}</Code><Message>{message}</Message></Error>\
                     <RequestId>{id}</RequestId></ErrorResponse>"
                ),
            ),
        };
        reply
            .headers_mut()
            .insert("x-amzn-requestid", id.parse().ok()?);
        Some(reply)
    }

    fn result(&self, request: &Request<Bytes>, call: &mut Call) -> Result<String, Error> {
        let (who, longest) = match call.get("Action") {
            "GetCallerIdentity" => {
                let arn = self.signer(request)?.arn;
                return Ok(format!(
                    "<Arn>{arn}</Arn><UserId>AROAEXAMPLE</UserId><Account>{ACCOUNT}</Account>"
                ));
            }
            "AssumeRole" => {
                let signer = self.signer(request)?;
                call.caller = signer.role;
                (
                    signer.arn,
                    if call.caller == NODE_ROLE {
                        43200
                    } else {
                        3600
                    },
                )
            }
            "AssumeRoleWithWebIdentity" => {
                if self.controls.lock().has_hiccup() {
                    return Err((
                        400,
                        "InvalidIdentityToken",
                        "Couldn't retrieve verification key".into(),
                    ));
                }
                let claims = signatures::claims(
                    call.get("WebIdentityToken"),
                    &self.controls.lock().cluster_keys,
                );
                let claims =
                    claims.map_err(|error| (400, "InvalidIdentityToken", error.to_string()))?;
                call.caller = claims["sub"].as_str().unwrap_or_default().into();
                call.parameters.insert(
                    "BoundPod".into(),
                    claims["kubernetes.io"]["pod"]["uid"].to_string(),
                );
                (call.caller.clone(), 43200)
            }
            other => return Err((400, "InvalidAction", format!("{other} is not faked"))),
        };
        limits::check(&call.parameters, longest)
            .map_err(|error| (400, "ValidationError", error.to_string()))?;
        if limits::is_packed_too_large(&call.parameters) {
            return Err((
                400,
                "PackedPolicyTooLarge",
                "Packed size of session tags consumes 112% of allotted space.".into(),
            ));
        }
        let controls = self.controls.lock();
        if !controls
            .trust
            .as_ref()
            .map_or(!call.role().starts_with("denied"), |trust| trust(call))
        {
            let action = call.get("Action");
            let role = call.get("RoleArn");
            return Err((
                403,
                "AccessDenied",
                format!(
                    "User: {who} is not authorized to perform: sts:{action} on resource: {role}"
                ),
            ));
        }
        let seconds = controls
            .lifetime
            .unwrap_or(limits::seconds(&call.parameters));
        let Key {
            id,
            secret,
            token,
            arn,
            expires,
            ..
        } = self.issue(call.get("RoleArn"), call.get("RoleSessionName"), seconds);
        Ok(format!(
            "<Credentials><AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey>\
             <SessionToken>{token}</SessionToken><Expiration>{expires:.0}</Expiration></Credentials>\
             <AssumedRoleUser><Arn>{arn}</Arn><AssumedRoleId>AROAEXAMPLE</AssumedRoleId></AssumedRoleUser>"
        ))
    }

    fn signer(&self, request: &Request<Bytes>) -> Result<Key, Error> {
        let key = signatures::access_key(request).and_then(|id| self.keys.lock().get(id).cloned());
        let key = key.filter(|key| header(request, "x-amz-security-token") == Some(&key.token));
        let key = key.ok_or((
            403,
            "InvalidClientTokenId",
            "The security token is invalid".into(),
        ))?;
        signatures::verify(request, &key.secret)
            .map_err(|error| (403, "SignatureDoesNotMatch", error.to_string()))?;
        if key.expires < Timestamp::now() {
            return Err((403, "ExpiredToken", "The security token is expired".into()));
        }
        Ok(key)
    }
}
