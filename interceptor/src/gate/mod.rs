//! The one rule for a change: a new agent, a new server or a takeover goes ahead only if every pod
//! that is served now would still be served.
//!
//! [`Gate::losses`] finds who would not be, and [`Gate::judge`] says whether that stops the change.
//!
//! May use: broker, cluster, policy, settings.

mod blocked;
mod losses;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::warn;

use self::losses::TestFetches;
pub use self::{blocked::Blocked, losses::Loss};
use crate::{
    broker::{Assignment, Entry, Roster},
    cluster::Events,
    formats::{
        checkpoint,
        serving::{Served, Serving},
    },
    model::Request,
    policy::{self, Decision},
    settings::AcceptedLoss,
};

/// A proof is tried every few seconds, and one Event a minute says enough.
const EVENT_GAP: Duration = Duration::from_secs(60);
/// A successor waits for our answer, and can do without the principal.
const PRINCIPAL_PATIENCE: Duration = Duration::from_secs(2);

const OPENING: &str = "this node is active, and with audit or without its takeover label \
    every pod there would have the node's role, and no other. \
    If that is not meant, set audit to false, or label the node";

/// One daemon's side of the rule, as a successor and as a predecessor.
pub struct Gate {
    roster: Arc<Roster>,
    accepted: Vec<AcceptedLoss>,
    /// The acceptances that earlier changes have spent.
    inherited: Mutex<BTreeSet<String>>,
    test_fetches: TestFetches,
    events: Events,
    /// The UID of this daemon's own pod, which gets the Events.
    instance: String,
    last_event: Mutex<Option<Instant>>,
    /// The losses that stopped the last proof.
    objection: Mutex<Option<String>>,
}

impl Gate {
    /// The administrator has `accepted` these losses for this change.
    pub fn new(
        roster: Arc<Roster>,
        accepted: Vec<AcceptedLoss>,
        events: Events,
        instance: String,
    ) -> Arc<Self> {
        let test_fetches = TestFetches::new(roster.cache.source());
        Arc::new(Self {
            roster,
            accepted,
            inherited: Mutex::default(),
            test_fetches,
            events,
            instance,
            last_event: Mutex::default(),
            objection: Mutex::default(),
        })
    }

    /// What to tell a successor. `has_session` is asked about each assignment that was granted.
    pub async fn serving(&self, has_session: impl Fn(&Served, &Assignment) -> bool) -> Serving {
        let principal = timeout(PRINCIPAL_PATIENCE, self.roster.cache.source().principal()).await;
        let entries = self.roster.select(|pod| !pod.finished);
        let served = |entry: &Entry, container: Option<&str>, assignment: &Assignment| {
            let pod = Served {
                uid: entry.pod.cgroup_uid().into(),
                container: container.map(Into::into),
                ..Served::default()
            };
            // One whose renewal STS denies is failing already, with or without a change.
            let is_failing = assignment.leased().is_some_and(|lease| lease.is_denied());
            match &assignment.decision {
                Decision::Exempt(_) => Some(Served {
                    exempt: true,
                    ..pod
                }),
                Decision::Granted(request) if !is_failing && has_session(&pod, assignment) => {
                    Some(Served {
                        request: Some(digest(request)),
                        ..pod
                    })
                }
                _ => None,
            }
        };
        let pods = entries.iter().flat_map(|entry| {
            entry
                .assignments()
                .filter_map(|(container, assignment)| served(entry, container, assignment))
        });
        let mut accepted = self.inherited.lock().clone();
        accepted.extend(self.accepted.iter().map(ToString::to_string));
        Serving {
            pods: pods.collect(),
            principal: principal.ok().and_then(Result::ok),
            accepted: accepted.into_iter().collect(),
            ..Serving::default()
        }
    }

