//! One request's session or failure, and when to try next.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, warn};

use crate::{
    model::{Failure, FailureKind, Request, Session, Source},
    support::{backoff::Backoff, clock},
};

/// An outage may be over at once, while a denial waits for a person.
const AFTER_OUTAGE: Backoff = Backoff {
    first: Duration::from_millis(200),
    longest: Duration::from_secs(60),
};
const AFTER_DENIAL: Backoff = Backoff {
    first: Duration::from_secs(2),
    longest: Duration::from_secs(600),
};
/// A session with less left would expire on its way to AWS.
pub const MARGIN: Duration = Duration::from_secs(5);

/// What is known about one request.
pub struct State {
    pub held: Option<Held>,
    /// The outcome of the last attempt, if it failed.
    pub failure: Option<(Failure, Timestamp)>,
    /// When a caller may next cause an attempt.
    pub on_demand: Instant,
    pub doubt: Doubt,
}

/// Whether the source may have changed its mind. Until it has answered, the session is due.
#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    None,
    /// No attempt has begun since.
    Raised,
    /// One has, and has not succeeded yet.
    Asked,
}

/// When a session is fetched again.
pub enum Next {
    AtRenewal,
    Retry(Backoff),
    WhenAsked,
}

/// A session, with its expiry on both clocks: it is over when either says so.
pub struct Held {
    pub session: Arc<Session>,
    deadline: Instant,
    renew_with: Duration,
}

impl Held {
    /// It is renewed at a random point of the source's window.
    pub fn new(session: Session, source: &dyn Source) -> Self {
        let life: Duration = session
            .expires
            .duration_since(session.issued)
            .try_into()
            .unwrap_or_default();
        let window = source.renewal();
        let age = window.start + fastrand::f64() * (window.end - window.start);
        let deadline = Instant::now() + clock::until(session.expires).min(life);
        Self {
            deadline,
            renew_with: life.mul_f64(1.0 - age),
            session: Arc::new(session),
        }
    }

    /// The time until the session expires.
    pub fn left(&self) -> Duration {
        clock::until(self.session.expires).min(self.deadline - Instant::now())
    }
}

impl State {
    /// Before any attempt.
    pub fn new(held: Option<Held>) -> Self {
        Self {
            held,
            failure: None,
            on_demand: Instant::now(),
            doubt: Doubt::None,
        }
    }

    /// The same, where only an attempt that begins later will do.
    pub fn doubted(held: Option<Held>) -> Self {
        Self {
            doubt: Doubt::Raised,
            ..Self::new(held)
        }
    }

    /// An attempt begins.
    pub fn asking(&mut self) {
        if self.doubt == Doubt::Raised {
            self.doubt = Doubt::Asked;
        }
    }

    /// The session, unless it is about to expire.
    pub fn valid(&self) -> Option<Arc<Session>> {
        self.held
            .as_ref()
            .filter(|held| held.left() > MARGIN)
            .map(|held| held.session.clone())
    }

    /// Serves this session from now on.
    pub fn hold(&mut self, held: Held) {
        self.held = Some(held);
        self.failure = None;
    }

    /// Takes the outcome of an attempt.
    pub fn succeeded(&mut self, held: Held) -> Next {
        debug!(role = %held.session.role, expires = %held.session.expires, "fetched a session");
        self.hold(held);
        if self.doubt == Doubt::Asked {
            self.doubt = Doubt::None;
        }
        // A server that cannot reach STS answers with the session that is due already.
        if self.until_renewal().is_zero() {
            Next::Retry(AFTER_DENIAL)
        } else {
            Next::AtRenewal
        }
    }

    /// The same. A valid session outlasts an outage and a denial.
    pub fn failed(&mut self, request: &Request, failure: Failure) -> Next {
        let next = match failure.kind {
            FailureKind::Unavailable => Next::Retry(AFTER_OUTAGE),
            FailureKind::Denied => Next::Retry(AFTER_DENIAL),
            FailureKind::NoRole | FailureKind::Refused => Next::WhenAsked,
        };
        if let Next::WhenAsked = next {
            // Unlike an outage, the server's "no" ends the session here and now.
            self.held = None;
        } else {
            let role = request.role().map(|role| role.as_str());
            warn!(
                role,
                error = failure.message,
                still_valid = self.valid().is_some(),
                "cannot fetch a session"
            );
        }
        self.failure = Some((failure, clock::now()));
        next
    }

    /// Zero if it is due, or there is no session.
    pub fn until_renewal(&self) -> Duration {
        match (&self.held, self.doubt) {
            (Some(held), Doubt::None) => held.left().saturating_sub(held.renew_with),
            _ => Duration::ZERO,
        }
    }
}
