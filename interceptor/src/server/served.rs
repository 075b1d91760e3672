//! The pods that hold a session from this replica, or from one that it succeeded.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::formats::serving::Served;

/// By pod UID and container: when each was last served.
pub struct ServedPods {
    /// A pod that has not been served for this long has no session left.
    session_duration: Duration,
    last_served: Mutex<HashMap<(String, Option<String>), Instant>>,
}

impl ServedPods {
    pub fn new(session_duration: Duration) -> Self {
        Self {
            session_duration,
            last_served: Mutex::default(),
        }
    }

    /// Records an answer that was final: a session, or a "no".
    pub fn note(&self, uid: &str, container: Option<&str>, is_served: bool) {
        let key = (uid.into(), container.map(Into::into));
        let mut last_served = self.last_served.lock();
        // Just before the table would grow.
        if last_served.len() == last_served.capacity() {
            last_served.retain(|_, at| at.elapsed() < self.session_duration);
        }
        if is_served {
            last_served.insert(key, Instant::now());
        } else {
            last_served.remove(&key);
        }
    }

    /// Whether its agent may still hold a session.
    pub fn has(&self, pod: &Served) -> bool {
        let key = (pod.uid.clone(), pod.container.clone());
        self.last_served
            .lock()
            .get(&key)
            .is_some_and(|at| at.elapsed() < self.session_duration)
    }
}
