//! One request, from its headers to its reply.

use std::time::Duration;

use bytes::Bytes;
use hyper::{
    Method, StatusCode,
    header::{ALLOW, HeaderValue},
    http::request::Parts,
};
use tokio::time::Instant;

use super::Imds;
use crate::{
    aws::TOKEN_HEADER,
    broker::{Denial, Entry, Visit},
    formats::{Cause, Outcome, Route},
    policy::{MetadataPath, ROLES},
    support::http::{self, Reply},
};

/// The folder of the pod's role, which we list ourselves.
const IAM: &str = "meta-data/iam";
/// SDKs try it before the usual folder, and expect that it may be missing.
const EXTENDED_ROLES: &str = "meta-data/iam/security-credentials-extended";
/// Our own, where a pod asks about itself.
const EXPLAIN: &str = "/interceptor/explain";
/// In each refusal of ours.
pub const REASON_HEADER: &str = "x-interceptor-reason";
/// Some clients refuse a reply with longer headers.
const LONGEST_REASON: usize = 2048;

/// How long a request may wait for its pod or its session. SDKs would not retry a failure.
const PATIENCE: Duration = Duration::from_secs(4);
/// Where we can answer without knowing the pod. Go's SDK gives up on IMDSv2 after 500 ms.
pub const SHORT_PATIENCE: Duration = Duration::from_millis(250);

/// A reply that gives the pod what it asked for.
pub struct Answer {
    pub outcome: Outcome,
    pub reply: Reply,
}

impl Answer {
    /// With the status 200.
    pub fn served(body: impl Into<Bytes>) -> Self {
        Self {
            outcome: Outcome::Served,
            reply: http::text(StatusCode::OK, body),
        }
    }
}

/// One request. The files beside this one have more of its methods.
pub struct Exchange<'a> {
    pub imds: &'a Imds,
    pub visit: &'a Visit,
    pub request: &'a Parts,
    pub route: Route,
    /// When it stops waiting, and is answered with what is known.
    pub deadline: Instant,
    path: Option<&'a MetadataPath>,
}

impl<'a> Exchange<'a> {
    /// `path` is `None` if the request's is no metadata path.
    pub fn new(
        imds: &'a Imds,
        visit: &'a Visit,
        request: &'a Parts,
        path: Option<&'a MetadataPath>,
    ) -> Self {
        let route = match path.map_or("", |path| &path.item) {
            _ if imds.pod_explain && request.uri.path().trim_end_matches('/') == EXPLAIN => {
                Route::Explain
            }
            "api/token" => Route::Token,
            "meta-data/iam/info" => Route::IamInfo,
            ROLES => Route::RoleName,
            item if item
                .strip_prefix(ROLES)
                .is_some_and(|rest| rest.starts_with('/')) =>
            {
                Route::Credentials
            }
            _ => Route::Metadata,
        };
        Self {
            imds,
            visit,
            request,
            route,
            deadline: Instant::now() + PATIENCE,
            path,
        }
    }

    /// Whether it asks for a token or presents one.
    pub fn is_imdsv2(&self) -> bool {
        self.route == Route::Token || self.request.headers.contains_key(TOKEN_HEADER)
    }

