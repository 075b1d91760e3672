//! One node of a cluster: in the harness's own seal, or in a seal of its own inside that.

use std::{
    fs,
    os::unix::net::{UnixListener, UnixStream},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::{
    FILES, NODE, NODE_IP,
    api::{Api, text},
    kubelet::{self, Kubelet},
    pod::{Pod, Spec},
    write, write_script,
};
use crate::{
    aws::{self, Instance},
    process::{self, Daemon, eventually, sh},
    seal::{self, Extent},
};

/// Has the script `on-node`, for people.
pub const SCRIPTS: &str = "/run/world/bin";

/// A kubelet and its runtime, running.
pub struct Node {
    pub name: &'static str,
    pub address: &'static str,
    kubelet: Kubelet,
    api: Api,
    place: Place,
}

enum Place {
    Here {
        _daemons: [Daemon; 2],
    },
    /// In the namespaces of this process.
    Apart {
        host: u32,
    },
}

impl Node {
    /// The lone node, beside the control plane.
    pub(super) fn here(api: &Api, driver: &str) -> Result<Self> {
        let kubelet = Kubelet::of(&Instance {
            address: NODE_IP,
            ..aws::INSTANCES[0]
        });
        let place = Place::Here {
            _daemons: kubelet.start(driver)?,
        };
        offer_shell(NODE, "")?;
        Ok(Self {
            name: NODE,
            address: NODE_IP,
            kubelet,
            api: api.clone(),
            place,
        })
    }

    /// The node of this number, from 1, with a network, processes, cgroups and pins of its own.
    pub(super) fn apart(api: &Api, number: usize) -> Result<Self> {
        let instance = instance(number)?;
        let logs = seal::logs().join(instance.name);
        let shared = logs.join("shared");
        fs::create_dir_all(&shared)?;
        // Its seal hides /run, so this job's files get there by way of its log folder.
        process::run(Command::new("mount").args(["--bind", FILES]).arg(shared))?;
        // It ends with this seal's processes.
        thread::spawn(move || {
            let args = ["host-node".into(), number.to_string()];
            seal::run(&args, &logs, Extent::Subtree, Duration::MAX, |_| Ok(()))
        });
        let greeting = eventually(30, || Ok(UnixStream::connect(socket(instance))?))?;
        let host = rustix::net::sockopt::socket_peercred(greeting)?
            .pid
            .as_raw_nonzero()
            .get() as u32;
        instance.connect(host)?;
        offer_shell(instance.name, &entering(host))?;
        Ok(Self {
            name: instance.name,
            address: instance.address,
            kubelet: Kubelet::of(instance),
            api: api.clone(),
            place: Place::Apart { host },
        })
    }

    /// Its place in the API.
    pub fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// A program that follows these words runs on this node.
    pub fn command(&self) -> Command {
        match self.place {
            Place::Here { .. } => Command::new("env"),
            Place::Apart { host } => process::command(&entering(host)),
        }
    }

    /// Runs a script as root on this node.
    pub fn sh(&self, script: &str) -> Result<String> {
        process::run(self.command().args(["sh", "-ec", script]))
    }

    /// Gives its runtime one of the images that `cargo xtask` has made.
    pub fn import(&self, image: &str) -> Result<()> {
        kubelet::import(self.command(), image)
    }

    /// Hands the pod to the kubelet as a file.
    pub fn run_static(&self, spec: Spec) -> Result<Pod> {
        let name = text(&spec.manifest["metadata"]["name"]);
        write(
            &format!("{}/manifests/{name}.json", self.name),
            &spec.manifest,
        )?;
        spec.known_as("").running()
    }

    /// Leaves new pods only `count` addresses, so that they must reuse them.
    pub fn limit_addresses(&self, count: u8) -> Result<()> {
        let file = self.kubelet.write_cni(200..=199 + count)?;
        // containerd reads its CNI folder again when a file there is written to, but not when one is replaced.
        sh(&format!("echo >> {file}; sleep 1")).map(drop)
    }

    /// Sets one of its labels, or removes it.
    pub fn label(&self, key: &str, value: Option<&str>) -> Result<()> {
        self.api
            .patch(&self.path(), json!({"metadata": {"labels": {key: value}}}))
            .map(drop)
    }
}

/// What runs inside the seal of a node that is apart. It never returns.
pub fn host(number: usize) -> Result<()> {
    let instance = instance(number)?;
    fs::create_dir(FILES)?;
    process::run(
        Command::new("mount")
            .arg("--bind")
            .arg(seal::logs().join("shared"))
            .arg(FILES),
    )?;
    rustix::system::sethostname(instance.name.as_bytes())?;
    let _greeting = UnixListener::bind(socket(instance))?;
    eventually(30, || process::has(sh("ip route")?, &["default"]))?;
    let _daemons = Kubelet::of(instance).start("cgroupfs")?;
    loop {
        thread::park();
    }
}

fn instance(number: usize) -> Result<&'static Instance> {
    let most = aws::INSTANCES.len();
    aws::INSTANCES
        .get(number - 1)
        .with_context(|| format!("there is room for {most} nodes"))
}

/// Whoever connects to it learns the ID of the node's process.
fn socket(instance: &Instance) -> String {
    format!("{FILES}/{}.sock", instance.name)
}

fn entering(host: u32) -> String {
    format!("nsenter --target {host} --mount --net --pid --uts --wd")
}

/// Makes `on-node NAME COMMAND` work.
fn offer_shell(name: &str, entering: &str) -> Result<()> {
    let scripts = [
        (
            "on-node",
            format!(r#"node=$1; shift; exec "{SCRIPTS}/on-$node" "$@""#),
        ),
        (
            &format!("on-{name}"),
            format!(r#"exec env -u KUBECONFIG {entering} "$@""#),
        ),
    ];
    for (name, script) in scripts {
        write_script(&format!("bin/{name}"), &script)?;
    }
    Ok(())
}
