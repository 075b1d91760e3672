//! `interceptor agent`: builds the parts of the daemon on each node, and joins them.
//!
//! Building waits for nothing outside the node, so that [`duty`] can guard an open node at once. Beside
//! another agent, it first reads and warms everything, and only then asks for the node's lock.
//!
//! May use: aws, broker, cluster, compat, gate, identity, imds, ingress, kernel, policy, replicas, settings,
//! startup.

pub mod checkpoint;
mod core;
mod datapath;
mod discovery;
pub(crate) mod duty;
mod early_pods;
mod first_reading;
mod inspect;
pub(crate) mod ledger;
mod observer;
mod record;
mod run_folder;
pub mod supervisor;
mod taint;

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tracing::info;

pub use self::{
    core::{Core, Surroundings},
    datapath::{boot_guard, detach, owner},
    discovery::Discovery,
};
use self::{
    datapath::{Datapath, Kernel},
    duty::{Driver, DutyCell, Event, Proofs, ThisNode, Upkeep},
    first_reading::FirstReading,
    inspect::Inspector,
    ledger::Ledger,
    observer::Observer,
    record::{Folder, Record},
};
use crate::{
    aws::{self, InstanceOptions},
    broker::{Lease, Roster},
    cluster::{Api, Directory, Events},
    formats::{boot::MetadataOptions, report::Mode, server::Replicas},
    gate::Gate,
    identity::runtime::Runtime,
    imds::{Admission, Imds, Tokens},
    ingress::Deposit,
    replicas::KnownReplicas,
    settings::{AgentFlags, NodeFlags, on_node},
    startup,
    support::background::Threads,
};

/// For the last calls to be answered. It is longer than any waits.
const LAST_CALLS: Duration = Duration::from_secs(5);
/// Between two looks at a node that this agent must leave alone.
const RETRY: Duration = Duration::from_secs(1);

/// The parts that `run` itself needs once all are built.
struct Loaded {
    driver: Driver<ThisNode>,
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

