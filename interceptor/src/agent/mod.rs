//! `interceptor agent`: the daemon on each node.
//!
//! It loads and warms everything first, beside whichever agent is there already. Only then does it
//! take the node's lock and go on duty.

pub mod checkpoint;
pub mod datapath;
pub mod duty;
mod inspect;
mod server_client;

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use anyhow::{Context, Result};
use interceptor_ebpf::access;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::info;

use self::{
    checkpoint::Checkpoint,
    datapath::{Keeper, detach},
    duty::{owner, takeover::Wishes},
    inspect::commands,
};
use crate::{
    aws::MetadataService,
    broker::{Cache, Fetch, PodResolver, Roster, StaticPods},
    cluster::{Api, Events, WatchHealth, node},
    identity::Callers,
    imds::{Imds, Tokens},
    ingress::Listeners,
    kernel::{
        CgroupId, Cgroups, Hooks, Maps, Pins, features,
        namespaces::NetnsThread,
        uplinks::Uplinks,
        {self},
    },
    model::Source,
    policy::Policy,
    settings::{AgentFlags, NodeFlags},
    support::{
        admin,
        admin::RunDir,
        readiness::{Outstanding, Readiness},
    },
};

const START: &str = "start";
/// Longer than a request is ever held.
const DRAIN: Duration = Duration::from_secs(5);

pub struct Agent {
    flags: AgentFlags,
    node: String,
    run_dir: RunDir,
    started: Instant,
    own_cgroup: CgroupId,
    maps: Arc<Maps>,
    callers: Arc<Callers>,
    namespaces: Arc<NetnsThread>,
    keeper: Arc<tokio::sync::Mutex<Keeper>>,
    api: Arc<Api>,
    resolver: Arc<PodResolver>,
    imds: Arc<Imds>,
    wishes: Wishes,
    readiness: Arc<Readiness>,
    /// Alive while this agent is on duty.
    listeners: Mutex<Weak<Listeners>>,
    /// Holds whether the successor keeps our tc filters.
    asked_to_yield: watch::Sender<bool>,
    /// The names of the interfaces that are guarded.
    uplinks: Mutex<Vec<String>>,
    /// The thread that answers scrapes and health checks, which any pod can ask for.
    reports: tokio::runtime::Handle,
}

pub async fn run(flags: AgentFlags, stop: impl Future<Output = ()>) -> Result<()> {
    let run_dir = RunDir(flags.on_node.run_dir.clone());
    run_dir.create()?;
    let socket = run_dir.socket_of(&flags.on_node.instance);
    let (readiness, slot) = (Arc::new(Readiness::default()), Arc::new(OnceLock::new()));
    readiness.wait_for(START, "the agent is loading");
    admin::listen(&socket, commands::handler(readiness.clone(), slot.clone()))?;

    let mut stop = std::pin::pin!(stop);
    let started = tokio::select! {
        agent = Agent::start(flags, run_dir, readiness) => agent?,
        () = &mut stop => return Ok(()),
    };
    let agent = slot.get_or_init(|| started);
    tokio::spawn(agent.clone().remove_startup_taint());
    duty::serve(agent, stop).await?;
    let _ = tokio::time::timeout(DRAIN, agent.imds.drain()).await;
    info!("stopped; the pinned hooks stay, and hold calls for the next agent");
    // `detach` may have removed it.
    let _ = std::fs::remove_file(socket);
    Ok(())
}

