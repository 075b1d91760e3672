//! Names a container by its ID, on the runtime's word.
//!
//! The kubelet reports an ID to the API server only some time after it has started the container,
//! and not at all while a `postStart` hook runs.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Roster, history::remember};
use crate::{
    identity::{PodCgroup, runtime::Runtime},
    support::warning::Warning,
};

/// More than a pod starts before the API server has heard of the first.
const REMEMBERED: usize = 32;
/// Between two checks that the runtime can be asked.
const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// Asks the runtime for containers' names, and keeps checking that it can be asked.
pub struct ContainerNames {
    runtime: Arc<Runtime>,
    /// Why containers are named late.
    pub warning: Warning,
}

/// What has been learnt of one pod's containers.
#[derive(Default)]
pub struct Named {
    /// Each ID with its name, oldest first.
    known: Mutex<VecDeque<(String, String)>>,
    /// A pod has one question open at a time, however often it calls.
    asking: tokio::sync::Mutex<()>,
}

impl Named {
    /// The name of the container with this ID, if the runtime has given it.
    pub fn get(&self, id: &str) -> Option<String> {
        let known = self.known.lock();
        known
            .iter()
            .find(|(known, _)| known == id)
            .map(|(_, name)| name.clone())
    }
}

impl ContainerNames {
    /// Keeps checking on the runtime, for as long as a pod in the roster relies on it.
    pub fn start(runtime: Arc<Runtime>, roster: Arc<Roster>) -> Arc<Self> {
        let names = Arc::new(Self {
            runtime,
            warning: Warning::default(),
        });
        tokio::spawn(names.clone().keep_checking(roster));
        names
    }

    /// `None` if the runtime does not know the container, or cannot be asked.
    pub(super) async fn of(&self, cgroup: &PodCgroup, named: &Named) -> Option<String> {
        let id = cgroup.container.as_deref()?;
        if let Some(name) = named.get(id) {
            return Some(name);
        }
        let _turn = named.asking.lock().await;
        if let Some(name) = named.get(id) {
            return Some(name);
        }
        let name = self.runtime.container_name(&cgroup.uid, id).await.ok()??;
        remember(
            &mut named.known.lock(),
            (id.into(), name.clone()),
            REMEMBERED,
        );
        Some(name)
    }

    async fn keep_checking(self: Arc<Self>, roster: Arc<Roster>) {
        loop {
            let running = roster.select(|pod| !pod.finished);
            let is_needed = running
                .iter()
                .any(|entry| entry.has_container_roles() || entry.pod.needs_wire());
            drop(running);
            let fault = if is_needed {
                self.runtime.check().await.err()
            } else {
                None
            };
            let warning = fault.map(|error| {
                format!(
                    "cannot ask the container runtime (set --runtime-socket), so a container with a role of its own \
                     waits for the API server, and a new pod may get no wire: {error:#}"
                )
            });
            self.warning.set(warning);
            sleep(CHECK_PERIOD).await;
        }
    }
}
