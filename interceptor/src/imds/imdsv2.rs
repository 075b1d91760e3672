//! Hands out tokens, and checks the one that a request presents.

use hyper::header::HeaderValue;
use tokio::time::{timeout, timeout_at};

use super::{
    Token,
    exchange::{Answer, Exchange, SHORT_PATIENCE},
};
use crate::{
    aws::{LONGEST_TOKEN_LIFE, TOKEN_HEADER, TTL_HEADER},
    broker::Denial,
    formats::Cause,
};

impl Exchange<'_> {
    /// Never fails for an unknown pod, since that would turn several SDKs to IMDSv1 for good.
    pub async fn token(&self) -> Result<Answer, Denial> {
        let longest = LONGEST_TOKEN_LIFE.as_secs() as u32;
        let ttl = self
            .request
            .headers
            .get(TTL_HEADER)
            .and_then(|ttl| ttl.to_str().ok()?.parse::<u32>().ok());
        let Some(seconds) = ttl.filter(|seconds| (1..=longest).contains(seconds)) else {
            return Err(Denial::new(
                Cause::BadRequest,
                format!("{TTL_HEADER} must be 1 to {longest}"),
            ));
        };
        let caller = &self.visit.caller;
        let real = if self.imds.relay_tokens && caller.pod.is_some() {
            Box::pin(
                self.imds
                    .metadata
                    .shared_token(SHORT_PATIENCE, || self.visit.may_read_upstream()),
            )
            .await
        } else {
            None
        };
        let (token, seconds) = match real {
            Some((token, left)) => (
                token.as_bytes().to_vec(),
                seconds.min(left.as_secs() as u32 + 1),
            ),
            None => (
                self.imds.tokens.issue(caller.uid(), seconds).into_bytes(),
                seconds,
            ),
        };
        let mut answer = Answer::served(token);
        answer
            .reply
            .headers_mut()
            .insert(TTL_HEADER, seconds.into());
        Ok(answer)
    }

    /// The request's token, and what it is worth.
    pub fn presented_token(&self) -> Option<(&HeaderValue, Token)> {
        let token = self.request.headers.get(TOKEN_HEADER)?;
        Some((
            token,
            self.imds
                .tokens
                .check(token.as_bytes(), self.visit.caller.uid()),
        ))
    }

    /// A pod may hold one from before the guard, or from the previous tool. Identity never rests on it.
    async fn is_real_token(&self, token: &HeaderValue) -> bool {
        let verdict = self
            .imds
            .metadata
            .accepts(token, || self.visit.may_read_upstream());
        if token.is_empty() {
            return false;
        }
        let verdict = Box::pin(timeout(SHORT_PATIENCE, verdict)).await;
        verdict.ok().flatten().unwrap_or(self.imds.foreign_tokens)
    }

    /// Refuses a token that is not good, and a request without one if those are required.
    pub async fn check_token(&self) -> Result<(), Denial> {
        let admission = &self.imds.admission;
        match self.presented_token() {
            Some((_, Token::Valid)) => Ok(()),
            Some((token, Token::Foreign)) if self.is_real_token(token).await => Ok(()),
            None => {
                let _ = Box::pin(timeout_at(self.deadline, admission.until_decided())).await;
                admission.check_tokenless()
            }
            Some(_) => Err(Denial::new(
                Cause::BadToken,
                "the IMDSv2 token has expired, or was not issued to this pod",
            )),
        }
    }
}
