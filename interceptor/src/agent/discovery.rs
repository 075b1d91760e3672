//! What the settings leave to the real metadata service: the node's account, its role and its region.
//! Off EC2, STS names the account, or else the server does.
//!
//! The guard needs none of it, so the agent is built first, and gives roles once this has answered.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{sync::SetOnce, time::sleep};
use tracing::warn;

use super::supervisor;
use crate::{
    aws::{MetadataService, REDISCOVERY, Sts, sts_capacity},
    broker::Roster,
    cluster::Api,
    formats::readiness::Outstanding,
    model::{Base, Failure, Request, Session, Source},
    policy::{AccessRule, Discovered, Policy},
    replicas::{KnownReplicas, ServerClient},
    settings::AgentFlags,
    startup::{self, PROFILE_PERIOD},
};

const RETRY: Duration = Duration::from_secs(1);
/// How long a new agent waits for an answer, before it goes by what the last one found.
const PATIENCE: Duration = Duration::from_secs(3);

/// Asks the real metadata service for what the policy and STS still need.
pub struct Discovery {
    /// It gives no role yet.
    pub policy: Policy,
    /// The server if there is one, and else STS.
    pub source: Arc<dyn Source>,
    flags: Arc<AgentFlags>,
    metadata: Arc<MetadataService>,
    api: Arc<Api>,
    replicas: KnownReplicas,
    awaited: Arc<AwaitedSts>,
    obstacle: Mutex<Option<String>>,
}

impl Discovery {
    pub fn new(
        flags: Arc<AgentFlags>,
        metadata: Arc<MetadataService>,
        api: Arc<Api>,
        replicas: &KnownReplicas,
    ) -> Result<Self> {
        let mut policy = Policy {
            delegate: flags.server_directory.is_some(),
            web_identity: flags.platform_with_web_identity().is_some(),
            ..startup::policy(&flags.common)?
        };
        let for_all = AccessRule::metadata_for_all(flags.imds.allow_list());
        policy.flag_rules.push(for_all);
        let awaited = Arc::new(AwaitedSts {
            sts: SetOnce::new(),
            capacity: sts_capacity(flags.common.aws.sts_rate),
        });
        let source: Arc<dyn Source> = match super::directory(&flags, &api) {
            Some(directory) => ServerClient::new(directory, replicas.clone(), &flags)?,
            None => awaited.clone(),
        };
        Ok(Self {
            policy,
            source,
            flags,
            metadata,
            api,
            replicas: replicas.clone(),
            awaited,
            obstacle: Mutex::default(),
        })
    }

    /// Asks once. If that works, so does the source.
    pub async fn attempt(&self) -> Result<Discovered> {
        let common = &self.flags.common;
        // After a crash, pods' calls are waiting.
        let has_crashed = supervisor::crashes().is_some_and(|crashes| crashes > 0);
        let patience = if has_crashed { REDISCOVERY } else { PATIENCE };
        if self.policy.delegate {
            self.metadata
                .learn_account(self.account(), patience)
                .await?;
            return startup::discover(&common.policy, &self.metadata, REDISCOVERY).await;
        }
        let (sts, discovered) =
            startup::reach_sts(common, &self.metadata, self.api.clone(), patience).await?;
        let _first_counts = self.awaited.sts.set(sts);
        Ok(discovered)
    }

    /// Off EC2: that of the credentials which assume roles.
    async fn account(&self) -> Result<Base> {
        if !self.policy.delegate {
            return self.awaited.sts.wait().await.account().await;
        }
        let listed = || {
            self.replicas
                .borrow()
                .values()
                .find_map(|replica| replica.account.clone())
        };
        if listed().is_none() {
            // This reads the directory.
            self.source.clone().principal().await?;
        }
        Ok(listed()
            .context("no server is listed that runs off EC2")?
            .parse()?)
    }

    /// Asks until it works, and completes the roster's policy.
    pub async fn complete(&self, roster: &Roster) {
        loop {
            let why = match self.attempt().await {
                Ok(discovered) => break roster.on_discovery(discovered).await,
                Err(error) => format!("{error:#}"),
            };
            if self.obstacle.lock().replace(why.clone()).as_ref() != Some(&why) {
                warn!(why, "no role is given yet");
            }
            sleep(RETRY).await;
        }
        self.obstacle.lock().take();
    }

    /// Corrects the roster's policy: the last agent's answers may have stood in, or the instance has another profile.
    pub async fn confirm(&self, roster: &Roster) {
        let flags = &self.flags.common.policy;
        // An instance never moves to another account.
        if !flags.discover_default_role && !self.metadata.is_made_up() {
            return;
        }
        let ask = async {
            self.metadata
                .learn_account(self.account(), PATIENCE)
                .await?;
            startup::discover(flags, &self.metadata, PATIENCE).await
        };
        match ask.await {
            Ok(discovered) => roster.on_discovery(discovered).await,
            Err(error) => warn!("the base and the default role stay as they were: {error:#}"),
        }
    }

    /// Confirms the policy for ever.
    pub async fn follow(&self, roster: &Roster) {
        loop {
            sleep(PROFILE_PERIOD).await;
            self.confirm(roster).await;
        }
    }

    /// Why the last attempt failed.
    pub fn outstanding(&self) -> Outstanding {
        let obstacle = self.obstacle.lock().clone();
        let key = if self.metadata.is_made_up() {
            "credentials"
        } else {
            "metadata"
        };
        Outstanding::from_iter(obstacle.map(|why| (key.into(), why)))
    }
}

/// STS, once its region is known.
struct AwaitedSts {
    sts: SetOnce<Arc<Sts>>,
    capacity: usize,
}

impl Source for AwaitedSts {
    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        async move { self.sts.wait().await.clone().fetch(request).await }.boxed()
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn warning(&self) -> Option<String> {
        self.sts.get()?.warning()
    }

    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>> {
        async move { self.sts.wait().await.clone().principal().await }.boxed()
    }
}
