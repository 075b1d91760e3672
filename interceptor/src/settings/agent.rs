//! The agent's flags.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use regex_lite::Regex;

use super::{
    CommonFlags, Namespaced,
    shared::{SERVER_TOKEN, listen_address, not_empty, within},
};
use crate::{
    formats::server::SERVER_NAME,
    model::is_label_key,
    policy::{AllowList, NodeSecret, Platform},
    support::admin::RunDir,
};

/// Where containerd, CRI-O, k3s and cri-dockerd listen.
const RUNTIME_SOCKETS: [&str; 4] = [
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/cri-dockerd.sock",
];
/// The node's own files, as a pod with `hostPID` sees them.
const NODE_ROOT: &str = "/proc/1/root";

/// Where the agent finds a file of the node's.
pub fn on_node(path: &str) -> PathBuf {
    // `/var/run` is a link to `/run`, which would lead back into the agent's own files.
    format!("{NODE_ROOT}/{}", path.replacen("/var/run/", "/run/", 1)).into()
}

/// Where init systems and node images keep the host's own processes.
const HOST_CGROUPS: [&str; 13] = [
    "/",
    "/init",
    "/init.scope",
    "/system/*",
    "/system.slice/*",
    // With mismatched cgroup drivers, containers land below their runtime.
    "/system.slice/containerd.service",
    "/user.slice/*",
    "/runtime.slice/*",
    "/podruntime/*",
    "/podruntime.slice/*",
    "/kubelet.slice/kubelet.service",
    // Bottlerocket's host containers.
    "/default/admin/*",
    "/default/control/*",
];

#[derive(Args, Clone)]
pub struct AgentFlags {
    /// The name of this node
    #[arg(
        long,
        value_name = "NAME",
        env = "NODE_NAME",
        required_unless_present = "check_config"
    )]
    pub node: Option<String>,
    /// The node's address, for /healthz
    #[arg(long, value_name = "ADDRESS", env = "HOST_IP")]
    pub host_ip: Option<String>,
    /// The loopback port that calls are redirected to, inside each pod
    #[arg(long, value_name = "PORT", default_value = "61169", value_parser = clap::value_parser!(u16).range(1..))]
    pub listener_port: u16,
    /// The kubelet's cgroup for pods, such as /kubepods.slice [default: found by itself]
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    pub kubepods: Option<String>,
    /// More cgroups of the host, which may reach the real service: PATH, or PATH/* with all below it
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    pub host_cgroup: Vec<String>,
    /// The container runtime's socket on the node, which proves static pods and names containers [default: the usual places]
    #[arg(long, value_name = "FILE", value_parser = not_empty)]
    pub runtime_socket: Option<String>,
    /// The kubelet's own folder on the node, for its sockets and its pods' service accounts
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/kubelet", value_parser = not_empty)]
    pub kubelet_dir: String,
    /// How the guard is attached to the interfaces that lead out of the node
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    pub uplink_guard: Attachment,
    /// How the wire, which serves sandboxes and nested containers, is attached to their pods
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    pub wire: Attachment,
    /// The kubelet's log folders, which name static pods if the runtime cannot be asked
    #[arg(long, value_name = "FOLDER", default_value = "/var/log/pods")]
    pub pod_logs: PathBuf,
    /// Only record who calls the real service: redirect nothing, and drop nothing
    #[arg(long)]
    pub audit: bool,
    /// Stand by until the node has this label, set to true, and every role there is proven; force skips the proof
    #[arg(long, value_name = "KEY", value_parser = not_empty)]
    pub takeover_label: Option<String>,
    /// The previous tool's metrics or health address, served once there is no --takeover-label
    #[arg(long, value_name = "ADDRESS", value_parser = listen_address)]
    pub inherited_address: Vec<SocketAddr>,
    /// A taint to remove from this node once the agent is ready
    #[arg(long, value_name = "KEY")]
    pub startup_taint: Option<String>,
    /// After a start with no checkpoint, spread the fetches for running pods over this long
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    pub startup_spread: Duration,
    /// Serve from a child process, and start it again at once if it crashes or hangs
    #[arg(long, default_value = "true")]
    pub supervise: bool,
    /// How long that process may be silent before it counts as hung
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = hang_timeout)]
    pub hang_timeout: Duration,
    /// Get sessions from the servers in this ConfigMap, as NAMESPACE/NAME, and never from STS
    #[arg(long, value_name = "CONFIGMAP")]
    pub server_directory: Option<Namespaced>,
    /// The servers have --web-identity, so --platform passes over an add-on whose service account names a role
    #[arg(long, env = "INTERCEPTOR_WEB_IDENTITY")]
    pub web_identity: bool,
    /// The projected token that proves this node to the server
    #[arg(
        long,
        value_name = "FILE",
        default_value = SERVER_TOKEN
    )]
    pub server_token: PathBuf,
    /// Verify servers against this CA, instead of against the certificates in the directory
    #[arg(long, value_name = "FILE")]
    pub server_ca: Option<PathBuf>,
    /// The name in the servers' certificates, for --server-ca
    #[arg(long, value_name = "NAME", default_value = SERVER_NAME)]
    pub server_name: String,
    #[command(flatten)]
    pub on_node: NodeFlags,
    #[command(flatten)]
    pub common: CommonFlags,
    #[command(flatten, next_help_heading = "Metadata")]
    pub imds: ImdsFlags,
}

