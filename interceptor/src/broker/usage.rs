//! Remembers which workloads have called, and for what, beyond the lives of their pods.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Entry;
use crate::{
    formats::{
        inventory::{Called, Calls, Remembered},
        record::Coverage,
    },
    model::Pod,
    policy::{self, MetadataPath, ROLES},
    support::{clock, fair_share::least_missed},
};

/// On one node. Past it, the namespace that has the most forgets its oldest.
const MOST_WORKLOADS: usize = 500;
/// For one workload. Past it, the path that was called longest ago is forgotten, but those of
/// credentials and secrets go last.
const MOST_PATHS: usize = 48;
/// Long enough to have seen a monthly job.
pub const MEMORY: Duration = Duration::from_hours(35 * 24);
/// Deeper paths name an interface or a device, and are counted as one.
const DEEPEST_PATH: usize = 4;
const LONGEST_PATH: usize = 160;
/// A call that is no news changes only a time, which is worth a checkpoint this often.
const STALE_TIME: Duration = Duration::from_secs(600);

/// Each workload's calls on this node, for the inventory.
#[derive(Default)]
pub struct Usage {
    /// By [`Entry::workload_key`].
    workloads: Mutex<HashMap<String, (Pod, Calls)>>,
    /// It has no beginning until the agent is on duty.
    pub coverage: Mutex<Coverage>,
    changed: watch::Sender<()>,
}

/// What tells one workload from another.
pub fn key(namespace: &str, service_account: &str, workload: &str) -> String {
    format!("{namespace}/{service_account}/{workload}")
}

/// The [`key`] of a pod's workload.
pub fn key_of(pod: &Pod) -> String {
    key(&pod.namespace, &pod.service_account, &pod.workload())
}

impl Usage {
    /// Records one call. It is on every call's path, and allocates nothing for one that it knows.
    pub fn note(&self, entry: &Entry, path: &MetadataPath, called: Called) {
        let deep = collapsed(&path.item);
        let item = deep.as_deref().unwrap_or(&path.item);
        let mut workloads = self.workloads.lock();
        if let Some((pod, calls)) = workloads.get_mut(&entry.workload_key)
            && let Some(known) = calls.get_mut(item)
            && (&pod.annotations, &pod.labels) == (&entry.pod.annotations, &entry.pod.labels)
        {
            let period = |called: &Called| called.last.as_second() / STALE_TIME.as_secs() as i64;
            let before = (period(known), known.imdsv1, known.real_service);
            known.add(called);
            if before == (period(known), known.imdsv1, known.real_service) {
                return;
            }
        } else {
            self.add(
                &mut workloads,
                Pod::clone(&entry.pod),
                [(item.into(), called)].into(),
            );
        }
        self.changed.send_replace(());
    }

    /// Adds what another agent has recorded.
    pub fn restore(&self, remembered: Vec<Remembered>) {
        let mut workloads = self.workloads.lock();
        for Remembered { pod, calls } in remembered {
            self.add(&mut workloads, pod.into(), calls);
        }
    }

    /// All of it for storing, with this `change` made to each pod.
    pub fn remembered(&self, change: impl Fn(Pod) -> Pod) -> Vec<Remembered> {
        let remembered = |(pod, calls)| Remembered {
            pod: change(pod).into(),
            calls,
        };
        self.all().into_iter().map(remembered).collect()
    }

    /// Each workload's last pod that called, and all of its calls.
    pub fn all(&self) -> Vec<(Pod, Calls)> {
        let oldest = clock::now() - MEMORY;
        let mut workloads = self.workloads.lock();
        workloads.retain(|_, (_, calls)| {
            calls.retain(|_, called| called.last > oldest);
            !calls.is_empty()
        });
        workloads.values().cloned().collect()
    }

    /// The calls of this pod's workload.
    pub fn of(&self, entry: &Entry) -> Calls {
        self.workloads
            .lock()
            .get(&entry.workload_key)
            .map(|(_, calls)| calls.clone())
            .unwrap_or_default()
    }

