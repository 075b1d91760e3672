//! `interceptor server`: the only caller of STS, so that workers need no right to assume roles.
//!
//! A replica keeps nothing that it cannot read again. It trusts an agent for one fact, the node in
//! its token, and decides everything else itself.
//!
//! May use: aws, broker, cluster, gate, kernel, policy, replicas, settings, startup.

mod agents;
mod certificates;
mod endpoint;
mod grants;
mod inspect;
mod listing;
mod served;
mod succession;

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tracing::{info, warn};

use self::{
    agents::Agents,
    certificates::Certificates,
    endpoint::Endpoint,
    inspect::{AdminSocket, Inspector},
    listing::Listing,
    succession::Succession,
};
pub use self::{grants::Grants, served::ServedPods};
use crate::{
    aws::{MetadataService, Sts},
    broker::{Cache, Fetch, Roster, RuleKeeper, RuleKeeperParts},
    cluster::Events,
    cluster::{Api, Directory, Resource, Watch},
    formats::server::SERVER_NAME,
    gate::Gate,
    kernel,
    model::Pod,
    policy::{Discovered, Policy},
    replicas::Trust,
    settings::{PolicyFlags, ServerFlags},
    startup::{self, PROFILE_PERIOD},
    support::{admin::RunDir, background::Threads, http, warning::Warning},
};

const RETRY: Duration = Duration::from_secs(1);
const RELEASE_MEMORY_EVERY: Duration = Duration::from_secs(10);

/// Serves agents until told to `stop`.
pub async fn run(flags: ServerFlags, stop: impl Future<Output = ()>) -> Result<()> {
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let api = startup::connect(&flags.common.api).await?;
    let threads = Threads::for_server()?;
    let metadata = startup::metadata_service(&flags.common.aws, SERVER_NAME, None, [].into());
    let instance = flags.instance.clone().context("set --instance")?;
    let socket = AdminSocket::open(&RunDir(flags.run_dir.clone()), &instance)?;
    let mut stop = pin!(stop);
    let (sts, discovered) = tokio::select! {
        reached = reach_sts(&flags, &api, &metadata, &socket.obstacle) => reached,
        () = &mut stop => return Ok(()),
    };
    let default_role = discovered.nodes_role();
    let roster = roster(&flags, sts, discovered, &threads)?;
    let (watches, rules) = watch(&flags, &api, &roster, &instance, &threads);

    let certificates = Certificates::new(&flags)?;
    let listener =
        http::bind(flags.listen).with_context(|| format!("listening on {}", flags.listen))?;
    let directory = &flags.server_directory;
    let events = Events::new(api.clone(), String::new());
    let gate = Gate::new(
        roster.clone(),
        flags.common.accept_loss,
        events,
        instance.clone(),
    );
    let served = Arc::new(ServedPods::new(roster.policy.sessions.duration));
    let succession = Succession {
        gate: gate.clone(),
        roster: roster.clone(),
        served: served.clone(),
        trust: Trust {
            token_file: flags.peer_token,
            name: SERVER_NAME.try_into()?,
            ca_file: None,
        },
        assumes_role: flags.common.aws.assume_role_arn.is_some(),
    };
    let listing = Arc::new(Listing {
        directory: Directory::new(api.clone(), &directory.namespace, &directory.name),
        instance: instance.clone(),
        account: metadata.account(),
        default_role: Mutex::new(default_role),
        succession,
        address: (
            flags.advertise.context("set --advertise")?,
            listener.local_addr()?.port(),
        )
            .into(),
        certificates: certificates.clone(),
        roster: roster.clone(),
        obstacle: Mutex::new(Some("the first lists come first".into())),
    });
    let agents = Agents::new(api.clone(), roster.clone(), &flags.agent_service_account);
    let grants = Grants::new(api, roster.clone(), served);
    let endpoint = Endpoint::new(
        certificates.config()?.into(),
        agents,
        grants,
        gate,
        instance,
    );
    tokio::spawn(http::accept(listener, move |stream, address| {
        endpoint.clone().answer(stream, address)
    }));
    tokio::spawn(release_memory());
    if flags.common.policy.discover_default_role {
        tokio::spawn(follow_profile(
            flags.common.policy,
            metadata,
            listing.clone(),
        ));
    }

    let inspector = Arc::new(Inspector {
        roster,
        watches: watches.clone(),
        listing: listing.clone(),
        rules: rules.clone(),
    });
    inspector.serve(&socket, flags.common.metrics_address)?;

    let serve = async {
        Watch::all_listed(&watches).await;
        rules.settled().await;
        listing.maintain().await;
    };
    tokio::select! {
        () = serve => {}
        () = stop => {}
    }
    // Agents try another replica for whatever is cut short.
    listing.withdraw().await
}

/// When a fleet restarts, its connections take twice the memory of everything else for a while.
async fn release_memory() {
    loop {
        tokio::time::sleep(RELEASE_MEMORY_EVERY).await;
        kernel::release_free_memory();
    }
}

/// Tries until it works, since a Secret or an exemption may come after the pod.
async fn reach_sts(
    flags: &ServerFlags,
    api: &Arc<Api>,
    metadata: &MetadataService,
    obstacle: &Warning,
) -> (Arc<Sts>, Discovered) {
    loop {
        match startup::reach_sts(&flags.common, metadata, api.clone(), Duration::ZERO).await {
            Ok(reached) => return reached,
            Err(error) => obstacle.set(Some(format!("{error:#}"))),
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// Keeps the default role the node's own, when the instance is given another profile.
async fn follow_profile(flags: PolicyFlags, metadata: MetadataService, listing: Arc<Listing>) {
    loop {
        tokio::time::sleep(PROFILE_PERIOD).await;
        match startup::discover(&flags, &metadata, PROFILE_PERIOD).await {
            Ok(discovered) => {
                let role = discovered.nodes_role();
                listing.roster.on_discovery(discovered).await;
                *listing.default_role.lock() = role;
            }
            Err(error) => warn!("the default role stays as it was: {error:#}"),
        }
    }
}

fn roster(
    flags: &ServerFlags,
    sts: Arc<Sts>,
    discovered: Discovered,
    threads: &Threads,
) -> Result<Arc<Roster>> {
    let policy = Policy {
        web_identity: flags.web_identity,
        discovered: discovered.into(),
        ..startup::policy(&flags.common)?
    };

    // Each replica fetches only what it is asked for, so more replicas do not mean more STS calls.
    Ok(Roster::start(
        policy,
        Cache::new(sts),
        Fetch::OnDemand,
        &threads.roster,
    ))
}

/// Starts the watches that fill the roster.
pub fn watch(
    flags: &ServerFlags,
    api: &Arc<Api>,
    roster: &Arc<Roster>,
    instance: &str,
    threads: &Threads,
) -> (Vec<Arc<Watch>>, Arc<RuleKeeper>) {
    let _there = threads.pods.enter();
    let period = flags.common.api.watch_period;
    let pods = roster.follow_pods(api, Resource::all::<Pod>(), period);
    let namespaces = roster.follow_namespaces(api, period);
    let mut watches = vec![pods.clone(), namespaces.clone()];
    let parts = RuleKeeperParts {
        other_sources: flags.common.rule_sources,
        roster: roster.clone(),
        pods,
        namespaces,
        events: Events::new(api.clone(), String::new()),
        instance: instance.into(),
    };
    let rules = RuleKeeper::start(parts, api, period, &threads.rules);
    watches.extend(rules.watch());
    if flags.web_identity {
        watches.push(roster.follow_service_accounts(api, None, period));
    }
    (watches, rules)
}