    let (to_supervisor, deposits) = mpsc::unbounded_channel();
    let mut stop = std::pin::pin!(stop);
    let loaded = tokio::select! {
        loaded = load(Arc::new(flags), &duty, to_supervisor) => Some(loaded?),
        () = &mut stop => None,
    };
    if let Some(loaded) = loaded {
        tokio::spawn(supervisor::stay_in_touch(deposits));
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

async fn load(
    flags: Arc<AgentFlags>,
    duty: &DutyCell,
    to_supervisor: mpsc::UnboundedSender<Deposit>,
) -> Result<Loaded> {
    let node = flags.node()?;
    info!(version = env!("CARGO_PKG_VERSION"), node, "starting");
    until_allowed(&flags.on_node, duty).await;

    let api = startup::connect(&flags.common.api).await?;
    let (kernel, mut hooks) = Kernel::open(&flags)?;
    if kernel.maps.mode()? != Mode::Active {
        stop_if_address_is_taken(&flags, duty).await;
    }
    let ledger = Ledger::open(flags.clone());
    early_pods::note_first(&flags, &ledger, &kernel.callers)?;
    let checkpoint = checkpoint::read(&flags.on_node.run_dir());
    let (address, known) = (flags.host_ip.clone(), checkpoint.facts.clone());
    let metadata = Arc::new(startup::metadata_service(
        &flags.common.aws,
        node,
        address,
        known,
    ));

    let replicas = KnownReplicas::new(checkpoint.replicas.clone());
    let is_still_true = |options: &MetadataOptions| options.off_ec2 == metadata.is_made_up();
    let instance = InstanceOptions::new(checkpoint.metadata_options.filter(is_still_true));
    let discovery = Discovery::new(flags.clone(), metadata.clone(), api.clone(), &replicas)?;
    let discovery = Arc::new(discovery);
    let mut policy = discovery.policy.clone();
    if let Some(spared) = ledger.read(|entries| early_pods::spared(&flags, entries)) {
        policy.spare_add_ons(spared);
    }

    let runtime = Arc::new(Runtime::new(
        flags.runtime_sockets(),
        &flags.on_node.instance,
    ));
    let around = Surroundings {
        api: api.clone(),
        source: discovery.source.clone(),
        callers: kernel.callers.clone(),
        runtime: runtime.clone(),
        metadata: metadata.clone(),
        instance: instance.clone(),
        replicas: replicas.clone(),
        threads: Threads::for_agent()?,
    };
    let Core {
        broker,
        rules,
        mut watches,
        checkpoints,
        restored_sessions,
    } = Core::start(&flags, policy, checkpoint, &around).await?;
    let roster = &broker.resolver.roster;
    watches.extend(duty::follow_label(&flags, node, &api, duty));
    if let Some(directory) = directory(&flags, &api) {
        let period = flags.common.api.watch_period;
        follow_servers(&directory, period, replicas, roster.clone());
    }

    let gate = Gate::new(
        roster.clone(),
        flags.common.accept_loss.clone(),
        Events::new(api.clone(), node.into()),
        flags.on_node.instance.clone(),
    );
    let tokens = Tokens::new(&checkpoints.token_key);
    let admission = Admission::new(&flags.imds, instance.clone());
    let imds = Imds::new(
        &flags,
        broker.clone(),
        metadata.clone(),
        tokens,
        admission.clone(),
    );

    let first_reading = FirstReading {
        resolver: broker.resolver.clone(),
        watches: watches.clone(),
        rules: rules.clone(),
        discovery: discovery.clone(),
        instance: instance.clone(),
        metadata: metadata.clone(),
        restored_sessions,
    };
    tokio::spawn(first_reading.report_to(duty.clone()));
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
        to_supervisor,
    )?;
    let record = Record::start(Folder(on_node(&flags.on_node.record_dir)), broker.clone());
    let inspector = Arc::new(Inspector {
        record: record.clone(),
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
        discovery,
        instance: instance.clone(),
        admission: admission.clone(),
        ledger: ledger.clone(),
        checkpoints: checkpoints.clone(),
    });
    inspector.serve_pages()?;
    let node = ThisNode::new(Upkeep {
        record,
        flags: flags.clone(),
        duty: duty.clone(),
        datapath,
        ledger: ledger.clone(),
        checkpoints: checkpoints.clone(),
        instance,
    })?;
    let proofs = Proofs {
        flags,
        ledger,
        gate,
        broker,
        admission,
        around,
    };
    let driver = Driver::new(node, duty.clone(), checkpoints, proofs);
    Ok(Loaded {
        driver,
        inspector,
        imds,
    })
}

/// Waits while the node is detached or another release's, and has the probe say so.
async fn until_allowed(flags: &NodeFlags, duty: &DutyCell) {
    while let Err(error) = detach::check(flags).and_then(|()| Ok(owner::check(flags)?)) {
        duty.report(Event::CannotLoad(format!("{error:#}")));
        sleep(RETRY).await;
    }
}

/// Never ends if another cloud's service has the metadata address, and has the probe say so.
/// It does not ask again, since one lost answer would then let the node be taken.
async fn stop_if_address_is_taken(flags: &AgentFlags, duty: &DutyCell) {
    if let Err(error) = aws::check_address(&flags.common.aws.metadata_endpoint).await {
        duty.report(Event::CannotLoad(format!("{error:#}")));
        std::future::pending().await
    }
}

fn directory(flags: &AgentFlags, api: &Arc<Api>) -> Option<Directory> {
    let named = flags.server_directory.as_ref()?;
    Some(Directory::new(api.clone(), &named.namespace, &named.name))
}

/// A pod for which the servers' answer has changed would keep its session until the renewal, so it is
/// asked about at each change of the directory. The last of those is when all servers agree.
fn follow_servers(
    directory: &Directory,
    period: Duration,
    known: KnownReplicas,
    roster: Arc<Roster>,
) {
    directory.follow(period, move |listed| {
        let before = known.send_replace(listed.clone());
        if before == listed {
            return;
        }
        let is_withdrawn = |namespace: &String| {
            listed
                .values()
                .any(|replica| replica.withdrawn.contains(namespace))
        };
        let has_new_default = default_roles(&before) != default_roles(&listed);
        let doubtful = roster.select(|pod| {
            is_withdrawn(&pod.namespace)
                || has_new_default && !pod.annotations.contains_key(&roster.policy.role_key)
        });
        doubtful
            .iter()
            .flat_map(|entry| entry.leases())
            .for_each(Lease::confirm);
    });
}

fn default_roles(replicas: &Replicas) -> BTreeSet<&String> {
    replicas
        .values()
        .flat_map(|replica| &replica.default_role)
        .collect()
}
