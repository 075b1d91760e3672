//! One value for each running pod, which holds its listeners, its wire and their tasks.
//!
//! Each of those keeps the pod's network namespace alive, so all end when its cgroup is found gone.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{socket::PodListeners, wire::PodWire};

/// All that the ways in hold for one pod.
pub struct RunningPod {
    pub uid: String,
    pub listeners: PodListeners,
    pub wire: Mutex<PodWire>,
    /// When the pod has gone, or the duty is over.
    pub ended: CancellationToken,
}

/// The pods of a node, for one spell of duty.
#[derive(Default)]
pub struct RunningPods {
    by_uid: Mutex<HashMap<String, Arc<RunningPod>>>,
    pub duty_over: CancellationToken,
    /// The duty's end waits for these.
    pub tasks: TaskTracker,
}

impl RunningPods {
    /// The pod with this UID, which is entered if need be.
    pub fn of(&self, uid: &str) -> Arc<RunningPod> {
        let new = || RunningPod {
            uid: uid.into(),
            listeners: PodListeners::default(),
            wire: Mutex::default(),
            ended: self.duty_over.child_token(),
        };
        let mut by_uid = self.by_uid.lock();
        by_uid
            .entry(uid.into())
            .or_insert_with(|| new().into())
            .clone()
    }

    /// The pod with this UID, if it has been entered.
    pub fn get(&self, uid: &str) -> Option<Arc<RunningPod>> {
        self.by_uid.lock().get(uid).cloned()
    }

    /// In no order.
    pub fn all(&self) -> Vec<Arc<RunningPod>> {
        self.by_uid.lock().values().cloned().collect()
    }

    /// Ends the pods that have other `uids`, and returns them.
    pub fn end_unless(&self, uids: &HashSet<&str>) -> Vec<Arc<RunningPod>> {
        let mut by_uid = self.by_uid.lock();
        let gone = by_uid.extract_if(|uid, _| !uids.contains(uid.as_str()));
        gone.map(|(_, pod)| pod)
            .inspect(|pod| pod.ended.cancel())
            .collect()
    }

    /// The task is dropped when the pod ends.
    pub fn spawn_for(&self, pod: &RunningPod, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks
            .spawn(pod.ended.clone().run_until_cancelled_owned(task));
    }

    /// The task is dropped when the duty is over.
    pub fn spawn_for_node(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks
            .spawn(self.duty_over.clone().run_until_cancelled_owned(task));
    }

    /// Ends every task.
    pub async fn stop(&self) {
        self.duty_over.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