    /// Signals each call that is news.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn add(&self, workloads: &mut HashMap<String, (Pod, Calls)>, pod: Pod, more: Calls) {
        let key = key_of(&pod);
        if !workloads.contains_key(&key) && workloads.len() >= MOST_WORKLOADS {
            self.forget_one(workloads);
        }
        let (last_pod, calls) = workloads.entry(key).or_default();
        *last_pod = pod;
        for (item, called) in more {
            calls.entry(item).or_insert(called).add(called);
        }
        while calls.len() > MOST_PATHS {
            let oldest = calls
                .iter()
                .min_by_key(|(item, called)| (is_sensitive(item), called.last));
            let oldest = oldest.map(|(item, _)| item.clone()).unwrap_or_default();
            calls.remove(&oldest);
        }
    }

    fn forget_one(&self, workloads: &mut HashMap<String, (Pod, Calls)>) {
        let all = workloads.iter().map(|(key, (pod, calls))| {
            let last_call = calls.values().map(|called| called.last).max();
            (key, &pod.namespace, last_call)
        });
        if let Some(key) = least_missed(all).cloned()
            && let Some((pod, calls)) = workloads.remove(&key)
            && let Some(last_call) = calls.values().map(|called| called.last).max()
        {
            self.coverage.lock().cut(&pod.namespace, last_call);
        }
    }
}

/// Whether the real service gave these calls the credentials of the node's role.
pub fn fetch_node_role(calls: &Calls, nodes_role: &str) -> bool {
    calls
        .get(&format!("{ROLES}/{nodes_role}"))
        .is_some_and(|called| called.real_service)
}

/// A path that a remembered item stands for, unless it is one of tokens or of the role.
pub fn metadata_path(item: &str) -> Option<MetadataPath> {
    if item == "api/token" || item.starts_with("meta-data/iam") {
        return None;
    }
    // A `*` stands for the rest of a long path.
    MetadataPath::parse(&format!("/latest/{}", item.replace('*', "x")))
}

fn collapsed(item: &str) -> Option<String> {
    let too_deep = item
        .match_indices('/')
        .nth(DEEPEST_PATH - 1)
        .filter(|_| !item.starts_with(ROLES));
    let end = too_deep
        .map_or(item.len(), |(slash, _)| slash + 1)
        .min(LONGEST_PATH);
    (end < item.len()).then(|| format!("{}*", &item[..end]))
}

fn is_sensitive(item: &str) -> bool {
    item.starts_with(ROLES) || policy::secret(item).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{policy::Facts, settings};

    #[tokio::test]
    async fn one_tenant_cannot_crowd_another_out() {
        let usage = Usage::default();
        let policy = settings::tests::policy(&[]);
        let call = |namespace: &str, name: &str, item: &str| {
            let pod = Pod {
                namespace: namespace.into(),
                name: name.into(),
                ..Pod::default()
            };
            let entry = Entry::decided(&policy, pod.clone().into(), Facts::new(&pod, None), None);
            let called = Called {
                last: clock::now(),
                imdsv1: false,
                real_service: true,
            };
            usage.note(
                &entry,
                &MetadataPath::parse(&format!("/latest/{item}")).unwrap(),
                called,
            );
            usage.of(&entry)
        };
        call("quiet", "cni", "meta-data/iam/security-credentials/node");
        call("quiet", "cni", "user-data");
        for index in 0..2 * MOST_WORKLOADS {
            call("noisy", &format!("job{index}"), "meta-data");
        }
        assert_eq!(usage.all().len(), MOST_WORKLOADS);
        assert_eq!(
            Vec::from_iter(usage.coverage.lock().namespaces.keys()),
            ["noisy"]
        );
        (0..2 * MOST_PATHS)
            .for_each(|index| drop(call("quiet", "cni", &format!("meta-data/{index}"))));
        let calls = call(
            "quiet",
            "cni",
            "meta-data/network/interfaces/macs/0e:49/subnet-id",
        );
        assert_eq!(calls.len(), MOST_PATHS);
        assert!(calls.contains_key("user-data"));
        assert!(
            fetch_node_role(&calls, "node")
                && calls.contains_key("meta-data/network/interfaces/macs/*")
        );
    }
}
