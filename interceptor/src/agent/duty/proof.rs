//! Brings a succession or a takeover before the gate: finds out who is served now, and by whom.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream};

use super::{
    Node, TakeoverIntent,
    predecessor::{Account, Predecessor, Silence},
    replay::PastCalls,
};
use crate::{
    agent::{Surroundings, ledger::Ledger},
    aws::REDISCOVERY,
    broker::{Broker, Entry, Roster, usage},
    compat,
    formats::{
        report::Mode,
        serving::{Served, Serving},
    },
    gate::{Blocked, Gate, Loss},
    identity::PodCgroup,
    imds::Admission,
    policy::Platform,
    settings::{AgentFlags, Attachment},
};

/// So that a proof is no burst for the previous tool.
const QUESTIONS_AT_ONCE: usize = 32;

/// This agent as the one that wants the node.
pub struct Proofs {
    pub flags: Arc<AgentFlags>,
    pub ledger: Arc<Ledger>,
    pub gate: Arc<Gate>,
    pub broker: Arc<Broker>,
    pub admission: Arc<Admission>,
    pub around: Surroundings,
}

impl Proofs {
    /// This agent, with its `intent`, would answer every call that the one on duty does.
    pub(super) async fn of_succession(
        &self,
        node: &impl Node,
        intent: Option<TakeoverIntent>,
    ) -> Result<(), Blocked> {
        // An agent that is not found may be serving all the same. If it has gone, its lock falls free.
        let predecessor = Predecessor::of(&self.flags.on_node).ok_or_else(Blocked::unproven)?;
        let account = match predecessor.account(node).await {
            Ok(account) => account,
            Err(Silence::NoSocket) => return Err(Blocked::unproven()),
            Err(Silence::NoAnswer) => return Ok(()),
        };
        self.ledger.hear(&account.serving.accepted);
        match (account.status.mode, intent) {
            (Mode::Standby, Some(TakeoverIntent::Always)) if account.stands_by() => {
                self.takeover(node, &account).await
            }
            (Mode::Standby, _) => Ok(()),
            (_, Some(TakeoverIntent::StandBy)) => self.of_opening(),
            _ => self.succession(node, &predecessor, account).await,
        }
    }

    /// The node may go into standby: the label that held it is off, or every loss is accepted anew.
    pub fn of_opening(&self) -> Result<(), Blocked> {
        let held_by = self.ledger.read(|entries| entries.held_by_label.clone());
        if held_by.is_some() && held_by.as_deref() == self.flags.label() {
            return Ok(());
        }
        self.gate.judge_opening(&self.ledger.spent())
    }

    async fn succession(
        &self,
        node: &impl Node,
        predecessor: &Predecessor,
        account: Account,
    ) -> Result<(), Blocked> {
        let spent = self.ledger.spent();
        let cut_off = node.host_losses().await;
        self.gate.judge_host(cut_off, &spent)?;

        let mut losses = self.losses_against(&account).await;
        // Meanwhile a pod may have lost something to another cause than this change.
        if !losses.is_empty()
            && let Ok(now) = predecessor.account(node).await
        {
            let replayed = self.past_calls(&now).losses(self.roster(), &self.admission);
            let served = now.serving.pods.iter();
            let still: HashSet<_> = served
                .chain(replayed.iter().map(|loss| &loss.served))
                .map(|pod| &pod.uid)
                .collect();
            losses.retain(|loss| still.contains(&loss.served.uid));
        }
        self.gate.judge(losses, &spent).map(drop)
    }

    async fn losses_against(&self, account: &Account) -> Vec<Loss> {
        let past = self.past_calls(account);
        // An add-on that has credentials of its own has not been using its exemption.
        let needs_nothing = |pod: &Served| {
            let is_idle =
                |entry: Arc<Entry>| entry.pod.brings_credentials() && !past.used_node_role(&entry);
            pod.exempt && self.roster().get(&pod.uid).is_some_and(is_idle)
        };
        let mut serving = account.serving.clone();
        serving
            .pods
            .retain(|pod| !self.is_an_agent(&pod.uid) && !needs_nothing(pod));
        let mut losses = self.losses(&serving).await;
        self.add_replayed(&mut losses, &past);
        losses
    }