/// How a program is attached to an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Attachment {
    /// With tcx from Linux 6.6, and as a tc filter before
    Auto,
    /// As a tc filter
    Filter,
    /// Not at all
    Off,
}

/// What `security-credentials/` calls the pod's role.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum RoleListing {
    /// Its name, without a path
    Name,
    /// Its ARN without the base ARN
    Relative,
    /// The pod's annotation
    Annotation,
}

/// Where the agent's state is, for it and for the commands that run beside it.
#[derive(Args, Clone)]
pub struct NodeFlags {
    /// A root-only folder on the node's tmpfs, for the lock, the sockets and the checkpoint
    #[arg(
        long,
        value_name = "FOLDER",
        env = "INTERCEPTOR_RUN_DIR",
        default_value = "/run/interceptor"
    )]
    pub run_dir: PathBuf,
    /// A root-only folder on the node's disk, for the record of keys and the inventory
    #[arg(long, value_name = "FOLDER", env = "INTERCEPTOR_RECORD_DIR", default_value = "/var/lib/interceptor", value_parser = not_empty)]
    pub record_dir: String,
    /// Tells this agent from another on the node; the same across a container's restarts
    #[arg(long, value_name = "NAME", env = "POD_UID", default_value = "agent")]
    pub instance: String,
    /// The release that this belongs to, as the NAMESPACE/NAME of its service account
    #[arg(long, value_name = "RELEASE", env = "INTERCEPTOR_RELEASE", value_parser = not_empty)]
    pub release: Option<String>,
    /// Take the node even if it belongs to this other release
    #[arg(long, value_name = "RELEASE", env = "INTERCEPTOR_TAKE_FROM", value_parser = release)]
    pub take_from: Option<String>,
    /// The node's cgroup file system
    #[arg(
        long,
        value_name = "FOLDER",
        env = "INTERCEPTOR_CGROUP_MOUNT",
        default_value = "/sys/fs/cgroup"
    )]
    pub cgroup_mount: PathBuf,
    /// The node's eBPF file system
    #[arg(
        long,
        value_name = "FOLDER",
        env = "INTERCEPTOR_BPF_MOUNT",
        default_value = "/sys/fs/bpf"
    )]
    pub bpf_mount: PathBuf,
}

#[derive(Args, Clone)]
pub struct ImdsFlags {
    /// Refuse requests without a token [default: as the instance does]
    #[arg(
        long,
        value_name = "BOOL",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true",
        hide_possible_values = true,
        value_parser = clap::builder::BoolishValueParser::new()
    )]
    pub require_imdsv2: Option<bool>,
    /// Answer /interceptor/explain, where a container can ask why it has no credentials
    #[arg(long, default_value = "true")]
    pub pod_explain: bool,
    /// Accept the real service's tokens even while it cannot confirm them; --takeover-label implies it
    #[arg(long)]
    pub foreign_tokens: bool,
    /// What security-credentials/ calls the role
    #[arg(long, value_enum, value_name = "FORM", default_value = "name")]
    pub role_listing: RoleListing,
    /// Let pods read the built-in list of harmless metadata
    #[arg(long, default_value = "true")]
    pub harmless_metadata: bool,
    /// More metadata for pods, such as 'meta-data/tags/*'; never a secret
    #[arg(long, value_name = "GLOB")]
    pub allow_metadata: Vec<String>,
    /// The same by an expression, matched anywhere in the whole path
    #[arg(long, value_name = "REGEXP", value_parser = expression)]
    pub allow_metadata_regexp: Option<Regex>,
    /// Let every pod read this secret of the node
    #[arg(long, value_enum, value_name = "SECRET", value_delimiter = ',')]
    pub allow_node_secret: Vec<NodeSecret>,
    /// The most requests a second from one pod; it may spend four seconds' worth at once
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    pub pod_rate: NonZeroU32,
}