impl Agent {
    async fn start(flags: AgentFlags, run_dir: RunDir, readiness: Arc<Readiness>) -> Result<Arc<Self>> {
        let (node, on_node) = (flags.node()?.to_owned(), &flags.on_node);
        info!(version = env!("CARGO_PKG_VERSION"), node, "starting");
        if let Err(detached) = detach::check(on_node) {
            readiness.attempt(START, Err(detached));
            return std::future::pending().await;
        }
        until_owned(on_node, &readiness).await;
        let cgroups = Cgroups::open(&on_node.cgroup_mount)?;
        let own_cgroup = features::check(&cgroups)?;
        let callers = Arc::new(Callers::new(cgroups, flags.kubepods.as_ref().map(Into::into), own_cgroup));
        callers.check_sees_other_pods(own_cgroup)?;
        let api = flags.common.api.connect().await?;
        let (hooks, maps) = Hooks::load(Pins::at(&on_node.bpf_mount)?)?;
        kernel::release_free_memory();
        // Before the first request to the real service, which another agent may be guarding.
        maps.set_access(own_cgroup, Some(access::AGENT))?;

        let checkpoint = Checkpoint::read(&run_dir);
        let upstream = Arc::new(MetadataService::new(
            flags.common.aws.metadata_endpoint.clone(),
            checkpoint.facts.clone(),
        ));
        let (policy, source) = loop {
            match policy_and_source(&flags, &upstream, &api).await {
                Ok(found) => break found,
                Err(error) => readiness.attempt(START, Err(error)),
            };
            sleep(Duration::from_secs(1)).await;
        };
        let roster = Roster::new(policy, Cache::new(source), Fetch::Ahead { spread: flags.startup_spread });
        let _sessions = checkpoint.restore(&roster);
        let period = flags.common.api.watch_period;
        let static_pods = StaticPods::new(
            flags.runtime(),
            flags.pod_logs.clone(),
            node.clone(),
            callers.clone(),
            roster.clone(),
        );
        let resolver = PodResolver::start(roster, api.clone(), &node, period, static_pods)?;
        resolver.survey_static_pods().await;
        let (tokens, events) =
            (Tokens::new(&checkpoint::token_key(&run_dir)?), Events::new(api.clone(), node.clone()));
        let uplinks = Uplinks::new(Pins::at(&on_node.bpf_mount)?, flags.uplink_guard);
        let keeper =
            Keeper::new(hooks, uplinks, maps.clone(), callers.clone(), resolver.clone(), own_cgroup, &flags);

        readiness.wait_for(duty::DUTY, "the agent is warming its cache");
        readiness.done(START);
        Ok(Arc::new(Self {
            imds: Arc::new(Imds::new(flags.imds(), resolver.clone(), upstream, tokens, events)),
            wishes: Wishes::follow(&api, &node, flags.takeover_label.clone(), period),
            keeper: Arc::new(keeper.into()),
            namespaces: Arc::new(NetnsThread::start().context("starting the setns thread")?),
            started: Instant::now(),
            listeners: Mutex::default(),
            asked_to_yield: watch::Sender::new(false),
            uplinks: Mutex::default(),
            reports: crate::support::background::thread("reports")?,
            flags,
            node,
            run_dir,
            own_cgroup,
            maps,
            callers,
            api,
            resolver,
            readiness,
        }))
    }

    fn watches(&self) -> Vec<WatchHealth> {
        let all = [Some(&self.resolver.pods), Some(&self.resolver.namespaces), self.wishes.watch.as_ref()];
        all.into_iter().flatten().map(|watch| watch.health()).collect()
    }

    fn has_listed(&self) -> bool {
        self.watches().iter().all(|watch| watch.listed)
    }

    fn outstanding(&self) -> Outstanding {
        self.readiness.outstanding(&self.watches())
    }

    async fn remove_startup_taint(self: Arc<Self>) {
        let Some(key) = &self.flags.startup_taint else { return };
        loop {
            // A hostNetwork pod that has taken the port must not keep other pods off the node.
            if self.outstanding().keys().any(|step| step != duty::HOST_LISTENER) {
                sleep(Duration::from_millis(100)).await;
                continue;
            }
            match node::remove_taint(&self.api, &self.node, key).await {
                Ok(found) => return info!(taint = key, found, "the node has no start-up taint now"),
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "cannot remove the start-up taint")
                }
            }
            sleep(Duration::from_secs(5)).await;
        }
    }
}

/// Waits for as long as the node belongs to another release.
async fn until_owned(flags: &NodeFlags, readiness: &Readiness) {
    while !readiness.attempt("owner", owner::check(flags).map_err(Into::into)) {
        sleep(Duration::from_secs(1)).await;
    }
}

pub async fn policy_and_source(
    flags: &AgentFlags,
    upstream: &MetadataService,
    api: &Arc<Api>,
) -> Result<(Policy, Arc<dyn Source>)> {
    let policy = flags.common.policy.discovered(upstream).await?;
    let source: Arc<dyn Source> = match &flags.server_directory {
        Some(directory) => server_client::Client::new(api.clone(), directory.clone(), flags)?,
        None => flags.common.sts(&policy, upstream, api.clone()).await?,
    };
    Ok((Policy { delegate: flags.server_directory.is_some(), ..policy }, source))
}
