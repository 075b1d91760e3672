//! Records the calls that go past the agent: all of them in standby, and later exempt hostNetwork pods'.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};
use tracing::warn;

use crate::{
    broker::{Broker, Entry},
    compat,
    formats::inventory::Called,
    identity::Callers,
    kernel::{CgroupId, Diag, Sighting, Sightings, TokenUse},
    policy::MetadataPath,
    settings::AgentFlags,
    support::{background, clock},
};

/// A new pod can call before the watch has reported it.
const PATIENCE: Duration = Duration::from_secs(10);
const WAITING_AT_ONCE: usize = 1024;
/// Far more than a node has services.
const MOST_HOST_CGROUPS: usize = 64;

/// Takes the kernel's sightings of calls that the agent does not answer.
pub struct Observer {
    broker: Arc<Broker>,
    callers: Arc<Callers>,
    /// Where the previous tool would listen.
    addresses: Vec<(IpAddr, u16)>,
    waiting: Arc<Semaphore>,
    blocked_host_cgroups: Mutex<BTreeSet<String>>,
}

impl Observer {
    /// Reads the `sightings` on a thread of its own, since tenants choose how many there are.
    pub fn start(
        flags: &AgentFlags,
        sightings: oneshot::Receiver<Sightings>,
        broker: Arc<Broker>,
        callers: Arc<Callers>,
    ) -> std::io::Result<Arc<Self>> {
        let ports = flags
            .inherited_address
            .iter()
            .map(|address| address.port())
            .chain(compat::USUAL_PORTS);
        let host = flags
            .host_ip
            .as_ref()
            .and_then(|address| address.parse().ok());
        // With no previous tool, those ports are this agent's own.
        let ports = ports.filter(|_| flags.may_stand_by());
        let observer = Arc::new(Self {
            broker,
            callers,
            addresses: ports
                .map(|port| (host.unwrap_or(Ipv4Addr::LOCALHOST.into()), port))
                .collect(),
            waiting: Arc::new(Semaphore::new(WAITING_AT_ONCE)),
            blocked_host_cgroups: Mutex::default(),
        });
        let taker = observer.clone();
        background::thread("sightings")?.spawn(async move {
            let Ok(sightings) = sightings.await else {
                return;
            };
            if let Err(error) = sightings.follow(|sighting| taker.take(sighting)).await {
                warn!(%error, "calls to the real service are no longer recorded");
            }
        });
        Ok(observer)
    }

    /// Whether kube2iam or kiam's agent listens on this node.
    pub fn sees_previous_tool(&self) -> bool {
        let listens = |diag: Diag| {
            self.addresses
                .iter()
                .any(|&address| diag.has_listener(address.into()).unwrap_or(false))
        };
        !self.addresses.is_empty() && Diag::open().is_ok_and(listens)
    }

    /// The cgroups outside any pod that have called, and are not on the guard's list.
    pub fn blocked_host_cgroups(&self) -> BTreeSet<String> {
        self.blocked_host_cgroups.lock().clone()
    }

    fn take(self: &Arc<Self>, sighting: Sighting) {
        let (cgroup, path, token) = match sighting {
            Sighting::Blocked(cgroup) => return self.note_host_process(cgroup),
            Sighting::Request {
                cgroup,
                path,
                token,
            } => (cgroup, path, token),
        };
        let Some(pod) = self.callers.identify(cgroup).pod else {
            return self.note_host_process(cgroup);
        };
        let Some(path) = MetadataPath::parse(&path) else {
            return;
        };
        if let Some(entry) = self.broker.resolver.find(&pod) {
            return self.note(&entry, &path, token);
        }
        let Ok(place) = self.waiting.clone().try_acquire_owned() else {
            return;
        };
        let observer = self.clone();
        tokio::spawn(async move {
            if let Ok(entry) =
                timeout(PATIENCE, observer.broker.resolver.until(&pod, |_| true)).await
            {
                observer.note(&entry, &path, token);
            }
            drop(place);
        });
    }

    fn note(&self, entry: &Entry, path: &MetadataPath, token: TokenUse) {
        // The hook sees a call before the previous tool's rule turns it aside. That rule is not for hostNetwork pods.
        let real_service = entry.pod.host_network || !self.sees_previous_tool();
        let called = Called {
            last: clock::now(),
            imdsv1: token == TokenUse::Without,
            real_service,
        };
        self.broker.usage.note(entry, path, called);
        if called.imdsv1 {
            self.broker.records.saw_imdsv1(entry.pod.cgroup_uid());
        }
    }

    fn note_host_process(&self, cgroup: CgroupId) {
        let Some(path) = self
            .callers
            .cgroups
            .path(cgroup)
            .ok()
            .filter(|path| self.callers.pod_at(path).is_none())
        else {
            return;
        };
        let mut known = self.blocked_host_cgroups.lock();
        let cgroup = path.to_string_lossy().into_owned();
        if known.len() < MOST_HOST_CGROUPS && known.insert(cgroup.clone()) {
            warn!(
                cgroup,
                "a process outside any pod calls the real service, which an active node blocks: if it is the host's, add --host-cgroup"
            );
        }
    }
}
