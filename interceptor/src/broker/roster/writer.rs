//! The one task that changes the roster. It takes news at once, and then decides about one pod at a time.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
};
use tracing::warn;

use super::{
    Fetch, Roster,
    known::{Changed, Effects},
    news::News,
};
use crate::{broker::Entry, support::clock::Moment};

/// With where to say, once every pod has followed it, whether it was newer than what was known.
pub(super) type Message = (News, oneshot::Sender<bool>);

type Inbox = mpsc::UnboundedReceiver<Message>;

/// What is left to do about one message.
type Job = (Effects, oneshot::Sender<bool>);

/// Ends with the roster.
pub(super) async fn run(roster: Weak<Roster>, mut inbox: Inbox) {
    while let Some(message) = inbox.recv().await
        && let Some(roster) = roster.upgrade()
    {
        Writer(roster).work_off(message, &mut inbox).await;
    }
}

struct Writer(Arc<Roster>);

impl Writer {
    /// Jobs take turns, so that an edit which touches every pod delays no new one.
    async fn work_off(&self, first: Message, inbox: &mut Inbox) {
        let mut jobs = VecDeque::from([self.take(first)]);
        loop {
            while let Ok(message) = inbox.try_recv() {
                jobs.push_back(self.take(message));
            }
            let Some((mut effects, done)) = jobs.pop_front() else {
                return;
            };
            if let Some(uid) = effects.stale.pop() {
                self.decide(&uid, effects.came_in_bulk);
            }
            if effects.stale.is_empty() {
                // Pods that are gone have kept their leases until now, for new pods to share.
                let was_newer = effects.was_newer;
                drop(effects);
                let _ = done.send(was_newer);
            } else {
                jobs.push_back((effects, done));
                yield_now().await;
            }
        }
    }

    fn take(&self, (news, done): Message) -> Job {
        let roster = &self.0;
        let effects = roster.known.write().step(news, Moment::now());
        if effects.must_store {
            self.store();
        }
        if effects.mirrors_changed {
            roster.mirrors_changed.notify_one();
        }
        if effects.must_store || !effects.gone.is_empty() {
            roster.changed.send_replace(());
        }
        (effects, done)
    }

    fn store(&self) {
        if let Some(store) = &*self.0.store.lock() {
            store();
        }
    }

    /// Does nothing if the pod has gone, or another job has decided about it since.
    fn decide(&self, uid: &str, came_in_bulk: bool) {
        let roster = &self.0;
        let due = roster.known.write().pods.get_mut(uid).and_then(|known| {
            Some((
                known.changed.take()?,
                known.pod.clone(),
                known.entry.clone(),
            ))
        });
        let Some((changed, pod, before)) = due else {
            return;
        };
        let entry = roster.with_facts(&pod, |facts| {
            Entry::decided(&roster.policy, pod.clone(), facts, before.as_deref())
        });
        if let Some(before) = &before {
            self.go_on_from(before, &entry, changed);
        }
        if before.as_ref().is_none_or(|old| old.exemption().is_none())
            && let Some(exemption) = entry.exemption()
            && let Some(warning) = roster.policy.overridden_role(&pod, exemption)
        {
            warn!(pod = pod.title(), "{warning}");
        }
        self.fetch_ahead(&entry, came_in_bulk);
        if let Some(known) = roster.known.write().pods.get_mut(uid) {
            known.entry = Some(Arc::new(entry));
        }
        roster.changed.send_replace(());
    }

    fn go_on_from(&self, before: &Entry, entry: &Entry, changed: Changed) {
        let is_same_pod = Arc::ptr_eq(&before.pod, &entry.pod);
        if !is_same_pod && entry.denial().is_some() && before.denial().is_none() {
            self.store();
        }
        if changed == Changed::Rules {
            entry.refill_allowance();
        }
        if changed > Changed::Itself && before.pod.annotations == entry.pod.annotations {
            entry.carry_over(before, &self.0.cache);
        }
    }

    fn fetch_ahead(&self, entry: &Entry, came_in_bulk: bool) {
        let Fetch::Ahead { spread } = self.0.fetch else {
            return;
        };
        // A pod that runs already has made its first call. One that is starting has not.
        let is_running = came_in_bulk && entry.pod.containers.values().any(Option::is_some);
        let delay = if is_running {
            spread.mul_f64(fastrand::f64())
        } else {
            Duration::ZERO
        };
        for (_, assignment) in entry.assignments() {
            // A refusal is given when the pod calls.
            let _ = entry.lease(assignment, &self.0.cache, delay);
        }
    }
}
