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
    broker::{
        Broker, Entry, Roster,
        usage::{self, Usage},
    },
    compat,
    formats::serving::{Served, Serving},
    gate::{Blocked, Gate, Loss},
    identity::PodCgroup,
    settings::NodeFlags,
};

/// So that a proof is no burst for the previous tool.
const QUESTIONS_AT_ONCE: usize = 32;
/// Only administrators run pods there, so a use of the node's role is no tenant's trick.
const SYSTEM: &str = "kube-system";

/// This agent as the one that wants the node.
pub struct Proofs {
    flags: NodeFlags,
    gate: Arc<Gate>,
    roster: Arc<Roster>,
    usage: Arc<Usage>,
    metadata: Arc<MetadataService>,
    previous_tool: PreviousTool,
    has_wire: bool,
    /// The losses that were accepted for the predecessor.
    spent: Mutex<Vec<String>>,
}

impl Proofs {
    /// Asks nobody yet.
    pub fn new(
        flags: NodeFlags,
        gate: Arc<Gate>,
        broker: Arc<Broker>,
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
            roster: broker.resolver.roster.clone(),
            usage: broker.usage.clone(),
            metadata,
            previous_tool,
            has_wire: datapath.offers_wire(),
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
            Service::StandsBy { has_audited } if intent == Some(TakeoverIntent::Always) => {
                return self.takeover(has_audited).await;
            }
            Service::StandsBy { .. } | Service::Nothing => return Ok(()),
        };
        serving.pods.retain(|pod| !self.is_an_agent(&pod.uid));
        self.spent.lock().clone_from(&serving.accepted);
        if matches!(
            intent,
            Some(TakeoverIntent::StandBy | TakeoverIntent::Audit)
        ) {
            return self.gate.judge_opening(&serving.accepted);
        }
        let mut losses = self.losses(&serving).await;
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
        self.takeover(false).await
    }

    async fn takeover(&self, has_audited: bool) -> Result<(), Blocked> {
        let nodes_role = self.metadata.nodes_role().await.unwrap_or_default();
        let needs_node_role = |entry: &Entry| {
            let pod = &entry.pod;
            let is_trusted = pod.host_network
                || pod.namespace == SYSTEM
                || compat::is_kiam_server(&pod.service_account);
            let was_seen = is_trusted && usage::fetch_node_role(&self.usage.of(entry), &nodes_role);
            // Neither tool sees a hostNetwork pod's calls, so without an audit it may be using that role.
            was_seen || pod.host_network && !has_audited
        };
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
        let running = running.filter(|entry| !entry.pod.host_network || needs_node_role(entry));
        let pods = running.map(|entry| Served {
            uid: entry.pod.cgroup_uid().into(),
            exempt: needs_node_role(entry),
            wired: entry.pod.sandbox().is_some(),
            ..Served::default()
        });
        let possible = self
            .losses(&Serving {
                pods: pods.collect(),
                ..Serving::default()
            })
            .await;

        let confirm = async |loss: Loss| {
            let cgroup = &cgroups[&loss.served.uid];
            // An audit gives no pod the role that it names, so naming one must not hold the node open.
            let names_a_role = !has_audited && self.roster.policy.names_a_role(&loss.entry.pod);
            self.is_served_now(&loss, cgroup, &nodes_role, names_a_role)
                .await
                .then_some(loss)
        };
        let losses = stream::iter(possible)
            .map(confirm)
            .buffer_unordered(QUESTIONS_AT_ONCE);
        let losses = losses.filter_map(std::future::ready).collect().await;
        self.gate.judge(losses, &self.spent.lock()).map(drop)
    }

    async fn losses(&self, serving: &Serving) -> Vec<Loss> {
        let mut losses = self.gate.losses(serving).await;
        if !self.has_wire {
            losses.extend(self.gate.losses_without_wire(serving));
        }
        losses
    }

    async fn is_served_now(
        &self,
        loss: &Loss,
        cgroup: &PodCgroup,
        nodes_role: &str,
        names_a_role: bool,
    ) -> bool {
        if loss.served.exempt {
            return true;
        }
        match self.previous_tool.role_of(cgroup).await {
            Ok(None) => false,
            // That a pod which asks for nothing can reach the node's role is the leak that we close.
            Ok(Some(role)) => {
                names_a_role
                    || role != nodes_role
                    || compat::is_kiam_server(&loss.entry.pod.service_account)
            }
            Err(_) => names_a_role,
        }
    }

    /// An agent lets itself past the guard, whatever the policy says of its pod.
    fn is_an_agent(&self, uid: &str) -> bool {
        self.flags.run_dir().socket_of(uid).exists()
    }
}
