//! The flags that say which cluster, nodes and namespaces a command is for. They are spelt as kubectl's.

use std::{collections::HashSet, env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use kube::{Client, config::KubeConfigOptions};

use super::{
    daemons::{Daemon, Way},
    output::Output,
};
use crate::{
    cluster::kubeconfig,
    support::admin::{self, RunDir},
};

// For a command about workloads. These are no doc comments, which clap would show in place of the command's own.
#[derive(clap::Args)]
pub struct Reach {
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    pub place: Place,
}

#[derive(clap::Args)]
pub struct Scope {
    /// Only this namespace
    #[arg(short, long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub namespace: Option<String>,
    /// Every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
}

// For a command about the daemons themselves.
#[derive(clap::Args)]
pub struct Fleet {
    /// Only the release in this namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Only the nodes with these labels, as in pool=web,zone!=a
    #[arg(short = 'l', long, value_name = "LABELS", conflicts_with = "node")]
    selector: Option<String>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct Place {
    /// Only this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// Where the node's admin socket is; it is used when no kubeconfig is named
    #[arg(
        long,
        value_name = "FOLDER",
        env = "INTERCEPTOR_RUN_DIR",
        default_value = "/run/interceptor",
        hide_short_help = true
    )]
    run_dir: PathBuf,
}

#[derive(clap::Args)]
pub struct ClusterFlags {
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Act as this user, or as system:serviceaccount:NAMESPACE:NAME
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// Act in this group too
    #[arg(
        long,
        value_name = "GROUP",
        requires = "as_user",
        hide_short_help = true
    )]
    as_group: Vec<String>,
}

impl ClusterFlags {
    /// Whether any of them is given.
    pub fn is_named(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some() || self.as_user.is_some()
    }

    /// Nothing is sent yet.
    pub async fn client(&self) -> Result<Client> {
        let file = kubeconfig::read(self.kubeconfig.as_deref());
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let file = file.context("there is no agent on this machine, and no usable kubeconfig")?;
        let mut config = kube::Config::from_custom_kubeconfig(file, &options).await?;
        config.connect_timeout = Some(admin::TIMEOUT);
        config.default_retry = false;
        if self.as_user.is_some() {
            config.auth_info.impersonate.clone_from(&self.as_user);
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        Ok(Client::try_from(config)?)
    }
}

impl Place {
    /// By the node's socket if there is one and no kubeconfig is named, and else by the cluster.
    pub async fn way(&self) -> Result<Way> {
        let named = self.cluster.is_named() || env::var_os("KUBECONFIG").is_some();
        let as_plugin = env::args_os()
            .next()
            .is_some_and(|program| program.to_string_lossy().ends_with("kubectl-interceptor"));
        if named || as_plugin || !self.run_dir.exists() {
            return Ok(Way::Cluster(self.cluster.client().await?));
        }
        Ok(Way::Socket(RunDir(self.run_dir.clone())))
    }
}

/// The daemons that the flags of a [`Fleet`] choose.
pub struct Chosen<'a> {
    pub way: Way,
    /// One for each node, and at least one.
    pub agents: Vec<Daemon>,
    fleet: &'a Fleet,
}

impl Fleet {
    /// Fails if they choose no agent.
    pub async fn choose(&self) -> Result<Chosen<'_>> {
        let way = self.place.way().await?;
        ensure!(
            matches!(way, Way::Cluster(_)) || self.namespace.is_none() && self.selector.is_none(),
            "-n and -l choose among a cluster's agents: name a kubeconfig"
        );
        let mut agents = way.agents(self.place.node.as_deref()).await?;
        if let Some(namespace) = &self.namespace {
            agents.retain(|agent| self.is_of_release(agent));
            ensure!(
                !agents.is_empty(),
                "no Interceptor agent runs in the namespace {namespace}: for this command, -n names the release's"
            );
        }
        if let Some(selector) = &self.selector {
            let nodes: HashSet<_> = way.nodes(Some(selector)).await?.into_iter().collect();
            agents.retain(|agent| nodes.contains(agent.node()));
            ensure!(
                !agents.is_empty(),
                "no Interceptor agent runs on a node with {selector}"
            );
        }
        Ok(Chosen {
            way,
            agents,
            fleet: self,
        })
    }

    fn is_of_release(&self, daemon: &Daemon) -> bool {
        self.namespace.is_none() || daemon.namespace() == self.namespace.as_deref()
    }
}

impl Chosen<'_> {
    /// Whether no node is left out.
    pub fn has_every_node(&self) -> bool {
        self.fleet.place.node.is_none() && self.fleet.selector.is_none()
    }

    /// Those of the release, on whichever node.
    pub async fn servers(&self) -> Result<Vec<Daemon>> {
        let mut servers = self.way.servers().await?;
        servers.retain(|server| self.fleet.is_of_release(server));
        Ok(servers)
    }

    /// The daemons beside [`Self::agents`] that may not be ready: a node's second agent, and the servers.
    pub async fn unready_beside(&self) -> Result<Vec<Daemon>> {
        let nodes: HashSet<_> = self.agents.iter().map(Daemon::node).collect();
        let mut seen = HashSet::new();
        let mut others = self
            .way
            .every_agent(self.fleet.place.node.as_deref())
            .await?;
        others
            .retain(|agent| nodes.contains(agent.node()) && !seen.insert(agent.node().to_owned()));
        if self.has_every_node() {
            others.extend(self.servers().await?);
        }
        others.retain(Daemon::may_be_unready);
        Ok(others)
    }
}
