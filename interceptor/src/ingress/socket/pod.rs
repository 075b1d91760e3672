//! One pod's listeners, and the limits on opening them.

use std::{
    num::NonZeroU32,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use governor::Quota;
use parking_lot::Mutex;

use super::listener::Listener;
use crate::support::limiter::{self, Limiter};

/// A pod with more network namespaces than this has the one that called longest ago closed.
const MOST: usize = 16;
/// How often one pod may have the agent enter a namespace.
const OPENINGS: Quota = Quota::per_second(NonZeroU32::new(100).unwrap());
/// A pod that calls less often than this can afford the hold's few milliseconds.
const IDLE: Duration = Duration::from_secs(300);

/// Those that were opened for one pod. Another pod may share their namespaces.
pub struct PodListeners {
    open: Mutex<Vec<Arc<Listener>>>,
    openings: Limiter,
    /// A wake is being answered. The kernel repeats it with each retry.
    pub(super) is_waking: AtomicBool,
}

impl Default for PodListeners {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            openings: limiter::direct(OPENINGS),
            is_waking: AtomicBool::new(false),
        }
    }
}

impl PodListeners {
    /// Counts a try against the pod's rate.
    pub(super) fn may_open(&self) -> bool {
        self.openings.check().is_ok()
    }

    pub(super) fn any_is_open(&self) -> bool {
        self.open.lock().iter().any(|listener| listener.is_open())
    }

    pub(super) fn add(&self, listener: Arc<Listener>) {
        let mut open = self.open.lock();
        open.retain(|listener| listener.is_open());
        if open.len() >= MOST
            && let Some(idlest) = open.iter().max_by_key(|listener| listener.idle())
        {
            idlest.close();
        }
        open.push(listener);
    }

    /// The next call opens another.
    pub fn close_idle(&self) {
        let open = self.open.lock();
        let idle = open.iter().filter(|listener| listener.idle() > IDLE);
        idle.for_each(|listener| listener.close());
    }
}
