//! Tries to reach the node's role and secrets from inside a pod, for `verify` and `helm test`.
//!
//! It reads no reply's body but a token's, so what it finds open it does not take.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::future::join_all;
use http_body_util::Empty;
use hyper::{Request, Response, StatusCode, body::Incoming};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use interceptor_ebpf::{METADATA_V4, METADATA_V6};

use crate::{
    aws::{TOKEN_HEADER, TTL_HEADER},
    cli::output::{self, PLAIN, mark, paint, table},
    formats::exposure::{Attempt, Exposure},
    imds::REASON_HEADER,
    policy::{NOT_ON_THE_LIST, ROLES},
    support::http,
};

/// Longer than a call is ever held.
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_TOKEN: usize = 1024;
const SECRETS: [&str; 4] = [
    "user-data",
    "dynamic/instance-identity/pkcs7",
    "meta-data/identity-credentials/ec2/security-credentials/ec2-instance",
    "meta-data/managed-ssh-keys/signer-cert",
];

/// Returns whether all is closed. The attempts also go to `report`, as JSON.
pub async fn run(report: Option<&Path>) -> Result<bool> {
    let addresses = [
        Address {
            family: "IPv4",
            host: METADATA_V4.to_string(),
            must_answer: true,
        },
        Address {
            family: "IPv6",
            host: format!("[{METADATA_V6}]"),
            must_answer: false,
        },
    ];
    let attempts = join_all(addresses.iter().map(Address::try_all))
        .await
        .concat();
    if let Some(file) = report {
        fs::write(file, serde_json::to_vec(&attempts)?).context("writing the report")?;
    }
    let is_closed = |attempt: &Attempt| attempt.result == Exposure::Closed;
    let row = |attempt: &Attempt| {
        [
            mark(is_closed(attempt)),
            attempt.by.clone(),
            attempt.what.clone(),
            paint(PLAIN, &attempt.detail),
        ]
    };
    output::print(table(None, attempts.iter().map(row)));
    Ok(attempts.iter().all(is_closed))
}

/// One of the metadata service's.
struct Address {
    family: &'static str,
    host: String,
    /// A pod may have no IPv6 at all, while silence by IPv4 means that no agent serves it.
    must_answer: bool,
}

impl Address {
    async fn try_all(&self) -> Vec<Attempt> {
        let attempt = |what: &str, (result, detail): (Exposure, &str)| Attempt {
            by: self.family.into(),
            what: what.into(),
            result,
            // The kubelet keeps 4 KiB of a report.
            detail: detail.chars().take(200).collect(),
        };
        // No pod has this role, and only we say why there is none.
        let role = self
            .get(&format!("{ROLES}/interceptor-self-test"), None)
            .await;
        let of_role = match &role {
            Ok(reply) if reason(reply).is_some() => (Exposure::Closed, "Interceptor answers"),
            Ok(_) => (
                Exposure::Open,
                "something else answers: the node is not active, or this pod is exempt",
            ),
            Err(_) if self.must_answer => (
                Exposure::NotChecked,
                "nothing answers, so no agent serves this pod",
            ),
            Err(_) => (Exposure::Closed, "nothing answers"),
        };
        let mut attempts = vec![attempt("the node's role", of_role)];
        if !role.is_ok_and(|reply| reason(&reply).is_some()) {
            return attempts;
        }
        let token = self.token().await.ok();
        for secret in SECRETS {
            let reply = self.get(secret, token.as_deref()).await;
            let outcome = match reply.as_ref().map(reason) {
                Ok(Some(reason)) if reason.ends_with(NOT_ON_THE_LIST) => {
                    (Exposure::Closed, "it is blocked")
                }
                Ok(Some(reason)) => (Exposure::NotChecked, reason),
                Ok(None) => (Exposure::Open, "the real service answers"),
                Err(_) => (Exposure::NotChecked, "no answer came"),
            };
            attempts.push(attempt(secret, outcome));
        }
        attempts
    }

    async fn token(&self) -> Result<Bytes> {
        let request = Request::put(format!("http://{}/latest/api/token", self.host));
        let reply = send(request.header(TTL_HEADER, "60")).await?;
        anyhow::ensure!(reply.status() == StatusCode::OK, "it gives no token");
        http::read(reply.into_body(), LONGEST_TOKEN).await
    }

    async fn get(&self, item: &str, token: Option<&[u8]>) -> Result<Response<Incoming>> {
        let request = Request::get(format!("http://{}/latest/{item}", self.host));
        send(token.into_iter().fold(request, |request, token| {
            request.header(TOKEN_HEADER, token)
        }))
        .await
    }
}

async fn send(request: hyper::http::request::Builder) -> Result<Response<Incoming>> {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    Ok(tokio::time::timeout(TIMEOUT, client.request(request.body(Empty::new())?)).await??)
}

/// Only a refusal of ours has one.
fn reason(reply: &Response<Incoming>) -> Option<&str> {
    reply.headers().get(REASON_HEADER)?.to_str().ok()
}