    fn past_calls<'a>(&self, account: &'a Account) -> PastCalls<'a> {
        let requires_tokens = self
            .around
            .instance
            .known()
            .is_some_and(|options| options.requires_tokens);
        PastCalls::new(account, &self.flags, requires_tokens)
    }

    /// One cause is enough for each pod.
    fn add_replayed(&self, losses: &mut Vec<Loss>, past: &PastCalls) {
        let mut replayed = past.losses(self.roster(), &self.admission);
        replayed.retain(|new| losses.iter().all(|loss| loss.served.uid != new.served.uid));
        losses.append(&mut replayed);
    }

    /// The predecessor has gone, so the node is taken whatever the proof has found.
    pub fn waive(&self) {
        self.gate.go_ahead();
    }

    /// This agent would serve every pod that the previous tool does.
    pub(super) async fn of_takeover(&self, node: &impl Node) -> Result<(), Blocked> {
        let own = Account::of(node, &self.flags.on_node.own_socket()).await;
        self.takeover(node, &own.ok_or_else(Blocked::unproven)?)
            .await
    }

    /// `account` is that of the agent which has stood by.
    async fn takeover(&self, node: &impl Node, account: &Account) -> Result<(), Blocked> {
        let has_audited = account.status.audit;
        let nodes_role = self
            .around
            .metadata
            .nodes_role(REDISCOVERY)
            .await
            .unwrap_or_default();
        let needs_node_role = |entry: &Entry| {
            let pod = &entry.pod;
            // There a use of the node's role is no tenant's trick.
            let is_trusted = pod.host_network
                || pod.namespace == Platform::SYSTEM
                || Platform::any_has(pod)
                || compat::is_kiam_server(&pod.service_account);
            let was_seen =
                is_trusted && usage::fetch_node_role(&self.broker.usage.of(entry), &nodes_role);
            // Neither tool sees a hostNetwork pod's calls, so without an audit it may be using that role.
            was_seen || pod.host_network && !has_audited
        };
        let cgroups: HashMap<_, _> = self
            .around
            .callers
            .pods()
            .into_iter()
            .map(|(pod, _)| (pod.uid.clone(), pod))
            .collect();
        let running = self
            .roster()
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
            let names_a_role = !has_audited && self.roster().policy.names_a_role(&loss.entry.pod);
            is_served_now(node, &loss, cgroup, &nodes_role, names_a_role)
                .await
                .then_some(loss)
        };
        let losses = stream::iter(possible)
            .map(confirm)
            .buffer_unordered(QUESTIONS_AT_ONCE);
        let mut losses = losses.filter_map(std::future::ready).collect().await;
        self.add_replayed(&mut losses, &self.past_calls(account));
        self.gate.judge(losses, &self.ledger.spent()).map(drop)
    }

    async fn losses(&self, serving: &Serving) -> Vec<Loss> {
        let mut losses = self.gate.losses(serving).await;
        if self.flags.wire == Attachment::Off {
            losses.extend(self.gate.losses_without_wire(serving));
        }
        losses
    }

    fn roster(&self) -> &Roster {
        &self.broker.resolver.roster
    }

    /// An agent lets itself past the guard, whatever the policy says of its pod.
    fn is_an_agent(&self, uid: &str) -> bool {
        self.flags.on_node.run_dir().socket_of(uid).exists()
    }
}

/// Whether the previous tool gives the pod something that it would lose.
async fn is_served_now(
    node: &impl Node,
    loss: &Loss,
    cgroup: &PodCgroup,
    nodes_role: &str,
    names_a_role: bool,
) -> bool {
    if loss.served.exempt {
        return true;
    }
    match node.role_from_previous_tool(cgroup).await {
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