    /// Lets the change go ahead, unless a loss is neither the pod's own fault nor accepted.
    /// What the predecessor had accepted is `spent`. Returns the namespaces whose pods lose by it.
    pub fn judge(
        &self,
        mut losses: Vec<Loss>,
        spent: &[String],
    ) -> Result<BTreeSet<String>, Blocked> {
        // A pod that changes under the proof would otherwise choose its outcome.
        losses.retain(|loss| loss.still_applies(&self.roster));
        let in_force = self
            .accepted
            .iter()
            .filter(|accepted| !spent.contains(&accepted.to_string()));
        let in_force: Vec<_> = in_force.collect();
        let is_accepted = |loss: &Loss| {
            in_force
                .iter()
                .any(|accepted| accepted.covers(&loss.entry.pod.namespace))
        };
        let (tolerated, blocking): (Vec<_>, Vec<_>) = losses
            .into_iter()
            .partition(|loss| loss.is_tolerated || is_accepted(loss));
        if !blocking.is_empty() {
            let namespaces = self.roster.known_namespaces();
            let blocked = Blocked::new(&blocking, &in_force, spent, |name| {
                namespaces.contains(name)
            });
            *self.objection.lock() = Some(blocked.losses.clone());
            self.report_blocked(&blocked);
            return Err(blocked);
        }
        *self.objection.lock() = (!tolerated.is_empty()).then(|| blocked::describe(&tolerated));
        self.go_ahead();
        Ok(tolerated
            .iter()
            .map(|loss| loss.entry.pod.namespace.clone())
            .collect())
    }

    /// Lets an active node go into standby only if every loss is accepted, since that opens it to later pods too.
    pub fn judge_opening(&self, spent: &[String]) -> Result<(), Blocked> {
        self.unless_all_is_accepted(OPENING.into(), spent)
    }

    /// The same for cutting the host's own cgroups off, which belong to no namespace.
    pub fn judge_host(
        &self,
        cut_off: Result<Vec<String>>,
        spent: &[String],
    ) -> Result<(), Blocked> {
        let losses = match cut_off {
            Ok(cgroups) if cgroups.is_empty() => return Ok(()),
            Ok(cgroups) => format!(
                "the host's processes in {} would lose the real service, unless --host-cgroup names them",
                cgroups.join(", ")
            ),
            Err(error) => format!("it is not known what the host would lose: {error:#}"),
        };
        self.unless_all_is_accepted(losses, spent)
    }

    fn unless_all_is_accepted(&self, losses: String, spent: &[String]) -> Result<(), Blocked> {
        let accepts_all = |accepted: &AcceptedLoss| {
            accepted.covers(AcceptedLoss::ALL) && !spent.contains(&accepted.to_string())
        };
        if self.accepted.iter().any(accepts_all) {
            return Ok(());
        }
        let blocked = Blocked::of_all(losses, spent);
        self.report_blocked(&blocked);
        Err(blocked)
    }

    /// Has successors told of these acceptances too, so that a rollback cannot bring one back.
    pub fn inherit(&self, spent: Vec<String>) {
        self.inherited.lock().extend(spent);
    }

    /// Ends the proof, and says who loses by the change. With no predecessor left, that needs no verdict.
    pub fn go_ahead(&self) {
        self.test_fetches.forget();
        if let Some(losses) = self.objection.lock().take() {
            let message = format!("going ahead, although {losses}");
            warn!("{message}");
            self.event("CredentialsWithdrawn", &message);
        }
    }

    fn report_blocked(&self, blocked: &Blocked) {
        let mut last = self.last_event.lock();
        if last.is_none_or(|at| at.elapsed() > EVENT_GAP) {
            *last = Some(Instant::now());
            self.event("ChangeBlocked", &blocked.to_string());
        }
    }

    fn event(&self, reason: &str, message: &str) {
        if let Some(own) = self.roster.get(&self.instance) {
            self.events.warn(&own.pod, reason, message);
        }
    }
}

/// The same in every release that would make the same call.
fn digest(request: &Request) -> String {
    let stored = checkpoint::Request::from(request.clone());
    policy::digest(&serde_json::to_vec(&stored).unwrap_or_default())
}
