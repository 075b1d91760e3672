//! One request, from its headers to its reply.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{
    Method, Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
    http::request::Parts,
};
use tokio::time::{Instant, timeout};

use super::{Imds, TOKEN_HEADER, TTL_HEADER, Token};
use crate::{
    broker::{Entry, Visitor, audit, audit::RelayedKey},
    cluster::Pod,
    identity::Caller,
    model::{Outcome, Route},
    policy::MetadataPath,
    support::{http, http::Reply},
};

pub(super) const ROLES: &str = "meta-data/iam/security-credentials";
const REASON_HEADER: &str = "x-interceptor-reason";

/// How long a request may wait for its pod or its session. SDKs would not retry a failure.
pub(super) const HOLD: Duration = Duration::from_secs(4);
/// Where we can answer without knowing the pod. Go's SDK gives up on IMDSv2 after 500 ms.
const SHORT_HOLD: Duration = Duration::from_millis(250);

pub(super) struct Denial {
    pub outcome: Outcome,
    pub status: StatusCode,
    pub reason: String,
}

pub(super) type Verdict = Result<(Outcome, Reply), Denial>;

pub(super) fn denial(outcome: Outcome, status: StatusCode, reason: impl ToString) -> Denial {
    Denial { outcome, status, reason: reason.to_string() }
}

pub(super) fn served(body: impl Into<Bytes>) -> Verdict {
    Ok((Outcome::Served, http::text(StatusCode::OK, body)))
}

pub(super) struct Exchange<'a> {
    pub imds: &'a Imds,
    pub caller: &'a Caller,
    pub visitor: &'a Visitor,
    pub route: Route,
    pub deadline: Instant,
    request: &'a Parts,
    path: Option<&'a MetadataPath>,
}

impl<'a> Exchange<'a> {
    pub fn new(
        imds: &'a Imds,
        caller: &'a Caller,
        visitor: &'a Visitor,
        request: &'a Parts,
        path: Option<&'a MetadataPath>,
    ) -> Self {
        let route = match path.map_or("", |path| &path.item) {
            "api/token" => Route::Token,
            "meta-data/iam/info" => Route::IamInfo,
            ROLES => Route::RoleName,
            item if item.strip_prefix(ROLES).is_some_and(|rest| rest.starts_with('/')) => Route::Credentials,
            _ => Route::Metadata,
        };
        Self { imds, caller, visitor, route, deadline: Instant::now() + HOLD, request, path }
    }

    pub fn is_imdsv2(&self) -> bool {
        self.route == Route::Token || self.request.headers.contains_key(TOKEN_HEADER)
    }

    pub async fn run(&self) -> Verdict {
        let path = self.check_form()?;
        let upstream_path = (self.route == Route::Metadata)
            .then(|| self.imds.settings.allow_list.upstream_path(path))
            .flatten();
        let entry = self
            .entry(if self.route == Route::Token || upstream_path.is_some() { SHORT_HOLD } else { HOLD })
            .await;
        if let Some(entry) = &entry
            && let Some(exemption) = entry.exemption()
        {
            return Box::pin(self.relay(&entry.pod, exemption, path)).await;
        }
        if self.route == Route::Token {
            return self.token().await;
        }
        self.check_token()?;
        match (self.route, upstream_path) {
            _ if self.caller.pod.is_none() => Err(self.unknown("the caller is not in a pod")),
            (Route::Metadata, Some(path)) => Box::pin(self.metadata(&path)).await,
            (Route::Metadata, None) if path.item == "meta-data/iam" => served("info\nsecurity-credentials/"),
            (Route::Metadata, None) => {
                let reason = format!("{} is not on the list of metadata that pods may read", path.rebuilt());
                Err(denial(Outcome::Blocked, StatusCode::NOT_FOUND, reason))
            }
            _ => self.role(entry, path).await,
        }
    }

    pub fn deny(&self, denial: &Denial) -> Reply {
        // The C runtime's SDKs would take an error's body for the role's name.
        let body = if self.route == Route::RoleName { String::new() } else { format!("{}\n", denial.reason) };
        let mut reply = http::text(denial.status, body);
        let printable =
            denial.reason.chars().map(|it| if it.is_ascii_graphic() { it } else { ' ' }).take(2048);
        if let Ok(reason) = HeaderValue::try_from(printable.collect::<String>()) {
            reply.headers_mut().insert(REASON_HEADER, reason);
        }
        if denial.status == StatusCode::METHOD_NOT_ALLOWED {
            let allowed = if self.route == Route::Token { "OPTIONS, PUT" } else { "GET, HEAD" };
            reply.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
        }
        reply
    }

    pub fn unknown(&self, reason: &str) -> Denial {
        denial(Outcome::UnknownCaller, self.imds.settings.dialect.statuses().unknown_pod, reason)
    }

