//! Going on duty, and handing the node over to another agent.

pub mod lock;
pub mod owner;
mod self_check;
pub mod takeover;

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::lock::Lock;
use super::{Agent, checkpoint::Checkpoint, datapath, datapath::detach, inspect::status};
use crate::{
    ingress::Listeners,
    support::{admin, admin::Command, backoff::Backoff},
};

pub const DUTY: &str = "duty";
pub const HOOKS: &str = "hooks";
pub const HOST_LISTENER: &str = "host-listener";

const CHECK_PERIOD: Duration = Duration::from_secs(2);
/// After a yield: time for the other agent to take the lock, before we queue behind it.
const HEAD_START: Duration = Duration::from_millis(100);
const AFTER_FAILURE: Backoff = Backoff { first: Duration::from_secs(20), longest: Duration::from_secs(600) };

enum End {
    Yielded,
    /// This agent does not work here, and another is waiting to take the node back.
    Failed,
    Stopped,
}

/// Returns when told to `stop`, with the listeners closed and the lock released.
pub async fn serve(agent: &Arc<Agent>, stop: impl Future<Output = ()>) -> Result<()> {
    let (mut stop, mut last, mut failures, mut has_worked) = (pin!(stop), None, 0, false);
    loop {
        let acquire = async {
            crate::agent::until_owned(&agent.flags.on_node, &agent.readiness).await;
            let queue = Lock::wait(&agent.run_dir, Duration::from_millis(20));
            match last {
                Some(End::Yielded) => {
                    sleep(HEAD_START).await;
                    return queue.await;
                }
                Some(_) => sleep(HEAD_START * 5).await,
                None => {}
            }
            let patience = if failures == 0 { Duration::ZERO } else { AFTER_FAILURE.after(failures) };
            tokio::select! {
                biased;
                lock = queue => lock,
                () = async { sleep(patience).await; warm_up(agent).await } => Lock::demand(&agent.run_dir).await,
            }
        };
        let _lock = tokio::select! {
            lock = acquire => lock?,
            () = &mut stop => return Ok(()),
        };
        detach::check(&agent.flags.on_node)?;
        if owner::check(&agent.flags.on_node).is_err() {
            continue;
        }
        // While it waited without the API server, the agent on duty will have learnt more.
        if agent.started.elapsed() > HEAD_START && agent.watches().iter().all(|watch| !watch.listed) {
            let _sessions = Checkpoint::read(&agent.run_dir).restore(&agent.resolver.roster);
            agent.resolver.survey_static_pods().await;
        }
        last = Some(on_duty(agent, &mut stop, &mut has_worked).await?);
        match last {
            Some(End::Yielded) => info!("handed the node over"),
            Some(End::Failed) => failures += 1,
            _ => return Ok(()),
        }
    }
}

/// An agent that knows less than the one on duty, or can serve fewer of its pods, must not replace it.
async fn warm_up(agent: &Agent) {
    while !agent.has_listed() {
        sleep(Duration::from_millis(20)).await;
    }
    // An agent that does not answer serves nobody.
    while let Ok(served) = admin::ask::<HashSet<String>>(&agent.run_dir.socket(), &Command::Served).await
        && let Err(loss) = takeover::prove(agent, |pod| served.contains(&pod.uid)).await
    {
        agent.readiness.attempt(DUTY, Err(loss.context("the previous agent stays until its pod is deleted")));
        sleep(CHECK_PERIOD).await;
    }
}

async fn on_duty(agent: &Arc<Agent>, stop: impl Future<Output = ()>, has_worked: &mut bool) -> Result<End> {
    let mut yielding = agent.asked_to_yield.subscribe();
    let previous_port = agent.maps.port()?;
    if owner::current(&agent.flags.on_node).is_none() {
        owner::claim(&agent.flags.on_node)?;
    }
    let (maps, callers, namespaces) = (agent.maps.clone(), agent.callers.clone(), agent.namespaces.clone());
    let listeners =
        Listeners::start(agent.flags.listener_port, maps, callers, namespaces, agent.imds.clone())?;
    *agent.listeners.lock() = Arc::downgrade(&listeners);
    agent.run_dir.point_socket_at(&agent.flags.on_node.instance)?;
    agent.keeper.lock().await.adopt()?;
    if !agent.readiness.is_waiting_for(HOOKS) {
        agent.readiness.wait_for(HOOKS, "they are being attached");
    }
    agent.readiness.wait_for(takeover::TAKEOVER, "the hooks come first");
    agent.readiness.done(DUTY);
    info!("on duty");

    let end = tokio::select! {
        () = stop => End::Stopped,
        _ = yielding.changed() => End::Yielded,
        () = keep_hooks(agent, &listeners, previous_port, has_worked) => End::Failed,
        _ = async { tokio::join!(takeover::run(agent), datapath::follow_uplinks(agent), Checkpoint::keep(agent), status::serve(agent), warm_facts(agent)) } => End::Stopped,
    };
    // A pass over the hooks may still be running, and must not outlast the lock.
    let _keeper = agent.keeper.lock().await;
    Checkpoint::write(agent);
    if matches!(end, End::Yielded) && !*yielding.borrow() {
        let removed = crate::kernel::uplinks::remove_filters();
        removed.inspect_err(|error| warn!(error = format!("{error:#}"), "a tc filter stays behind")).ok();
    }
    listeners.stop().await;
    Ok(end)
}

/// Checks and repairs the hooks. Returns if they have never worked, and another agent could do better.
async fn keep_hooks(
    agent: &Arc<Agent>,
    listeners: &Arc<Listeners>,
    previous_port: u16,
    has_worked: &mut bool,
) {
    loop {
        let exempt = datapath::exempt_on_host(&agent.resolver);
        let on_host = listeners.listen_on_host();
        // A taken port is this agent's fault only if it chose that port.
        let port_works =
            agent.readiness.attempt(HOST_LISTENER, on_host) || previous_port == agent.flags.listener_port;
        let outcome = async {
            datapath::pass(agent, None).await?;
            self_check::run(&agent.maps, &agent.callers, agent.own_cgroup).await?;
            owner::claim(&agent.flags.on_node)
        };
        *has_worked |= agent.readiness.attempt(HOOKS, outcome.await) && port_works;
        let own = agent.run_dir.socket_of(&agent.flags.on_node.instance);
        if !*has_worked && agent.run_dir.sockets().iter().any(|it| *it != own && admin::is_listening(it)) {
            return warn!("the hooks do not work for this agent, so the previous one takes the node back");
        }
        // A withdrawn exemption must not wait for the next check.
        let exemptions_change = async {
            let mut changes = agent.resolver.roster.changes();
            while datapath::exempt_on_host(&agent.resolver) == exempt {
                sleep(Duration::from_millis(10)).await;
                let _ = changes.changed().await;
            }
        };
        let _ = timeout(CHECK_PERIOD, exemptions_change).await;
    }
}

/// SDKs find their region in these, and should find it while the real service is down.
async fn warm_facts(agent: &Agent) {
    let placement = ["meta-data/placement/region", "meta-data/placement/availability-zone"];
    for item in placement.into_iter().chain(["meta-data/instance-id", "dynamic/instance-identity/document"]) {
        let _ = agent.imds.upstream.fact(item).await;
    }
}
