//! What is kept about each pod: while its cgroup exists, and for a while after.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    containers::Named, failure_events::Told, history::remember, limits::PodLimits, resolver::Search,
};
use crate::{
    formats::history::{Histories, History},
    model::Pod,
    support::{clock, fair_share::least_missed},
};

/// The bounds on the histories of pods that have ended: a night's Jobs, in about a megabyte.
const ENDED_PODS: usize = 200;
const ENDED_FOR: Duration = Duration::from_secs(24 * 3600);
/// More than the paths that an add-on polls, so that each is audited once.
const REMEMBERED_AUDITS: usize = 32;

/// One running pod's limits, history and open questions.
pub(super) struct PodRecord {
    pub limits: PodLimits,
    pub search: Search,
    pub containers: Named,
    pub history: Mutex<History>,
    pub told: Mutex<Told>,
    /// Why its calls were last held without a listener, unless one has arrived since.
    pub cannot_listen: Mutex<Option<String>>,
    /// The last access keys and relayed paths that have an audit record.
    audited: Mutex<VecDeque<String>>,
}

impl PodRecord {
    /// True the first time that it is asked about an access key or a path.
    pub fn is_unaudited(&self, what: &str) -> bool {
        let mut audited = self.audited.lock();
        let is_new = !audited.iter().any(|known| known == what);
        if is_new {
            remember(&mut audited, what.into(), REMEMBERED_AUDITS);
        }
        is_new
    }

    /// So that its history can be found when its object has gone.
    pub fn name_after(&self, pod: &Pod) {
        let mut history = self.history.lock();
        if history.name.is_empty() {
            history.namespace.clone_from(&pod.namespace);
            history.name.clone_from(&pod.name);
            history.workload = pod.workload();
        }
    }
}

/// A record for each running pod, and the histories of those that have ended.
pub struct Records {
    /// The rate that each pod is held to.
    pub(super) requests_per_second: NonZeroU32,
    /// By pod UID. Callers outside pods share the empty one.
    running: Mutex<HashMap<String, Arc<PodRecord>>>,
    /// Oldest first.
    ended: Mutex<Vec<History>>,
    pub(super) changed: watch::Sender<()>,
}

impl Records {
    pub fn new(requests_per_second: NonZeroU32) -> Self {
        Self {
            requests_per_second,
            running: Mutex::default(),
            ended: Mutex::default(),
            changed: watch::Sender::new(()),
        }
    }

    /// The record of the pod with this UID, which is made if need be.
    pub(super) fn of(&self, uid: &str) -> Arc<PodRecord> {
        let mut running = self.running.lock();
        if let Some(record) = running.get(uid) {
            return record.clone();
        }
        let record = Arc::new(PodRecord {
            limits: PodLimits::new(self.requests_per_second),
            search: Search::default(),
            containers: Named::default(),
            history: History {
                uid: uid.into(),
                ..History::default()
            }
            .into(),
            told: Mutex::default(),
            cannot_listen: Mutex::default(),
            audited: Mutex::default(),
        });
        running.insert(uid.into(), record.clone());
        record
    }

    /// Of the pod with this cgroup UID, running or ended.
    pub fn history(&self, uid: &str) -> Option<History> {
        self.read(uid, History::clone)
    }

    /// Calls `read` with a running pod's history, which spares a copy.
    pub fn read<T>(&self, uid: &str, read: impl FnOnce(&History) -> T) -> Option<T> {
        let record = self.running.lock().get(uid).cloned();
        match record {
            Some(record) => Some(read(&record.history.lock())),
            None => self
                .ended
                .lock()
                .iter()
                .rfind(|history| history.uid == uid)
                .map(read),
        }
    }

    /// Of the last pod that had this name, or was of this workload.
    pub fn history_named(&self, namespace: &str, name: &str) -> Option<History> {
        let is_meant = |history: &History| {
            history.namespace == namespace && (history.name == name || history.workload == name)
        };
        self.all().into_iter().rfind(is_meant)
    }

    /// Why that pod's calls are held, if they are.
    pub fn cannot_listen(&self, uid: &str) -> Option<String> {
        self.running.lock().get(uid)?.cannot_listen.lock().clone()
    }