impl AgentFlags {
    /// Only `--check-config` may do without it.
    pub fn node(&self) -> Result<&str> {
        self.node
            .as_deref()
            .filter(|name| !name.is_empty())
            .ok_or(anyhow!("set --node to the name of this node"))
    }

    /// The built-in ones, and those of `--host-cgroup`.
    pub fn host_cgroups(&self) -> Vec<String> {
        HOST_CGROUPS
            .iter()
            .map(|&path| path.into())
            .chain(self.host_cgroup.clone())
            .collect()
    }

    /// What these flags do that their writer may not have meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.common.policy.warnings();
        if let Some(key) = self
            .takeover_label
            .as_ref()
            .filter(|key| !is_label_key(key))
        {
            warnings.push(format!(
                "no node can have the label {key:?}: give --takeover-label the key alone"
            ));
        }
        if self.uplink_guard == Attachment::Off {
            warnings.push("with --uplink-guard=off, a CNI that routes in eBPF or a packet socket can reach the real service, and nested containers outside kubepods are not served".into());
        }
        warnings
    }

    /// Where the container runtime may listen.
    pub fn runtime_sockets(&self) -> Vec<PathBuf> {
        let places = self
            .runtime_socket
            .as_deref()
            .map_or(RUNTIME_SOCKETS.into(), |socket| vec![socket]);
        places.into_iter().map(on_node).collect()
    }

    /// Where the kubelet listens.
    pub fn kubelet_sockets(&self) -> Vec<PathBuf> {
        ["pod-resources", "device-plugins"]
            .map(|folder| on_node(&self.kubelet_dir).join(folder).join("kubelet.sock"))
            .into()
    }

    /// Whether the previous tool may still be at work, or there may never have been one.
    pub fn may_stand_by(&self) -> bool {
        self.audit || self.takeover_label.is_some()
    }

    /// The label that says whether the node is to be taken over. An audit reads none.
    pub fn label(&self) -> Option<&str> {
        self.takeover_label.as_deref().filter(|_| !self.audit)
    }

    /// The platform, if its add-ons can have roles by their service accounts.
    pub fn platform_with_web_identity(&self) -> Option<Platform> {
        let has_web_identity = self.web_identity && self.server_directory.is_some();
        self.common.policy.platform.filter(|_| has_web_identity)
    }
}

impl ImdsFlags {
    /// Which of the node's metadata pods may read.
    pub fn allow_list(&self) -> AllowList {
        AllowList {
            built_in: self.harmless_metadata,
            expression: self.allow_metadata_regexp.clone(),
            ..AllowList::of(&self.allow_metadata, self.allow_node_secret.clone())
        }
    }
}

impl NodeFlags {
    /// The folder that the node's daemons share.
    pub fn run_dir(&self) -> RunDir {
        RunDir(self.run_dir.clone())
    }

    /// This process's own admin socket.
    pub fn own_socket(&self) -> PathBuf {
        self.run_dir().socket_of(&self.instance)
    }
}

fn release(text: &str) -> Result<String> {
    let Namespaced { namespace, name } = text.parse()?;
    Ok(format!("{namespace}/{name}"))
}

fn hang_timeout(text: &str) -> Result<Duration> {
    within(text, Duration::from_secs(1), Duration::from_hours(24))
}

fn expression(text: &str) -> Result<Regex> {
    not_empty(text)?;
    Ok(text.parse()?)
}

fn cgroup_path(text: &str) -> Result<String> {
    ensure!(
        text.starts_with('/') && !text.starts_with("/sys/fs/"),
        "it must begin at the cgroup root, as /system.slice does"
    );
    Ok(text.into())
}
