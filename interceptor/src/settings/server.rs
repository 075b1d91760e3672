//! The server's flags.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;

use super::{
    CommonFlags,
    shared::{SERVER_TOKEN, listen_address},
};

#[derive(Args, Clone)]
pub struct ServerFlags {
    /// Where to listen for agents
    #[arg(long, value_name = "ADDRESS", default_value = ":9610", value_parser = listen_address)]
    pub listen: SocketAddr,
    /// The address at which agents reach this replica
    #[arg(
        long,
        value_name = "ADDRESS",
        env = "POD_IP",
        required_unless_present = "check_config"
    )]
    pub advertise: Option<IpAddr>,
    /// The UID of this replica's pod, which names its entry in the directory
    #[arg(
        long,
        value_name = "UID",
        env = "POD_UID",
        required_unless_present = "check_config"
    )]
    pub instance: Option<String>,
    /// The ConfigMap in which replicas list themselves, as NAMESPACE/NAME
    #[arg(
        long,
        value_name = "CONFIGMAP",
        default_value = "kube-system/interceptor-server"
    )]
    pub server_directory: Namespaced,
    /// The only service account that is answered, as NAMESPACE/NAME
    #[arg(
        long,
        value_name = "ACCOUNT",
        default_value = "kube-system/interceptor"
    )]
    pub agent_service_account: Namespaced,
    /// The projected token that proves this replica to the others
    #[arg(long, value_name = "FILE", default_value = SERVER_TOKEN)]
    pub peer_token: PathBuf,
    /// Serve this PEM certificate instead of making one; it is reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// How often to make a new certificate
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = humantime::parse_duration)]
    pub rotate_every: Duration,
    /// Serve the eks.amazonaws.com/role-arn of a pod's service account, by AssumeRoleWithWebIdentity
    #[arg(long)]
    pub web_identity: bool,
    /// A private folder for the admin socket
    #[arg(
        long,
        value_name = "FOLDER",
        env = "INTERCEPTOR_RUN_DIR",
        default_value = "/run/interceptor"
    )]
    pub run_dir: PathBuf,
    #[command(flatten)]
    pub common: CommonFlags,
}

/// An object, given as `NAMESPACE/NAME`.
#[derive(Clone)]
pub struct Namespaced {
    pub namespace: String,
    pub name: String,
}

impl std::str::FromStr for Namespaced {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text
            .trim()
            .split_once('/')
            .filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
        let (namespace, name) = parts.context("it must be NAMESPACE/NAME")?;
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}
