//! `interceptor agent`: builds the parts of the daemon on each node, and joins them.
//!
//! It loads and warms everything first, beside whichever agent is there already. Only then does
//! [`duty`] take the node's lock.
//!
//! May use: aws, broker, cluster, identity, imds, ingress, kernel, policy, settings, startup.

mod checkpoint;
mod datapath;
mod duty;
mod inspect;
mod server_client;
mod taint;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

pub use self::datapath::{detach, owner};
use self::{
    checkpoint::Checkpoints,
    datapath::{Datapath, Kernel},
    duty::{Driver, DutyCell, Event},
    inspect::Inspector,
    server_client::ServerClient,
};
use crate::{
    aws::MetadataService,
    broker::{Broker, Cache, Fetch, PodResolver, Roster, StaticPods},
    cluster::{Api, Events, Watch},
    identity::runtime::Runtime,
    imds::{Imds, Tokens},
    model::Source,
    policy::Policy,
    settings::AgentFlags,
    startup,
    support::admin,
};

/// Longer than a request is ever held.
const DRAIN: Duration = Duration::from_secs(5);
/// Between two tries at something that the agent cannot start without.
const RETRY: Duration = Duration::from_secs(1);

/// The parts that `run` itself needs once all are built.
struct Loaded {
    driver: Driver,
    inspector: Arc<Inspector>,
    imds: Arc<Imds>,
}

/// Serves the node's pods until told to `stop`.
pub async fn run(flags: AgentFlags, stop: impl Future<Output = ()>) -> Result<()> {
    flags.on_node.run_dir().create()?;
    let duty = DutyCell::default();
    let inspector = Arc::new(OnceLock::new());
    let socket = flags.on_node.own_socket();
    admin::listen(&socket, inspect::handler(duty.clone(), inspector.clone()))?;

    let mut stop = std::pin::pin!(stop);
    let loaded = tokio::select! {
        loaded = load(Arc::new(flags), &duty) => loaded?,
        () = &mut stop => return Ok(()),
    };
    inspector.get_or_init(|| loaded.inspector);
    duty.report(Event::Loaded);
    loaded.driver.run(stop).await?;
    let _ = timeout(DRAIN, loaded.imds.drain()).await;
    info!("stopped; the pinned hooks stay, and hold calls for the next agent");
    // `detach` may have removed it.
    let _ = std::fs::remove_file(socket);
    Ok(())
}

async fn load(flags: Arc<AgentFlags>, duty: &DutyCell) -> Result<Loaded> {
    let node = flags.node()?;
    info!(version = env!("CARGO_PKG_VERSION"), node, "starting");
    let may_load =
        async || detach::check(&flags.on_node).and_then(|()| Ok(owner::check(&flags.on_node)?));
    until_it_works(duty, may_load).await;

    let api = startup::connect(&flags.common.api).await?;
    let (kernel, hooks) = Kernel::open(&flags)?;
    let run_dir = flags.on_node.run_dir();
    let checkpoint = checkpoint::read(&run_dir);
    let endpoint = flags.common.aws.metadata_endpoint.clone();
    let metadata = Arc::new(MetadataService::new(endpoint, checkpoint.facts.clone()));
    let (policy, source) = until_it_works(duty, async || {
        policy_and_source(&flags, &metadata, &api).await
    })
    .await;

    let roster = Roster::new(
        policy,
        Cache::new(source),
        Fetch::Ahead {
            spread: flags.startup_spread,
        },
    );
    let restored_sessions = checkpoint::restore(checkpoint, &roster);
    let runtime = Runtime {
        sockets: flags.runtime_sockets(),
    };
    let static_pods = StaticPods::new(
        runtime,
        flags.pod_logs.clone(),
        node.into(),
        kernel.callers.clone(),
        roster.clone(),
    );
    let resolver = PodResolver::start(
        roster,
        api.clone(),
        node,
        flags.common.api.watch_period,
        static_pods,
    )?;
    resolver.survey_static_pods().await;
    drop(restored_sessions);

    let events = Events::new(api.clone(), node.into());
    let broker = Broker::new(
        resolver.clone(),
        flags.imds.pod_rate,
        events,
        flags.common.dialect.event_reasons(),
    );
    let tokens = Tokens::new(&checkpoint::token_key(&run_dir)?);
    let imds = Imds::new(&flags, broker.clone(), metadata.clone(), tokens);

    let mut watches = vec![resolver.pods.clone(), resolver.namespaces.clone()];
    watches.extend(duty::follow_label(&flags, node, &api, duty));
    tokio::spawn(report_when_listed(watches.clone(), duty.clone()));
    if let Some(key) = &flags.startup_taint {
        tokio::spawn(taint::remove_when_ready(
            api,
            node.into(),
            key.clone(),
            duty.clone(),
        ));
    }

    let datapath = Datapath::new(&flags, &kernel, hooks, broker.clone(), imds.clone())?;
    let inspector = Arc::new(Inspector {
        flags: flags.clone(),
        node: node.into(),
        started: Instant::now(),
        duty: duty.clone(),
        watches,
        broker,
        metadata: metadata.clone(),
        datapath: datapath.clone(),
    });
    inspector.serve_pages()?;
    let checkpoints = Checkpoints::new(run_dir, resolver.clone(), metadata);
    let driver = Driver::new(
        flags.on_node.clone(),
        duty.clone(),
        datapath,
        checkpoints,
        resolver,
    );
    Ok(Loaded {
        driver,
        inspector,
        imds,
    })
}

/// Tries again and again, while the probe says why the agent has not started.
async fn until_it_works<T>(duty: &DutyCell, attempt: impl AsyncFn() -> Result<T>) -> T {
    loop {
        match attempt().await {
            Ok(outcome) => return outcome,
            Err(error) => duty.report(Event::CannotLoad(format!("{error:#}"))),
        }
        sleep(RETRY).await;
    }
}

async fn report_when_listed(watches: Vec<Arc<Watch>>, duty: DutyCell) {
    Watch::all_listed(&watches).await;
    duty.report(Event::Listed);
}

/// The agent's policy, and where its sessions come from: the server if there is one, and else STS.
pub async fn policy_and_source(
    flags: &AgentFlags,
    metadata: &MetadataService,
    api: &Arc<Api>,
) -> Result<(Policy, Arc<dyn Source>)> {
    let policy = startup::policy(&flags.common.policy, metadata).await?;
    let source: Arc<dyn Source> = match &flags.server_directory {
        Some(directory) => ServerClient::new(api.clone(), directory, flags)?,
        None => startup::sts(&flags.common.aws, &policy, metadata, api.clone()).await?,
    };
    Ok((
        Policy {
            delegate: flags.server_directory.is_some(),
            ..policy
        },
        source,
    ))
}
