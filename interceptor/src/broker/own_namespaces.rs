//! Keeps in an agent's roster the namespaces of its own pods, and no others.
//!
//! They are read by name, so an agent costs the same in a cluster of any size. One watch of all
//! namespaces keeps them fresh. All of this runs on one thread.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Roster;
use crate::{
    cluster::{Api, Change, Resource, Watch},
    model::{Namespace, Versioned},
};

/// A namespace is forgotten once it has had no pod at two sweeps in a row.
const SWEEP: Duration = Duration::from_secs(60);
/// Each takes a connection.
const READS_AT_ONCE: usize = 4;

/// The reads of an agent's namespaces that are under way, and those that found nothing.
pub struct OwnNamespaces {
    roster: Arc<Roster>,
    api: Arc<Api>,
    /// How many reads of each are under way. A change that overtakes one must not be dropped.
    reading: Mutex<HashMap<String, usize>>,

    /// A pod names them, and they do not exist. The watch tells if they come to.
    absent: Mutex<HashSet<String>>,
}

impl OwnNamespaces {
    /// Starts on the current thread. The first list waits for that of the `pods`.
    pub fn start(
        roster: Arc<Roster>,
        api: &Arc<Api>,
        period: Duration,
        pods: Arc<Watch>,
    ) -> (Arc<Self>, Arc<Watch>) {
        let interest = roster.policy.interest();
        let own = Arc::new(Self {
            roster,
            api: api.clone(),
            reading: Mutex::default(),

            absent: Mutex::default(),
        });
        let names = {
            let own = own.clone();
            move || own.clone().names_to_list(pods.clone()).boxed()
        };
        let resource = Resource {
            names: Some(Arc::new(names)),
            ..Resource::all::<Namespace>()
        };
        let taker = own.clone();
        let watch = Watch::start(api, resource, period, interest, move |change| {
            taker.clone().take(change)
        });
        tokio::spawn(own.clone().read_new_ones(watch.clone()));
        tokio::spawn(own.clone().sweep());
        (own, watch)
    }

    /// Reads one now, on a connection of its own. It must not be cancelled.
    pub async fn read(&self, name: String) -> Result<()> {
        *self.reading.lock().entry(name.clone()).or_default() += 1;
        let read = self
            .api
            .get(None, &name, &self.roster.policy.interest())
            .await;
        let outcome = match read {
            Ok(Some(namespace)) => {
                self.roster.on_namespaces(Change::Put(namespace)).await;
                Ok(())
            }
            Ok(None) => {
                self.absent.lock().insert(name.clone());
                Ok(())
            }
            Err(error) => Err(error),
        };
        let mut reading = self.reading.lock();
        reading.entry(name).and_modify(|reads| *reads -= 1);
        reading.retain(|_, reads| *reads > 0);
        outcome
    }

    fn wanted(&self) -> HashSet<String> {
        let mut wanted = self.roster.namespaces_of_pods();
        wanted.extend(self.roster.known_namespaces());
        wanted.extend(self.reading.lock().keys().cloned());
        wanted
    }

    async fn names_to_list(self: Arc<Self>, pods: Arc<Watch>) -> Vec<String> {
        Watch::all_listed(&[pods]).await;
        self.wanted().into_iter().collect()
    }

    async fn take(self: Arc<Self>, change: Change<Versioned<Namespace>>) {
        match &change {
            Change::All(..) => self.absent.lock().clear(),
            Change::Put(other) if !self.wanted().contains(&other.object.name) => return,
            _ => {}
        }
        self.roster.on_namespaces(change).await;
    }

    /// A pod takes far longer to start than this does, so its first call waits for nothing.
    async fn read_new_ones(self: Arc<Self>, watch: Arc<Watch>) {
        Watch::all_listed(&[watch]).await;
        let mut changes = self.roster.changes();
        let mut failures = 0;
        loop {
            let mut new = &self.roster.namespaces_of_pods() - &self.roster.known_namespaces();
            new.retain(|name| !self.absent.lock().contains(name));
            let reads = stream::iter(new)
                .map(|name| self.read(name))
                .buffer_unordered(READS_AT_ONCE);
            if reads.collect::<Vec<_>>().await.iter().all(Result::is_ok) {
                failures = 0;
                let _ = changes.changed().await;
            } else {
                failures += 1;
                sleep(Watch::RETRY.after(failures)).await;
            }
        }
    }

    async fn sweep(self: Arc<Self>) {
        let mut idle_before = HashSet::new();
        loop {
            sleep(SWEEP).await;
            let in_use = self.roster.namespaces_of_pods();
            let idle = &self.roster.known_namespaces() - &in_use;
            self.roster.forget_namespaces(&idle & &idle_before).await;
            self.absent.lock().retain(|name| in_use.contains(name));
            idle_before = idle;
        }
    }
}
