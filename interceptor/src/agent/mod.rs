//! `interceptor agent`: builds the parts of the daemon on each node, and joins them.
//!
//! It loads and warms everything first, beside whichever agent is there already. Only then does
//! [`duty`] take the node's lock.
//!
//! May use: aws, broker, cluster, compat, gate, identity, imds, ingress, kernel, policy, replicas, settings,
//! startup.

mod checkpoint;
mod datapath;
mod duty;
mod inspect;
mod observer;
mod run_folder;
pub mod supervisor;
mod taint;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use tokio::time::{sleep, timeout};
use tracing::info;

pub use self::datapath::{detach, owner};
use self::{
    checkpoint::Checkpoints,
    datapath::{Datapath, Kernel},
    duty::{Driver, DutyCell, Event, Proofs},
    inspect::Inspector,
    observer::Observer,
};
use crate::{
    aws::MetadataService,
    broker::{
        Broker, Cache, ContainerNames, Fetch, Lease, Notices, PodResolver, Records, Roster,
        RuleKeeper, RuleKeeperParts, StaticPods, usage::Usage,
    },
    cluster::{Api, Directory, Events, Watch},
    gate::Gate,
    identity::runtime::Runtime,
    imds::{Imds, Tokens},
    model::Source,
    policy::{AccessRule, Policy},
    replicas::{KnownReplicas, ServerClient},
    settings::AgentFlags,
    startup,
};