    /// Those that have ended come first.
    pub fn all(&self) -> Vec<History> {
        let running: Vec<_> = self.running.lock().values().cloned().collect();
        let mut all = self.ended.lock().clone();
        all.extend(running.iter().map(|record| record.history.lock().clone()));
        all.retain(|history| !history.uid.is_empty());
        all
    }

    /// The rate that each pod which has called needs, by its UID. None needs more than it may have.
    pub fn rates(&self) -> BTreeMap<String, u32> {
        let needed = |record: &PodRecord| {
            record
                .limits
                .highest_rate()
                .min(self.requests_per_second.get())
        };
        let running = self.running.lock();
        let rates = running
            .iter()
            .map(|(uid, record)| (uid.clone(), needed(record)));
        rates.filter(|&(_, rate)| rate > 0).collect()
    }

    /// Notes a call without a token that went past the agent.
    pub fn saw_imdsv1(&self, uid: &str) {
        if !std::mem::replace(&mut self.of(uid).history.lock().used_imdsv1, true) {
            self.changed.send_replace(());
        }
    }

    /// Signals each change that a later agent should know of.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Goes on from the previous agent's histories. `running` are the UIDs of the pods that have a cgroup.
    pub fn resume(&self, left: Histories, running: impl Iterator<Item = String>) {
        let (ended, known): (Vec<_>, Vec<_>) = left
            .pods
            .into_iter()
            .partition(|history| history.ended.is_some());
        *self.ended.lock() = ended;
        self.mark_partial(running);
        for mut history in known {
            history.is_partial |= !left.is_final;
            let record = self.of(&history.uid);
            *record.history.lock() = history;
        }
    }

    /// These pods may have made calls that no agent answered.
    pub fn mark_partial(&self, uids: impl Iterator<Item = String>) {
        uids.for_each(|uid| self.of(&uid).history.lock().is_partial = true);
    }

    /// Keeps only the histories of the pods whose cgroups are gone.
    pub fn end_unless(&self, exists: impl Fn(&str) -> bool) {
        let gone: Vec<_> = self
            .running
            .lock()
            .extract_if(|uid, _| !uid.is_empty() && !exists(uid))
            .collect();
        let now = clock::now();
        let mut ended = self.ended.lock();
        ended.retain(|history| history.ended.is_some_and(|at| at + ENDED_FOR > now));
        for (_, record) in gone {
            ended.push(History {
                ended: Some(now),
                ..record.history.lock().clone()
            });
            if ended.len() > ENDED_PODS {
                forget_one(&mut ended);
            }
            self.changed.send_replace(());
        }
    }
}

/// The oldest of the namespace that has most, so that one tenant's churn costs no other its history.
fn forget_one(ended: &mut Vec<History>) {
    let all = ended.iter().enumerate();
    let all = all.map(|(place, history)| (place, &history.namespace, place));
    if let Some(oldest) = least_missed(all) {
        ended.remove(oldest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(records: &Records, namespace: &str, name: &str) {
        let pod = Pod {
            namespace: namespace.into(),
            name: name.into(),
            ..Pod::default()
        };
        records.of(name).name_after(&pod);
        records.end_unless(|_| false);
    }

    #[test]
    fn one_namespaces_churn_pushes_out_only_its_own_history() {
        let records = Records::new(NonZeroU32::MIN);
        end(&records, "quiet", "nightly");
        (0..1000).for_each(|index| end(&records, "busy", &format!("job{index}")));
        assert_eq!(records.all().len(), ENDED_PODS);
        assert!(records.history_named("quiet", "nightly").is_some());
        assert!(records.history_named("busy", "job999").is_some());
        assert!(records.history_named("busy", "job0").is_none());
    }

    #[test]
    fn only_a_final_record_vouches_for_a_pods_silence() {
        for is_final in [true, false] {
            let records = Records::new(NonZeroU32::MIN);
            let pods = vec![History {
                uid: "known".into(),
                ..History::default()
            }];
            records.resume(
                Histories { is_final, pods },
                ["known", "new"].map(String::from).into_iter(),
            );
            assert_eq!(records.history("known").unwrap().is_partial, !is_final);
            assert!(records.history("new").unwrap().is_partial);
        }
    }
}
