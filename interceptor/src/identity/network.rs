//! Finds the network namespace that the kubelet made for a pod, which is the pod's identity on the wire.

use std::{
    fs::{self, File},
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use super::{
    Callers, PodCgroup,
    runtime::{Network, Runtime},
};
use crate::{kernel::namespaces, settings::on_node};

/// Finds each pod's network namespace, for laying its wire.
pub struct PodNetworks {
    runtime: Arc<Runtime>,
    callers: Arc<Callers>,
    /// From then on, a runtime that cannot be asked is an error, and no reason to guess.
    has_found_runtime: AtomicBool,
}

impl PodNetworks {
    /// It goes by a pod's first process only where no runtime is found, or the runtime never tells.
    pub fn new(runtime: Arc<Runtime>, callers: Arc<Callers>) -> Self {
        Self {
            has_found_runtime: runtime.is_found().into(),
            runtime,
            callers,
        }
    }

    /// `None` if the pod has none yet, or is on the host's.
    pub async fn namespace_of(&self, pod: &PodCgroup) -> Result<Option<File>> {
        self.has_found_runtime
            .fetch_or(self.runtime.is_found(), Relaxed);
        let has_runtime = self.has_found_runtime.load(Relaxed);
        let network = if has_runtime {
            let answer = self.runtime.network_of(&pod.uid).await;
            answer.context("asking the container runtime")?
        } else {
            Network::Untold
        };
        let path = match network {
            Network::At(path) => Some(on_node(&path)),
            Network::NoSandbox => None,
            Network::Untold => {
                let thread = self.of_first_process(pod);
                ensure!(
                    thread.is_some() || !has_runtime,
                    "the runtime does not name its network namespace, and none of its processes is in one"
                );
                thread.map(|thread| format!("/proc/{thread}/ns/net").into())
            }
        };
        let namespace = match path.map(File::open) {
            None => return Ok(None),
            // The sandbox has been stopped.
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Some(opened) => opened.context("opening the pod's network namespace")?,
        };
        Ok((!namespaces::is_hosts(&namespace)?).then_some(namespace))
    }

    /// The sandbox starts before any container, and a later process may have gone into any namespace.
    fn of_first_process(&self, pod: &PodCgroup) -> Option<u32> {
        let threads = self.callers.threads_of(pod).into_iter();
        // A runtime's shim can be in the pod's cgroup, and stays on the host's network.
        let threads = threads.filter(|&thread| !namespaces::on_host_network(thread));
        let started = threads.filter_map(|thread| Some((start_time(thread)?, thread)));
        started.min().map(|(_, thread)| thread)
    }
}

/// How long after boot the thread started.
pub(super) fn start_time(thread: u32) -> Option<Duration> {
    /// Counted from after the command's name, which may hold anything. See `proc_pid_stat(5)`.
    const FIELD: usize = 19;
    /// Its unit, whatever the kernel's own clock is.
    const TICK_MILLIS: u64 = 10;
    let stat = fs::read(format!("/proc/{thread}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(FIELD)?;
    Some(Duration::from_millis(
        ticks.parse::<u64>().ok()? * TICK_MILLIS,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Cgroups;

    #[tokio::test]
    async fn a_runtime_that_fails_is_not_replaced_by_a_guess() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("runtime.sock");
        let runtime = Runtime::new(vec![socket.clone()], "agent");
        let callers = Callers::new(Cgroups::at(folder.path()).unwrap(), Some("/".into()), 0);
        let pod = callers.pod_at("/pod1".as_ref()).unwrap();
        let networks = PodNetworks::new(runtime.into(), callers.into());
        assert!(networks.namespace_of(&pod).await.is_ok());

        fs::write(&socket, "nobody listens here").unwrap();
        assert!(networks.namespace_of(&pod).await.is_err());
        fs::remove_file(&socket).unwrap();
        assert!(networks.namespace_of(&pod).await.is_err(), "in a restart");
    }
}
