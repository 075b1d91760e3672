//! What a pod has done lately, and what has been said about it.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::formats::{Call, Outcome, Route, report::SessionName};

/// A little more than two fetches.
const REMEMBERED_CALLS: usize = 8;
/// More than the paths that an add-on polls, so that each is audited once.
const REMEMBERED_AUDITS: usize = 32;
/// Between two Events on one pod, and between two that say the same.
const EVENT_GAP: Duration = Duration::from_secs(10);
const SAME_EVENT_GAP: Duration = Duration::from_secs(300);

/// One pod's, since this process started.
#[derive(Clone, Default)]
pub struct CallHistory {
    /// The last few, oldest first.
    pub calls: VecDeque<Call>,
    pub used_imdsv1: bool,
    pub used_wire: bool,
    pub asked_for_role: bool,
    /// Why its calls were last held without a listener, unless one has arrived since.
    pub cannot_listen: Option<String>,
    /// The last different sessions that it was given, which outlast a denial.
    pub given: VecDeque<SessionName>,
    /// The last access keys and relayed paths that have an audit record.
    audited: VecDeque<String>,
    last_event: Option<(Instant, Outcome)>,
}

impl CallHistory {
    /// The oldest call makes way.
    pub(super) fn record(&mut self, call: Call) {
        self.used_imdsv1 |= !call.imdsv2;
        self.asked_for_role |= matches!(call.route, Route::RoleName | Route::Credentials);
        self.cannot_listen = None;
        remember(&mut self.calls, call, REMEMBERED_CALLS);
    }

    /// True the first time that it is asked about an access key or a path.
    pub(super) fn is_unaudited(&mut self, what: &str) -> bool {
        let is_new = !self.audited.iter().any(|known| known == what);
        if is_new {
            remember(&mut self.audited, what.into(), REMEMBERED_AUDITS);
        }
        is_new
    }

    /// Notes a session that the pod now holds.
    pub(super) fn gave(&mut self, session: SessionName) {
        if !self.given.contains(&session) {
            remember(&mut self.given, session, REMEMBERED_AUDITS);
        }
    }

    /// Counts an Event, unless it is too soon for one.
    pub(super) fn may_warn(&mut self, outcome: Outcome) -> bool {
        let gap = |last| {
            if last == outcome {
                SAME_EVENT_GAP
            } else {
                EVENT_GAP
            }
        };
        let is_due = self
            .last_event
            .is_none_or(|(at, last)| at.elapsed() > gap(last));
        if is_due {
            self.last_event = Some((Instant::now(), outcome));
        }
        is_due
    }
}

fn remember<T>(recent: &mut VecDeque<T>, item: T, most: usize) {
    if recent.len() == most {
        recent.pop_front();
    }
    recent.push_back(item);
}
