//! The part of the agent that needs no kernel: what it knows, what it decides, and what it stores.
//!
//! The simulation runs this as it is.

use std::sync::Arc;

use anyhow::Result;

use super::checkpoint::{self, Checkpoints};
use crate::{
    aws::{InstanceOptions, MetadataService},
    broker::{
        Broker, Cache, ContainerNames, FailureEvents, Fetch, Lease, PodResolver, Records, Roster,
        RuleKeeper, RuleKeeperParts, StaticPods,
    },
    cluster::{Api, Events, Watch},
    formats::checkpoint::Checkpoint,
    identity::{Callers, Kubelet, runtime::Runtime},
    model::Source,
    policy::{Platform, Policy},
    replicas::KnownReplicas,
    settings::{AgentFlags, on_node},
    support::background::Threads,
};

/// All that a core reaches beyond itself.
#[derive(Clone)]
pub struct Surroundings {
    pub api: Arc<Api>,
    /// Where sessions come from.
    pub source: Arc<dyn Source>,
    pub callers: Arc<Callers>,
    pub runtime: Arc<Runtime>,
    pub metadata: Arc<MetadataService>,
    pub instance: Arc<InstanceOptions>,
    pub replicas: KnownReplicas,
    pub threads: Threads,
}

/// It follows the cluster from its start, and stores nothing until its agent is on duty.
pub struct Core {
    pub broker: Arc<Broker>,
    pub rules: Arc<RuleKeeper>,
    pub watches: Vec<Arc<Watch>>,
    pub checkpoints: Arc<Checkpoints>,
    /// The checkpoint's sessions. Keep them until their pods can be decided about.
    pub restored_sessions: Vec<Lease>,
}

impl Core {
    /// Goes on from the `checkpoint`, and waits for nothing outside the process.
    pub async fn start(
        flags: &AgentFlags,
        policy: Policy,
        mut checkpoint: Checkpoint,
        around: &Surroundings,
    ) -> Result<Self> {
        let Surroundings { api, threads, .. } = around;
        let node = flags.node()?;
        let period = flags.common.api.watch_period;

        let fetch = Fetch::Ahead {
            spread: flags.startup_spread,
        };
        let cache = Cache::new(around.source.clone());
        let roster = Roster::start(policy, cache, fetch, &threads.roster);
        let restored = checkpoint::restore(&mut checkpoint, &roster).await;

        let static_pods = StaticPods::new(
            around.runtime.clone(),
            Kubelet {
                folder: on_node(&flags.kubelet_dir),
                log_folders: flags.pod_logs.clone(),
            },
            node.into(),
            around.callers.clone(),
            roster.clone(),
        );
        let resolver = PodResolver::start(
            roster.clone(),
            api.clone(),
            node,
            period,
            static_pods,
            threads.clone(),
        );
        let parts = RuleKeeperParts {
            roster: roster.clone(),
            pods: resolver.pods.clone(),
            namespaces: resolver.namespaces.clone(),
            events: Events::new(api.clone(), node.into()),
            instance: flags.on_node.instance.clone(),
            other_sources: flags.common.rule_sources,
        };
        let rules = RuleKeeper::start(parts, api, period, &threads.rules);

        let mut watches = vec![resolver.pods.clone(), resolver.namespaces.clone()];
        watches.extend(rules.watch());
        let add_on_namespaces = flags.platform_with_web_identity().map(Platform::namespaces);
        for namespace in add_on_namespaces.into_iter().flatten() {
            watches.push(roster.follow_service_accounts(api, Some(namespace), period));
        }

        let broker = Broker::new(
            resolver,
            ContainerNames::start(around.runtime.clone(), roster),
            Records::new(flags.imds.pod_rate),
            FailureEvents::new(api.clone(), node, flags.common.dialect.event_reasons()),
        );
        let checkpoints = Checkpoints::new(
            flags.on_node.run_dir(),
            broker.clone(),
            watches.clone(),
            around,
        )?;
        checkpoints.resume_records(&mut checkpoint);
        Ok(Self {
            broker,
            rules,
            watches,
            checkpoints,
            restored_sessions: restored.sessions,
        })
    }
}
