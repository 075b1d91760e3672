//! Readiness is a set of named things that are outstanding, each with its reason.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tracing::{info, warn};

use crate::cluster::WatchHealth;

pub type Outstanding = BTreeMap<String, String>;

#[derive(Default)]
pub struct Readiness(Mutex<Outstanding>);

impl Readiness {
    pub fn wait_for(&self, name: &str, why: impl Into<String>) {
        self.0.lock().insert(name.into(), why.into());
    }

    pub fn done(&self, name: &str) {
        self.0.lock().remove(name);
    }

    /// Records how an attempt went, logs a change, and tells whether it worked.
    pub fn attempt(&self, name: &str, outcome: anyhow::Result<()>) -> bool {
        let why = outcome.err().map(|error| format!("{error:#}"));
        let mut outstanding = self.0.lock();
        match &why {
            Some(why) if outstanding.insert(name.into(), why.clone()).as_ref() != Some(why) => {
                warn!(waiting_for = name, why, "not ready");
            }
            None if outstanding.remove(name).is_some() => info!(step = name, "done"),
            _ => {}
        }
        why.is_none()
    }

    pub fn is_waiting_for(&self, name: &str) -> bool {
        self.0.lock().contains_key(name)
    }

    /// A watch counts only until its first list: a later outage changes nothing for known pods.
    pub fn outstanding(&self, watches: &[WatchHealth]) -> Outstanding {
        let unlisted = watches.iter().filter(|watch| !watch.listed).map(|watch| {
            (watch.resource.clone(), watch.error.clone().unwrap_or("the first list has not arrived".into()))
        });
        self.0.lock().clone().into_iter().chain(unlisted).collect()
    }
}

pub fn describe(outstanding: &Outstanding) -> String {
    outstanding.iter().map(|(name, why)| format!("waiting for {name}: {why}")).collect::<Vec<_>>().join("\n")
}
