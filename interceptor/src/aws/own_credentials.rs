//! The credentials that this process calls STS with.

use std::time::Duration;

use aws_credential_types::Credentials;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    model::Failure,
    support::{clock, warning::Warning},
};

/// EC2 has new credentials ready at least five minutes before the old ones end.
const RENEW_WITH: Duration = Duration::from_secs(600);
/// So that a burst of fetches causes one attempt.
const RETRY: Duration = Duration::from_secs(2);

/// Renews early, keeps valid credentials when a renewal fails, and forgets those that STS rejects.
/// The SDK's own cache cannot be told to do the last.
#[derive(Default)]
pub struct OwnCredentials {
    state: Mutex<State>,
    /// Why the last renewal failed.
    pub fault: Warning,
}

#[derive(Default)]
struct State {
    credentials: Option<Credentials>,
    last_attempt: Option<(Instant, Result<(), Failure>)>,
}

impl OwnCredentials {
    /// `load` is run only if a renewal is due, and is given those that are in use.
    pub async fn get<F: Future<Output = Result<Credentials, Failure>>>(
        &self,
        load: impl FnOnce(Option<Credentials>) -> F,
    ) -> Result<Credentials, Failure> {
        let mut state = self.state.lock().await;
        let rested = state
            .last_attempt
            .as_ref()
            .is_none_or(|(at, _)| at.elapsed() >= RETRY);
        // Those of a file name no end, and something else may have renewed it.
        let is_due = |credentials: &Credentials| {
            credentials.expiry().is_none() || left(credentials) < RENEW_WITH
        };
        if rested && state.credentials.as_ref().is_none_or(is_due) {
            let outcome = load(state.credentials.clone())
                .await
                .map(|credentials| state.credentials = Some(credentials));
            let fault = |failure: &Failure| match state.credentials {
                Some(_) => format!("the old keys stay in use, since {failure}"),
                None => failure.to_string(),
            };
            self.fault.set(outcome.as_ref().err().map(fault));
            state.last_attempt = Some((Instant::now(), outcome));
        }
        match (&state.credentials, &state.last_attempt) {
            (Some(credentials), _) if !left(credentials).is_zero() => Ok(credentials.clone()),
            (_, Some((_, Err(failure)))) => Err(failure.clone()),
            _ => Err(Failure::unavailable(
                "Interceptor's own AWS credentials have expired, or are not valid: renew them",
            )),
        }
    }

    /// Drops the cached credentials, so that the next call loads new ones.
    pub fn forget(&self) {
        // If it is locked, a renewal is under way already.
        if let Ok(mut state) = self.state.try_lock() {
            state.credentials = None;
        }
    }
}

fn left(credentials: &Credentials) -> Duration {
    credentials
        .expiry()
        .and_then(|expiry| expiry.try_into().ok())
        .map_or(Duration::MAX, clock::until)
}
