//! The requests that the real service answers.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{StatusCode, header::CONTENT_TYPE};

use super::{
    Token,
    exchange::{Answer, Exchange},
};
use crate::{
    aws::{Reading, TOKEN_HEADER, TTL_HEADER},
    broker::Denial,
    formats::{Cause, Outcome, Route},
    model::Pod,
    policy::MetadataPath,
    support::http,
};

impl Exchange<'_> {
    /// Metadata that the allow-list has passed, from the cache if it is there. The pod sees what is `shown` of it.
    pub async fn metadata(
        &self,
        path: &str,
        shown: impl FnOnce(Bytes) -> Bytes,
    ) -> Result<Answer, Denial> {
        match self
            .imds
            .metadata
            .get(path, || self.visit.may_read_upstream())
            .await
        {
            Reading::Answered(status, body) => Ok(Answer {
                outcome: Outcome::Served,
                reply: http::text(
                    status,
                    if status.is_success() {
                        shown(body)
                    } else {
                        body
                    },
                ),
            }),
            Reading::Failed(error) => Err(unavailable(&error)),
            Reading::Limited => Err(Denial::new(
                Cause::RateLimited,
                "the pod reads too much uncached metadata",
            )),
        }
    }

    /// An exempt pod's request goes to the real service, with the one header that matters to it.
    pub async fn relay(
        &self,
        pod: &Arc<Pod>,
        exemption: &str,
        path: &MetadataPath,
    ) -> Result<Answer, Denial> {
        self.visit.count_relay()?;
        let metadata = &self.imds.metadata;
        let method = self.request.method.clone();
        let path = path.rebuilt();
        let real = match self.presented_token() {
            _ if self.route == Route::Token => {
                let ttl = self
                    .request
                    .headers
                    .get(TTL_HEADER)
                    .map(|ttl| (TTL_HEADER, ttl.clone()));
                metadata.send(method, &path, ttl).await
            }
            // It got this token before it was known to be exempt.
            Some((_, Token::Valid)) => metadata.as_agent(method, &path).await,
            token => {
                metadata
                    .send(
                        method,
                        &path,
                        token.map(|(token, _)| (TOKEN_HEADER, token.clone())),
                    )
                    .await
            }
        };
        let (head, body) = real.map_err(|error| unavailable(&error))?.into_parts();
        if head.status.is_success() && self.route != Route::Token {
            self.visit.audit_relay(pod, exemption, &path, &body);
        }
        let mut reply = http::text(head.status, body);
        let kept = head
            .headers
            .iter()
            .filter(|(name, _)| *name == CONTENT_TYPE || *name == TTL_HEADER);
        reply
            .headers_mut()
            .extend(kept.map(|(name, value)| (name.clone(), value.clone())));
        Ok(Answer {
            outcome: Outcome::Relayed,
            reply,
        })
    }
}

fn unavailable(error: &anyhow::Error) -> Denial {
    Denial::with_status(
        Cause::MetadataDown,
        StatusCode::SERVICE_UNAVAILABLE,
        format!("{error:#}"),
    )
}
