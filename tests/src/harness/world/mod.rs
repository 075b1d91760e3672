//! What is inside the seal: AWS, a control plane, and a cluster or the lighter rig.

pub mod agent;
pub mod api;
pub mod cluster;
mod control_plane;
pub mod fault_proxy;
pub mod holdings;
mod kubelet;
pub mod nested;
pub mod node;
pub mod old_agent;
pub mod pod;
pub mod rig;
pub mod sandbox;
pub mod shared_api;
pub mod webhook;

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;

use self::{api::Api, control_plane::ControlPlane, fault_proxy::FaultProxy};
use crate::{
    aws::{self, Aws, Metadata, Sts},
    pki::Authority,
    process::{Daemon, sh},
    seal,
};

/// The first node.
pub const NODE: &str = "node1";
/// The control plane's address, which a lone node and the rig share.
pub const NODE_IP: &str = "192.0.2.10";
/// The `kubernetes` Service. The fault proxy answers there.
const SERVICE_IP: &str = "198.18.0.1";

/// Files that last for one job.
pub const FILES: &str = "/run/world";
/// The certificate of the job's authority.
pub const CA: &str = "/run/world/ca.pem";
/// An administrator's, straight to the API server.
pub const KUBECONFIG: &str = "/run/world/kubeconfig";
/// The same, through the fault proxy.
pub const PROXIED_KUBECONFIG: &str = "/run/world/proxied-kubeconfig";

/// What every scenario has.
pub struct World {
    pub sts: Arc<Sts>,
    pub metadata: Arc<Metadata>,
    pub api: Api,
    pub proxy: Arc<FaultProxy>,
    pub authority: Authority,
    pub control_plane: Mutex<ControlPlane>,
}

impl World {
    fn start(api_flags: &'static str) -> Result<Self> {
        let authority = Authority::new()?;
        fs::create_dir_all(pod::SOCKETS)?;
        write("ca.pem", authority.certificate())?;
        rustix::system::sethostname(NODE.as_bytes())?;
        let Aws { sts, metadata } = Aws::start(&authority)?;
        sh(&format!("ip address add {SERVICE_IP} dev lo"))?;
        let pair = authority.issue(&[NODE_IP, SERVICE_IP])?;
        let proxy = FaultProxy::start(format!("{SERVICE_IP}:443").parse()?, pair.acceptor()?)?;
        let (control_plane, api) = ControlPlane::start(&pair, api_flags)?;
        Ok(Self {
            sts,
            metadata,
            api,
            proxy,
            authority,
            control_plane: control_plane.into(),
        })
    }
}

/// Writes a file for this job, and returns its path.
pub fn write(name: &str, content: impl ToString) -> Result<String> {
    let path = PathBuf::from(FILES).join(name);
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    // Some readers watch their folder, and must not see half a file.
    let unfinished = format!("{FILES}/unfinished-{}", fastrand::u64(..));
    fs::write(&unfinished, content.to_string())?;
    fs::rename(unfinished, &path)?;
    Ok(path.display().to_string())
}

/// The same for a shell script.
pub fn write_script(name: &str, script: &str) -> Result<String> {
    let file = write(name, format!("#!/bin/sh\n{script}\n"))?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o755))?;
    Ok(file)
}

/// The file that a daemon of this name writes to.
pub fn log_of(name: &str) -> PathBuf {
    seal::logs().join(format!("{name}.log"))
}

/// Starts a process that logs under this name.
pub fn daemon(name: &str, command: &mut Command) -> Result<Daemon> {
    Daemon::start(command, &log_of(name))
}

/// Makes the regional endpoint's name lead to the fake.
pub fn resolve_sts() -> Result<()> {
    let hosts = write("hosts", format!("{} {}\n", aws::HOST, aws::STS_NAME))?;
    sh(&format!("mount --bind {hosts} /etc/hosts")).map(drop)
}
