//! Moves the node between standby and active.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use interceptor_ebpf::access;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Agent, HOOKS};
use crate::{
    agent::datapath,
    cluster::{Api, Change, Pod, Resource, Watch, node::Node},
    kernel::{Diag, Mode},
    model::FailureKind,
};

pub const TAKEOVER: &str = "takeover";

/// Time for calls to the previous tool to finish.
const DRAIN: Duration = Duration::from_secs(2);
const PROOF_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq)]
enum Wish {
    StandBy,
    OnceProven,
    AtOnce,
    /// The label has a value that is none of ours. This is the warning about it.
    NotUnderstood(String),
}

impl Wish {
    fn of_label(key: &str, value: Option<&str>) -> Self {
        match value {
            None | Some("false") => Self::StandBy,
            Some("true") => Self::OnceProven,
            Some("force") => Self::AtOnce,
            Some(other) => Self::NotUnderstood(format!(
                "the node's label {key} is {other:?}, which is none of true, false and force, so the mode stays as it is"
            )),
        }
    }
}

/// What the operator wants of this node. It is unknown until the Node has been read.
pub struct Wishes {
    wish: watch::Sender<Option<Wish>>,
    pub watch: Option<Arc<Watch>>,
}

impl Wishes {
    pub fn follow(api: &Arc<Api>, node: &str, label: Option<String>, period: Duration) -> Self {
        let wish = watch::Sender::new(label.is_none().then_some(Wish::AtOnce));
        let watch = label.map(|label| {
            let (wish, this_node) = (wish.clone(), Resource::with_field::<Node>("metadata.name", node));
            Watch::start(
                api,
                this_node,
                period,
                Arc::new(crate::cluster::Everything),
                move |change: Change<Node>| {
                    // A Node that is missing or deleted says nothing, and must not drop the guard.
                    let node = match &change {
                        Change::All(nodes) => nodes.first(),
                        Change::Put(node) => Some(node),
                        Change::Gone(_) => None,
                    };
                    if let Some(node) = node {
                        let now = Wish::of_label(&label, node.labels.get(&label).map(String::as_str));
                        let is_new = wish.send_replace(Some(now.clone())).as_ref() != Some(&now);
                        if let (Wish::NotUnderstood(warning), true) = (now, is_new) {
                            warn!("{warning}");
                        }
                    }
                },
            )
        });
        Self { wish, watch }
    }

    /// What is wrong with the label's value.
    pub fn warning(&self) -> Option<String> {
        match &*self.wish.borrow() {
            Some(Wish::NotUnderstood(warning)) => Some(warning.clone()),
            _ => None,
        }
    }
}

pub async fn run(agent: &Arc<Agent>) {
    let mut wishes = agent.wishes.wish.subscribe();
    loop {
        let wish = wishes.borrow_and_update().clone();
        let mode = agent.keeper.lock().await.mode;
        // Giving a node back needs nothing to work.
        let gives_back = wish == Some(Wish::StandBy) && mode != Mode::Standby;
        if agent.readiness.is_waiting_for(HOOKS) && !gives_back {
            sleep(Duration::from_millis(20)).await;
            continue;
        }
        // A node that is active stays so, whatever this agent knows yet.
        if mode == Mode::Standby && !agent.has_listed() {
            agent.readiness.wait_for(TAKEOVER, "the first lists come first");
            sleep(Duration::from_millis(20)).await;
            continue;
        }
        let settled = agent.readiness.attempt(TAKEOVER, fulfil(agent, wish, mode).await);
        let _ = timeout(if settled { Duration::MAX } else { Duration::from_secs(2) }, wishes.changed()).await;
    }
}

async fn fulfil(agent: &Arc<Agent>, wish: Option<Wish>, mode: Mode) -> Result<()> {
    match (mode, wish) {
        (Mode::Standby, None) => Err(anyhow!("the API server has no Node named {}", agent.node)),
        (Mode::Standby, Some(Wish::StandBy | Wish::NotUnderstood(_)))
        | (Mode::Active, None | Some(Wish::OnceProven | Wish::AtOnce | Wish::NotUnderstood(_))) => Ok(()),
        (_, Some(Wish::StandBy)) => {
            datapath::pass(agent, Some(Mode::Standby)).await?;
            info!("standing by: nothing is intercepted");
            Ok(())
        }
        (Mode::Standby, Some(Wish::OnceProven)) => {
            prove(agent, |_| true).await?;
            take_over(agent).await
        }
        _ => take_over(agent).await,
    }
}

/// Every role that is granted to these pods has a session.
pub async fn prove(agent: &Agent, pods: impl Fn(&Pod) -> bool) -> Result<()> {
    let entries = agent.resolver.roster.select(pods);
    let leases = entries.iter().flat_map(|entry| {
        entry.assignments().filter_map(move |(_, assignment)| Some((entry, assignment.leased()?)))
    });
    let outcomes =
        join_all(leases.map(async |(entry, lease)| (entry, lease.wait(PROOF_PATIENCE).await))).await;
    let failed =
        outcomes.into_iter().filter_map(|(entry, outcome)| Some((entry.pod.title(), outcome.err()?)));
    let failed: Vec<_> =
        failed.filter(|(_, it)| matches!(it.kind, FailureKind::Denied | FailureKind::Unavailable)).collect();
    match failed.iter().min_by_key(|(pod, _)| pod) {
        Some((pod, failure)) => {
            Err(anyhow!("{} pod(s) would get no credentials; for {pod}: {failure}", failed.len()))
        }
        None => Ok(()),
    }
}

async fn take_over(agent: &Arc<Agent>) -> Result<()> {
    if agent.flags.takeover_label.is_some() {
        agent.readiness.wait_for(TAKEOVER, "calls to the previous tool are finishing");
        datapath::pass(agent, Some(Mode::Draining)).await?;
        sleep(DRAIN).await;
    }
    datapath::pass(agent, Some(Mode::Active)).await?;
    info!("active: pods' calls are served here, and the real service is guarded");
    match reset_old_connections(agent).await {
        Ok(0) => {}
        Ok(count) => info!(count, "reset connections from before the takeover"),
        Err(error) => {
            warn!(error = format!("{error:#}"), "connections from before the takeover will time out")
        }
    }
    Ok(())
}

/// The guard drops their packets, so a client would hang on one instead of dialling again.
async fn reset_old_connections(agent: &Arc<Agent>) -> Result<usize> {
    let (callers, allowed) = (agent.callers.clone(), agent.maps.access()?);
    let threads =
        callers.pods().iter().flat_map(|(pod, _)| callers.cgroups.sample_threads(&pod.path, 2)).collect();
    let doomed = move |cgroup| {
        let pod = callers.identify(cgroup).pod.and_then(|pod| callers.cgroups.id(&pod.path));
        !allowed.contains_key(&cgroup)
            && pod.is_some_and(|pod| allowed.get(&pod) != Some(&access::EXEMPT_POD))
    };
    let counts = agent.namespaces.each(threads, move || Diag::open()?.reset_metadata_connections(&doomed));
    Ok(counts.await.context("it needs CONFIG_INET_DIAG_DESTROY")?.into_iter().sum())
}
