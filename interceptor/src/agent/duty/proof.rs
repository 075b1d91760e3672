//! Brings a succession or a takeover before the gate: finds out who is served now, and by whom.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::{
    TakeoverIntent,
    predecessor::{Predecessor, Service},
    previous_tool::PreviousTool,
};
use crate::{
    agent::datapath::Datapath,
    aws::MetadataService,
    broker::Roster,
    formats::serving::{Served, Serving},
    gate::{Blocked, Gate, Loss},
    identity::PodCgroup,
    settings::NodeFlags,
};

/// So that a proof is no burst for the previous tool.
const QUESTIONS_AT_ONCE: usize = 32;
const WOULD_STAND_BY: &str = "the node has no takeover label, so it would be given back";

/// This agent as the one that wants the node.
pub struct Proofs {
    flags: NodeFlags,
    gate: Arc<Gate>,
    roster: Arc<Roster>,
    metadata: Arc<MetadataService>,
    previous_tool: PreviousTool,
    /// The losses that were accepted for the predecessor.
    spent: Mutex<Vec<String>>,
}

impl Proofs {
    /// Asks nobody yet.
    pub fn new(
        flags: NodeFlags,
        gate: Arc<Gate>,
        roster: Arc<Roster>,
        metadata: Arc<MetadataService>,
        datapath: &Datapath,
    ) -> Self {
        let previous_tool = PreviousTool {
            callers: datapath.kernel.callers.clone(),
            netns_thread: datapath.netns_thread.clone(),
        };
        Self {
            flags,
            gate,
            roster,
            metadata,
            previous_tool,
            spent: Mutex::default(),
        }
    }

    /// This agent, with its `intent`, would serve every pod that the one on duty does.
    pub async fn of_succession(&self, intent: Option<TakeoverIntent>) -> Result<(), Blocked> {
        let Some(predecessor) = Predecessor::of(&self.flags) else {
            return Ok(());
        };
        let mut serving = match predecessor.service(&self.roster).await {
            Service::Serves(serving) => serving,
            Service::StandsBy if intent == Some(TakeoverIntent::Always) => {
                return self.of_takeover().await;
            }
            Service::StandsBy | Service::Nothing => return Ok(()),
        };
        serving.pods.retain(|pod| !self.is_an_agent(&pod.uid));
        self.spent.lock().clone_from(&serving.accepted);
        let mut losses = match intent {
            Some(TakeoverIntent::StandBy) => self.gate.loss_of_all(&serving, WOULD_STAND_BY),
            _ => self.gate.losses(&serving).await,
        };
        // Meanwhile a pod may have lost its role to something else than this change.
        if !losses.is_empty()
            && let Service::Serves(now) = predecessor.service(&self.roster).await
        {
            let still: HashSet<_> = now.pods.iter().map(|pod| &pod.uid).collect();
            losses.retain(|loss| still.contains(&loss.served.uid));
        }
        self.gate.judge(losses, &serving.accepted).map(drop)
    }

    /// The predecessor has gone, so the node is taken whatever the proof has found.
    pub fn waive(&self) {
        self.gate.go_ahead();
    }

    /// This agent would serve every pod that the previous tool does.
    pub async fn of_takeover(&self) -> Result<(), Blocked> {
        let cgroups: HashMap<_, _> = self
            .previous_tool
            .callers
            .pods()
            .into_iter()
            .map(|(pod, _)| (pod.uid.clone(), pod))
            .collect();
        let running = self
            .roster
            .select(|pod| !pod.finished && cgroups.contains_key(pod.cgroup_uid()));
        let running = running
            .iter()
            .filter(|entry| !self.is_an_agent(&entry.pod.uid));
        // Neither tool sees a hostNetwork pod's calls, so it has the node's role.
        let pods = running.map(|entry| Served {
            uid: entry.pod.cgroup_uid().into(),
            exempt: entry.pod.host_network,
            ..Served::default()
        });
        let possible = self
            .gate
            .losses(&Serving {
                pods: pods.collect(),
                ..Serving::default()
            })
            .await;

        let nodes_role = self
            .metadata
            .rediscover("meta-data/iam/security-credentials/")
            .await
            .unwrap_or_default();
        let confirm = async |loss: Loss| {
            self.is_served_now(&loss, &cgroups[&loss.served.uid], nodes_role.trim())
                .await
                .then_some(loss)
        };
        let losses = stream::iter(possible)
            .map(confirm)
            .buffer_unordered(QUESTIONS_AT_ONCE);
        let losses = losses.filter_map(std::future::ready).collect().await;
        self.gate.judge(losses, &self.spent.lock()).map(drop)
    }

    async fn is_served_now(&self, loss: &Loss, cgroup: &PodCgroup, nodes_role: &str) -> bool {
        if loss.served.exempt {
            return true;
        }
        let names_a_role = self.roster.policy.names_a_role(&loss.entry.pod);
        match self.previous_tool.role_of(cgroup).await {
            Ok(None) => false,
            // That a pod which asks for nothing can reach the node's role is the leak that we close.
            Ok(Some(role)) => names_a_role || role != nodes_role,
            Err(_) => names_a_role,
        }
    }

    /// An agent lets itself past the guard, whatever the policy says of its pod.
    fn is_an_agent(&self, uid: &str) -> bool {
        self.flags.run_dir().socket_of(uid).exists()
    }
}
