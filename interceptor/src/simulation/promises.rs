//! What must hold after each step, as seen by the pods and by `status`. The numbers are those of
//! `docs/architecture.md`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail, ensure};
use tokio::time::Instant;

use super::{
    agent::Agent,
    cluster::{Cluster, Pod, Target},
};
use crate::policy::{Decision, Refusal, RuleSource};

/// Time for a new session to reach the checkpoint.
const STORED: Duration = Duration::from_secs(1);

/// Why the node has refused a pod.
#[derive(Debug)]
enum No {
    Rule(String),
    RoleWithdrawn,
}

/// What the node has been seen to do, by pod.
#[derive(Default)]
pub struct Promises {
    refused: BTreeMap<String, No>,
    served_since: BTreeMap<String, Instant>,
    /// The access key that each was last given.
    keys: BTreeMap<String, String>,
    /// Keys that were flushed, and since when the pod has had another, if it has.
    flushed: BTreeMap<String, (String, Option<Instant>)>,
}

impl Promises {
    /// `rules_heard` is the version of the last rules that have reached the `agent`, which is on duty.
    pub fn check(
        &mut self,
        cluster: &Cluster,
        agent: &Agent,
        rules_heard: Option<u64>,
        now: Instant,
    ) -> Result<()> {
        for pod in &cluster.pods {
            let Some(session) = agent.call(&pod.uid) else {
                self.an_outage_changes_nothing(cluster, pod)?;
                self.note_refusal(cluster, agent, pod);
                continue;
            };
            let role = session.role.name();
            ensure!(role == pod.role, "1: {} has the role {role}", pod.uid);
            self.a_no_is_never_lost(cluster, pod)?;
            rules_heard.map_or(Ok(()), |version| denials_apply(cluster, version, pod))?;
            self.a_flushed_session_stays_gone(pod, &session.access_key_id, now)?;
            self.served_since.entry(pod.uid.clone()).or_insert(now);
        }
        rules_heard.map_or(Ok(()), |version| status_is_true(cluster, agent, version))
    }

    /// An agent that stops at that moment is not held to the sessions that it had no time to store.
    pub fn agent_stopped(&mut self, at: Instant) {
        self.served_since.retain(|_, since| *since + STORED < at);
        self.flushed
            .retain(|_, (_, replaced)| replaced.is_some_and(|since| since + STORED < at));
    }

    /// With the server, a stored session is of use only to an agent that sees the same annotations.
    pub fn forget_sessions(&mut self) {
        self.served_since.clear();
    }

    /// An administrator has had the agent on duty drop this pod's session.
    pub fn flushed(&mut self, pod: &Pod) {
        self.served_since.remove(&pod.uid);
        if let Some(key) = self.keys.remove(&pod.uid) {
            self.flushed.insert(pod.uid.clone(), (key, None));
        }
    }

    fn a_flushed_session_stays_gone(&mut self, pod: &Pod, key: &str, now: Instant) -> Result<()> {
        self.keys.insert(pod.uid.clone(), key.into());
        if let Some((flushed, replaced)) = self.flushed.get_mut(&pod.uid) {
            if flushed != key {
                replaced.get_or_insert(now);
            }
            ensure!(
                flushed != key || replaced.is_none(),
                "{} has its flushed session again",
                pod.uid
            );
        }
        Ok(())
    }

    fn an_outage_changes_nothing(&self, cluster: &Cluster, pod: &Pod) -> Result<()> {
        let has_cause = cluster.has_refused(pod);
        let was_served = self.served_since.contains_key(&pod.uid);
        ensure!(has_cause || !was_served, "4: {} lost its session", pod.uid);
        Ok(())
    }

    fn note_refusal(&mut self, cluster: &Cluster, agent: &Agent, pod: &Pod) {
        let Some(entry) = agent.roster().get(&pod.uid) else {
            return;
        };
        let no = match entry.own_reading().next() {
            Some(Decision::Refused(Refusal::Denied(rule))) => {
                No::Rule(rule.named().unwrap().into())
            }
            Some(Decision::Refused(Refusal::NotAllowed { .. })) if cluster.is_withdrawn(pod) => {
                No::RoleWithdrawn
            }
            _ => return,
        };
        self.refused.insert(pod.uid.clone(), no);
    }

    fn a_no_is_never_lost(&self, cluster: &Cluster, pod: &Pod) -> Result<()> {
        match self.refused.get(&pod.uid) {
            None => Ok(()),
            Some(No::Rule(name)) if cluster.lifted.contains(name) => Ok(()),
            Some(no) => bail!("8: {} is served, and was refused by {no:?}", pod.uid),
        }
    }
}

/// An agent asks for the node only if it would serve every pod that it has heard is served.
pub fn a_change_is_proven(cluster: &Cluster, agent: &Agent) -> Result<()> {
    let vouched_for = agent.node.vouched_for.take();
    for pod in &cluster.pods {
        let would_lose = agent.image.is_worse_for == Some(pod.namespace)
            && vouched_for.contains(&pod.uid)
            && !cluster.has_refused(pod);
        ensure!(!would_lose, "5: a change goes ahead that fails {}", pod.uid);
    }
    Ok(())
}

/// One that reads a label may have to wait for a list of pods. No other waits for anything.
fn denials_apply(cluster: &Cluster, version: u64, pod: &Pod) -> Result<()> {
    for denial in &cluster.editions[&version].valid_denials {
        let is_due = matches!(denial.target, Target::Account(_))
            && denial.matches(pod)
            && !cluster.lifted.contains(&denial.name);
        ensure!(!is_due, "8: {} is served, despite {}", pod.uid, denial.name);
    }
    Ok(())
}

fn status_is_true(cluster: &Cluster, agent: &Agent, version: u64) -> Result<()> {
    let rules = agent.roster().rules();
    let in_force = rules.usable(&RuleSource::Chart).map(|rules| &rules.text);
    let mut newest = cluster.editions.range(version..);
    let is_current = newest.any(|(_, edition)| Some(&edition.text) == in_force);
    let is_green = agent.core.rules.health().error.is_none();
    ensure!(is_current || !is_green, "7: status is green with old rules");
    Ok(())
}
