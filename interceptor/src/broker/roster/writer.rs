//! The one task that changes the roster. It takes news at once, and then decides about one pod at a time.

use std::{
    collections::{HashMap, VecDeque},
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
    known::KnownPod,
    news::News,
    step::{Changed, step},
};
use crate::{broker::Entry, policy::Decision, support::clock::Moment};

/// With where to say, once every pod has followed it, whether it was newer than what was known.
pub(super) type Message = (News, oneshot::Sender<bool>);

/// What is left to do about one message.
struct Job {
    /// The UIDs of the pods to decide about.
    pods: Vec<String>,
    came_in_bulk: bool,
    /// They keep their leases until the end, for new pods to share.
    gone: Vec<KnownPod>,
    was_newer: bool,
    done: oneshot::Sender<bool>,
}

#[derive(Default)]
pub(super) struct Writer {
    /// For each pod whose entry is out of date, the widest change since it was made.
    stale: HashMap<String, Changed>,
    unstored: Unstored,
}

/// What has changed since the writer last had the facts stored.
#[derive(Default)]
struct Unstored {
    pods: bool,
    namespaces: bool,
}

impl Writer {
    /// Jobs take turns, so that an edit which touches every pod delays no new one. Ends with the roster.
    pub async fn run(mut self, roster: Weak<Roster>, mut inbox: mpsc::UnboundedReceiver<Message>) {
        while let Some(first) = inbox.recv().await
            && let Some(roster) = roster.upgrade()
        {
            let mut jobs = VecDeque::from([self.take(&roster, first)]);
            while let Some(mut job) = jobs.pop_front() {
                while let Ok(message) = inbox.try_recv() {
                    jobs.push_back(self.take(&roster, message));
                }
                if let Some(uid) = job.pods.pop() {
                    self.decide(&roster, &uid, job.came_in_bulk);
                }
                if job.pods.is_empty() {
                    drop(job.gone);
                    let _ = job.done.send(job.was_newer);
                } else {
                    jobs.push_back(job);
                    yield_now().await;
                }
            }
            self.stale.shrink_to_fit();
        }
    }

    fn take(&mut self, roster: &Roster, (news, done): Message) -> Job {
        let effects = step(&mut roster.known.write(), news, Moment::now());
        self.unstored.pods |= !effects.changed_pods.is_empty();
        self.unstored.namespaces |= effects.namespace_edited;
        if effects.rules_changed {
            self.store(roster);
        }
        if effects.mirrors_changed {
            roster.mirrors_changed.notify_one();
        }
        let mut gone = effects.gone.iter().flat_map(|known| &known.entry);
        if gone.any(|entry| entry.is_exempt_on_host()) {
            roster.host_exemptions_changed.notify_one();
        }
        if effects.rules_changed || !effects.gone.is_empty() {
            roster.changed.send_replace(());
        }

        let mut pods = effects.changed_pods;
        for uid in &pods {
            self.mark(uid, Changed::Itself);
        }
        for (changed, is_affected) in effects.affected {
            for (uid, known) in &roster.known.read().pods {
                if is_affected(&known.pod) {
                    self.mark(uid, changed);
                    pods.push(uid.clone());
                }
            }
        }
        Job {
            pods,
            came_in_bulk: effects.came_in_bulk,
            gone: effects.gone,
            was_newer: effects.was_newer,
            done,
        }
    }

    fn mark(&mut self, uid: &str, changed: Changed) {
        let widest = self.stale.entry(uid.into()).or_insert(changed);
        *widest = changed.max(*widest);
    }

    fn store(&mut self, roster: &Roster) {
        self.unstored = Unstored::default();
        if let Some(store) = &*roster.store.lock() {
            store();
        }
    }

    /// Does nothing if the pod has gone, or another job has decided about it since.
    fn decide(&mut self, roster: &Roster, uid: &str, came_in_bulk: bool) {
        let copy = |known: &KnownPod| (known.pod.clone(), known.entry.clone());
        let known = roster.known.read().pods.get(uid).map(copy);
        let (Some(changed), Some((pod, before))) = (self.stale.remove(uid), known) else {
            return;
        };
        let before = before.as_deref();
        let entry = roster.with_facts(&pod, |facts| {
            Entry::decided(&roster.policy, pod.clone(), facts, before)
        });
        if self.is_unstored_no(&entry, before) {
            self.store(roster);
        }
        if changed == Changed::Rules {
            entry.refill_allowance();
        }
        if let Some(before) = before
            && changed > Changed::Itself
            && before.pod.annotations == pod.annotations
        {
            entry.carry_over(before, &roster.cache);
        }
        if before.is_none_or(|before| before.exemption().is_none())
            && let Some(exemption) = entry.exemption()
            && let Some(warning) = roster.policy.overridden_role(&pod, exemption)
        {
            warn!(pod = pod.title(), "{warning}");
        }
        fetch_ahead(roster, &entry, came_in_bulk);
        let has_flipped = entry.is_exempt_on_host() != before.is_some_and(Entry::is_exempt_on_host);
        if let Some(known) = roster.known.write().pods.get_mut(uid) {
            known.entry = Some(Arc::new(entry));
        }
        if has_flipped {
            roster.host_exemptions_changed.notify_one();
        }
        roster.changed.send_replace(());
    }

    /// Whether the next agent might give what this entry withholds. What a pod gives up itself can wait.
    fn is_unstored_no(&self, entry: &Entry, before: Option<&Entry>) -> bool {
        let is_news = || match before {
            Some(before) => !before.own_reading().eq(entry.own_reading()),
            None => entry
                .own_reading()
                .any(|own| matches!(own, Decision::Refused(_))),
        };
        let has_denying_label = self.unstored.pods && before.is_some() && entry.denial().is_some();
        (self.unstored.namespaces || has_denying_label) && is_news()
    }
}

fn fetch_ahead(roster: &Roster, entry: &Entry, came_in_bulk: bool) {
    let Fetch::Ahead { spread } = roster.fetch else {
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
        let _ = entry.lease(assignment, &roster.cache, delay);
    }
}