/// For the last calls to be answered. It is longer than any waits.
const LAST_CALLS: Duration = Duration::from_secs(5);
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
    supervisor::tie_to_parent()?;
    let duty = DutyCell::default();
    let inspector = Arc::new(OnceLock::new());
    let socket = flags.on_node.own_socket();
    let handler = inspect::handler(duty.clone(), inspector.clone());
    let listening = run_folder::keep_listening(&flags.on_node, handler)?;

    let mut stop = std::pin::pin!(stop);
    let loaded = tokio::select! {
        loaded = load(Arc::new(flags), &duty) => Some(loaded?),
        () = &mut stop => None,
    };
    if let Some(loaded) = loaded {
        tokio::spawn(supervisor::send_heartbeats());
        inspector.get_or_init(|| loaded.inspector);
        duty.report(Event::Loaded);
        loaded.driver.run(stop).await?;
        let _ = timeout(LAST_CALLS, loaded.imds.drain()).await;
        info!("stopped; the pinned hooks stay, and hold calls for the next agent");
    }
    // A socket that stays says that its agent has crashed, and may come back.
    drop(listening);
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
    let (kernel, mut hooks) = Kernel::open(&flags)?;
    let run_dir = flags.on_node.run_dir();
    let mut checkpoint = checkpoint::read(&run_dir);
    let usage = Arc::new(Usage::default());
    usage.restore(std::mem::take(&mut checkpoint.inventory));
    let endpoint = flags.common.aws.metadata_endpoint.clone();
    let metadata = Arc::new(MetadataService::new(endpoint, checkpoint.facts.clone()));
    let histories = std::mem::take(&mut checkpoint.histories);
    let replicas = KnownReplicas::new(checkpoint.replicas.clone());
    let (policy, source) = until_it_works(duty, async || {
        policy_and_source(&flags, &metadata, &api, &replicas).await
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
    if let Some(directory) = directory(&flags, &api) {
        follow_servers(
            &directory,
            flags.common.api.watch_period,
            replicas.clone(),
            roster.clone(),
        );
    }
    let runtime = Arc::new(Runtime {
        sockets: flags.runtime_sockets(),
    });
    let static_pods = StaticPods::new(
        runtime.clone(),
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
    let rules = RuleKeeperParts {
        roster: resolver.roster.clone(),
        pods: resolver.pods.clone(),
        namespaces: resolver.namespaces.clone(),
        events: Events::new(api.clone(), node.into()),
        instance: flags.on_node.instance.clone(),
    };
    let rules = RuleKeeper::start(rules, &api, flags.common.api.watch_period)?;
    // A checkpoint of version 0.1.0 has no rules, and until they are read its sessions have no pods.
    let awaiting_rules = resolver
        .roster
        .rules()
        .is_none()
        .then_some(restored_sessions);

    let gate = Gate::new(
        resolver.roster.clone(),
        flags.common.accept_loss.clone(),
        Events::new(api.clone(), node.into()),
        flags.on_node.instance.clone(),
    );
    let broker = Broker::new(
        resolver.clone(),
        usage,
        ContainerNames::start(runtime.clone(), resolver.roster.clone()),
        Records::new(flags.imds.pod_rate),
        Notices::new(api.clone(), node, flags.common.dialect.event_reasons()),
    );
    let token_key = checkpoint::token_key(&run_dir)?;
    let tokens = Tokens::new(&token_key);
    let imds = Imds::new(&flags, broker.clone(), metadata.clone(), tokens);

    let mut watches = vec![resolver.pods.clone(), resolver.namespaces.clone()];
    watches.extend(duty::follow_label(&flags, node, &api, duty));
    watches.extend(rules.watch());
    let listed = report_when_listed(watches.clone(), rules.clone(), duty.clone());
    tokio::spawn(async move {
        listed.await;
        drop(awaiting_rules);
    });
    if let Some(key) = &flags.startup_taint {
        tokio::spawn(taint::remove_when_ready(
            api,
            node.into(),
            key.clone(),
            duty.clone(),
        ));
    }

    let observer = Observer::start(
        &flags,
        hooks.sightings(),
        broker.clone(),
        kernel.callers.clone(),
    )?;
    let datapath = Datapath::new(
        &flags,
        &kernel,
        hooks,
        runtime,
        broker.clone(),
        imds.clone(),
    )?;
    let inspector = Arc::new(Inspector {
        flags: flags.clone(),
        node: node.into(),
        duty: duty.clone(),
        watches,
        broker: broker.clone(),
        observer,
        metadata: metadata.clone(),
        datapath: datapath.clone(),
        gate: gate.clone(),
        rules,
    });
    inspector.serve_pages()?;
    let proofs = Proofs::new(
        flags.on_node.clone(),
        gate,
        broker.clone(),
        metadata.clone(),
        &datapath,
    );
    let checkpoints = Checkpoints::new(run_dir, broker, metadata, replicas, token_key);
    checkpoints.resume_histories(histories, &kernel.callers);
    let driver = Driver::new(
        flags.on_node.clone(),
        duty.clone(),
        datapath,
        checkpoints,
        proofs,
    )?;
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

async fn report_when_listed(watches: Vec<Arc<Watch>>, rules: Arc<RuleKeeper>, duty: DutyCell) {
    Watch::all_listed(&watches).await;
    rules.settled().await;
    duty.report(Event::Listed);
}

fn directory(flags: &AgentFlags, api: &Arc<Api>) -> Option<Directory> {
    let named = flags.server_directory.as_ref()?;
    Some(Directory::new(api.clone(), &named.namespace, &named.name))
}

/// A pod that new servers refuse would keep its session until the renewal, so it is asked about at
/// each change of the directory. The last of those is when the old servers have gone.
fn follow_servers(
    directory: &Directory,
    period: Duration,
    known: KnownReplicas,
    roster: Arc<Roster>,
) {
    directory.follow(period, move |listed| {
        let is_withdrawn = |namespace: &String| {
            listed
                .values()
                .any(|replica| replica.withdrawn.contains(namespace))
        };
        let doubtful = roster.select(|pod| is_withdrawn(&pod.namespace));
        if known.send_replace(listed.clone()) != listed {
            doubtful
                .iter()
                .flat_map(|entry| entry.leases())
                .for_each(Lease::confirm);
        }
    });
}

/// The agent's policy, and where its sessions come from: the server if there is one, and else STS.
pub async fn policy_and_source(
    flags: &AgentFlags,
    metadata: &MetadataService,
    api: &Arc<Api>,
    replicas: &KnownReplicas,
) -> Result<(Policy, Arc<dyn Source>)> {
    let mut policy = startup::policy(&flags.common, metadata).await?;
    policy
        .flag_rules
        .push(AccessRule::metadata_for_all(flags.allow_list()));
    let source: Arc<dyn Source> = match directory(flags, api) {
        Some(directory) => ServerClient::new(directory, replicas.clone(), flags)?,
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