    /// Answers it, in the order of the checks that could refuse it.
    pub async fn run(&self) -> Result<Answer, Denial> {
        // First, so that a stranger cannot use up the pod's rate.
        self.visit.check_origin()?;
        self.visit.count_request()?;
        if self.route == Route::Explain {
            return Box::pin(self.explain()).await;
        }
        let path = self.check_form()?;
        let is_metadata = self.route == Route::Metadata;
        let is_open_to_all = self.route == Route::Token
            || is_metadata && self.imds.admission.upstream_path(None, path).is_some();
        let entry = self
            .visit
            .entry(if is_open_to_all {
                SHORT_PATIENCE
            } else {
                PATIENCE
            })
            .await;
        let note_usage = |entry: &Entry| self.visit.note_usage(entry, path, self.is_imdsv2());
        if let Some(entry) = &entry {
            if let Some(exemption) = self.visit.exemption(entry) {
                note_usage(entry);
                return Box::pin(self.relay(&entry.pod, &exemption.to_string(), path)).await;
            }
            // That path names a role, which the inventory must not take for the pod's unless it is given.
            if self.route != Route::Credentials {
                note_usage(entry);
            }
        }
        if self.route == Route::Token {
            return self.token().await;
        }
        self.check_token().await?;
        if self.visit.caller.pod.is_none() {
            return Err(Denial::new(Cause::PodUnknown, "the caller is not in a pod"));
        }
        if let Some(entry) = &entry
            && let Some(denial) = entry.denial()
        {
            return Err(Denial::refusing(&entry.pod, denial));
        }
        let upstream_path =
            |path: &MetadataPath| self.imds.admission.upstream_path(entry.as_deref(), path);
        match (
            self.route,
            is_metadata.then(|| upstream_path(path)).flatten(),
        ) {
            (Route::Metadata, Some(upstream)) => {
                let may_read =
                    |child: &MetadataPath| child.item == IAM || upstream_path(child).is_some();
                Box::pin(self.metadata(&upstream, |body| path.readable_part(body, may_read))).await
            }
            (Route::Metadata, None) if path.item == IAM => {
                Ok(Box::pin(self.iam_listing(entry)).await)
            }
            (Route::IamInfo, _) => Box::pin(self.iam_info(entry)).await,
            (Route::Metadata, None) => {
                if let Some(entry) = &entry
                    && let Some(pending) = entry.pending()
                {
                    return Err(Denial::refusing(&entry.pod, &pending.clone().into()));
                }
                let pod = entry.as_ref().map(|entry| &*entry.pod);
                Err(Denial::blocking(path, pod))
            }
            (Route::Credentials, _) => {
                let answer = self.role(entry.clone(), path).await?;
                entry.as_deref().into_iter().for_each(note_usage);
                Ok(answer)
            }
            _ => self.role(entry, path).await,
        }
    }

    /// The reply that tells the pod why it gets nothing.
    pub fn reject(&self, denial: &Denial) -> Reply {
        let status = denial
            .status
            .unwrap_or_else(|| self.imds.dialect.status(denial.outcome()));
        // The C runtime's SDKs would take an error's body for the role's name.
        let body = if self.route == Route::RoleName {
            String::new()
        } else {
            format!("{}\n", denial.reason)
        };
        let mut reply = http::text(status, body);
        let printable = |character: char| {
            if character.is_ascii_graphic() {
                character
            } else {
                ' '
            }
        };
        let reason: String = denial
            .reason
            .chars()
            .map(printable)
            .take(LONGEST_REASON)
            .collect();
        if let Ok(reason) = HeaderValue::try_from(reason) {
            reply.headers_mut().insert(REASON_HEADER, reason);
        }
        if status == StatusCode::METHOD_NOT_ALLOWED {
            let allowed = if self.route == Route::Token {
                "OPTIONS, PUT"
            } else {
                "GET, HEAD"
            };
            reply
                .headers_mut()
                .insert(ALLOW, HeaderValue::from_static(allowed));
        }
        reply
    }

    /// A denial of a path that is not there, here or on EC2, is no failure.
    pub fn asks_for_something(&self) -> bool {
        self.path
            .is_some_and(|path| !path.item.starts_with(EXTENDED_ROLES))
    }

    fn check_form(&self) -> Result<&'a MetadataPath, Denial> {
        let bad = |status, reason| Err(Denial::with_status(Cause::BadRequest, status, reason));
        let Some(path) = self.path else {
            return bad(StatusCode::NOT_FOUND, "that is not a metadata path");
        };
        // IMDSv2 exists to stop requests that an application was tricked into passing on.
        if self.is_imdsv2() && self.request.headers.contains_key("x-forwarded-for") {
            return bad(
                StatusCode::FORBIDDEN,
                "IMDSv2 refuses a request with X-Forwarded-For",
            );
        }
        match (self.route, &self.request.method) {
            (Route::Token, &Method::PUT) if path.is_latest() => Ok(path),
            (Route::Token, &Method::PUT) => {
                bad(StatusCode::FORBIDDEN, "tokens come from /latest/api/token")
            }
            (route, &Method::GET | &Method::HEAD) if route != Route::Token => Ok(path),
            _ => bad(
                StatusCode::METHOD_NOT_ALLOWED,
                "that method is not allowed here",
            ),
        }
    }
}