    fn check_form(&self) -> Result<&'a MetadataPath, Denial> {
        let bad = |status, reason| Err(denial(Outcome::BadRequest, status, reason));
        if self.visitor.requests.check().is_err() {
            let reason = format!(
                "the pod makes more than {} requests a second",
                self.imds.settings.requests_per_second
            );
            return Err(denial(Outcome::Limited, StatusCode::TOO_MANY_REQUESTS, reason));
        }
        let Some(path) = self.path else { return bad(StatusCode::NOT_FOUND, "that is not a metadata path") };
        match (self.route == Route::Token, &self.request.method) {
            // IMDSv2 exists to stop requests that an application was tricked into passing on.
            _ if self.is_imdsv2() && self.request.headers.contains_key("x-forwarded-for") => {
                bad(StatusCode::FORBIDDEN, "IMDSv2 refuses a request with X-Forwarded-For")
            }
            (true, &Method::PUT) if !path.is_latest() => {
                bad(StatusCode::FORBIDDEN, "tokens come from /latest/api/token")
            }
            (true, &Method::PUT) | (false, &Method::GET | &Method::HEAD) => Ok(path),
            _ => bad(StatusCode::METHOD_NOT_ALLOWED, "that method is not allowed here"),
        }
    }

    async fn entry(&self, patience: Duration) -> Option<Arc<Entry>> {
        let (resolver, cgroup) = (&self.imds.resolver, self.caller.pod.as_ref()?);
        match resolver.find(cgroup) {
            None => timeout(patience, Box::pin(resolver.search(cgroup, &self.visitor.search))).await.ok()?,
            found => found,
        }
    }

    /// Never fails for an unknown pod, since that would turn several SDKs to IMDSv1 for good.
    async fn token(&self) -> Verdict {
        let ttl = self.request.headers.get(TTL_HEADER).and_then(|ttl| ttl.to_str().ok()?.parse::<u32>().ok());
        let Some(seconds) = ttl.filter(|seconds| (1..=21600).contains(seconds)) else {
            return Err(denial(
                Outcome::BadRequest,
                StatusCode::BAD_REQUEST,
                format!("{TTL_HEADER} must be 1 to 21600"),
            ));
        };
        let real = if self.imds.settings.relay_tokens && self.caller.pod.is_some() {
            let may_ask = || self.imds.upstream_budget.may_read(self.visitor);
            Box::pin(self.imds.upstream.shared_token(SHORT_HOLD, may_ask)).await
        } else {
            None
        };
        let (token, seconds) = match real {
            Some((token, left)) => (token.as_bytes().to_vec(), seconds.min(left.as_secs() as u32 + 1)),
            None => (self.imds.tokens.issue(self.caller.uid(), seconds).into_bytes(), seconds),
        };
        let mut reply = http::text(StatusCode::OK, token);
        reply.headers_mut().insert(TTL_HEADER, seconds.into());
        Ok((Outcome::Served, reply))
    }

    fn presented_token(&self) -> Option<(&HeaderValue, Token)> {
        let token = self.request.headers.get(TOKEN_HEADER)?;
        Some((token, self.imds.tokens.check(token.as_bytes(), self.caller.uid())))
    }

    fn check_token(&self) -> Result<(), Denial> {
        let settings = &self.imds.settings;
        let reason = match self.presented_token() {
            Some((_, Token::Valid)) => return Ok(()),
            Some((token, Token::Foreign)) if settings.foreign_tokens && !token.is_empty() => return Ok(()),
            None if !settings.require_imdsv2 => return Ok(()),
            None => "IMDSv2 is required: PUT /latest/api/token first",
            Some(_) => "the IMDSv2 token has expired, or was not issued to this pod",
        };
        Err(denial(Outcome::BadToken, StatusCode::UNAUTHORIZED, reason))
    }

    async fn metadata(&self, path: &str) -> Verdict {
        match self.imds.upstream.get(path, || self.imds.upstream_budget.may_read(self.visitor)).await {
            Some(Ok((status, body))) => Ok((Outcome::Served, http::text(status, body))),
            Some(Err(error)) => Err(denial(Outcome::Unavailable, StatusCode::SERVICE_UNAVAILABLE, error)),
            None => Err(denial(
                Outcome::Limited,
                StatusCode::TOO_MANY_REQUESTS,
                "the pod reads too much uncached metadata",
            )),
        }
    }

    /// An exempt pod's request goes to the real service, with the one header that matters to it.
    async fn relay(&self, pod: &Pod, exemption: &str, path: &MetadataPath) -> Verdict {
        if !self.imds.upstream_budget.may_relay(self.visitor) {
            let reason = "the pod sends too many requests to the real metadata service";
            return Err(denial(Outcome::Limited, StatusCode::TOO_MANY_REQUESTS, reason));
        }
        let (upstream, method, path) = (&self.imds.upstream, self.request.method.clone(), path.rebuilt());
        let ttl = self.request.headers.get(TTL_HEADER).map(|ttl| (TTL_HEADER, ttl.clone()));
        let reply = match self.presented_token() {
            _ if self.route == Route::Token => upstream.send(method, &path, ttl).await,
            // It got this token before it was known to be exempt.
            Some((_, Token::Valid)) => upstream.as_agent(method, &path).await,
            token => {
                upstream.send(method, &path, token.map(|(token, _)| (TOKEN_HEADER, token.clone()))).await
            }
        };
        let unavailable =
            |error| denial(Outcome::Unavailable, StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}"));
        let reply = reply.map_err(unavailable)?;
        if reply.status().is_success() && self.route != Route::Token {
            self.audit_relay(pod, exemption, &path, reply.body());
        }
        Ok((Outcome::Relayed, passed_on(reply)))
    }

    /// Once for each access key, and once for each other path.
    fn audit_relay(&self, pod: &Pod, exemption: &str, path: &str, body: &[u8]) {
        let has_credentials = path.contains("/security-credentials/");
        let key: RelayedKey =
            has_credentials.then(|| serde_json::from_slice(body).ok()).flatten().unwrap_or_default();
        if self.visitor.history.lock().is_unaudited(key.access_key_id.as_deref().unwrap_or(path)) {
            audit::relayed(pod, exemption, path, &key);
        }
    }
}

fn passed_on(real: Response<Bytes>) -> Reply {
    let (head, body) = real.into_parts();
    let mut reply = http::text(head.status, body);
    let kept = head.headers.iter().filter(|(name, _)| *name == CONTENT_TYPE || *name == TTL_HEADER);
    reply.headers_mut().extend(kept.map(|(name, value)| (name.clone(), value.clone())));
    reply
}
