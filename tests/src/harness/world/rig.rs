//! A node without a kubelet. Its pods are a cgroup, a network namespace and a probe.

use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    NODE, World,
    api::{items, text},
    cluster::NODE_PATH,
    daemon,
    pod::{Pod, Spec},
};
use crate::{
    process::{Daemon, sh},
    seal, stage,
};

/// No controller makes service accounts here, and with no RBAC to set up the API server starts sooner.
pub const LEAN_API: &str = "--disable-admission-plugins=ServiceAccount --authorization-mode=AlwaysAllow --enable-priority-and-fairness=false";

/// Scenarios start the agent on it themselves.
pub struct Rig {
    world: World,
    /// Below the cgroup root.
    pub kubepods: &'static str,
}

/// Its probe ends when it is dropped.
pub struct RigPod {
    pod: Pod,
    probe: Option<Daemon>,
    /// The container's own.
    pub cgroup: PathBuf,
}

/// A program that follows these words runs in `cgroup`, which is made if need be.
pub fn in_cgroup(cgroup: &Path) -> Result<Command> {
    fs::create_dir_all(cgroup)?;
    let mut command = Command::new("sh");
    command
        .args(["-ec", r#"echo 0 > "$0/cgroup.procs"; exec "$@""#])
        .arg(cgroup);
    Ok(command)
}

/// A random one, as runtimes make them.
pub fn container_id() -> String {
    (0..64).map(|_| fastrand::digit(16)).collect()
}

impl Rig {
    /// It has the namespace `shop`, which allows every role.
    pub fn start() -> Result<Self> {
        let world = World::start(LEAN_API)?;
        world.api.namespace("shop", &["*"])?;
        fs::create_dir_all(seal::cgroup_root().join("kubepods"))?;
        Ok(Self {
            world,
            kubepods: "kubepods",
        })
    }

    /// Creates the pod, and starts its probe where a kubelet would.
    pub fn run(&self, spec: Spec) -> Result<RigPod> {
        self.run_as(&spec, spec.create(&self.api)?)
    }

    /// The same outside any container, so that the agent never opens a listener ahead of the first call.
    pub fn run_unexpected(&self, spec: Spec) -> Result<RigPod> {
        let pod = spec.create(&self.api)?;
        let cgroup = format!("{}/besteffort/pod{}", self.kubepods, pod.uid);
        self.run_in(&cgroup, &spec, pod)
    }

    /// Starts a probe for `pod`, which the API server need not know.
    pub fn run_as(&self, spec: &Spec, pod: Pod) -> Result<RigPod> {
        let cgroup = format!(
            "{}/besteffort/pod{}/{}",
            self.kubepods,
            pod.uid,
            container_id()
        );
        self.run_in(&cgroup, spec, pod)
    }

    /// The same in any cgroup.
    pub fn run_in(&self, cgroup: &str, spec: &Spec, pod: Pod) -> Result<RigPod> {
        let cgroup = seal::cgroup_root().join(cgroup);
        let mut command = in_cgroup(&cgroup)?;
        if spec.manifest["spec"]["hostNetwork"] != true {
            command.args([
                "unshare",
                "--net",
                "sh",
                "-ec",
                r#"ip link set lo up; exec "$@""#,
                "sh",
            ]);
        }
        command
            .arg(stage::built("probe"))
            .env("PROBE", stage::built("probe"));
        command.args(
            items(&spec.manifest["spec"]["containers"][0]["command"])[1..]
                .iter()
                .map(text),
        );
        let probe = Some(daemon("pods", &mut command)?);
        Ok(RigPod {
            pod: pod.running()?,
            probe,
            cgroup,
        })
    }

    /// Gives a pod a link to the node and the `number`th address, as a CNI plugin would.
    pub fn wire(&self, pod: &RigPod, number: u8) -> Result<()> {
        let id = pod.id();
        let v4 = format!("198.51.100.{number}");
        let v6 = format!("2001:db8:1::{number}");
        sh(&format!(
            "ip -batch - <<END
                link add veth{id} type veth peer name eth0 netns {id}
                address add 169.254.1.1 dev veth{id}
                address add fe80::1/64 dev veth{id} nodad
                link set veth{id} up
                route replace {v4} dev veth{id}
                route replace {v6} dev veth{id}\nEND
            nsenter --target {id} --net ip -batch - <<END
                address add {v4} dev eth0
                address add {v6} dev eth0 nodad
                link set eth0 up
                route add default via 169.254.1.1 dev eth0 onlink
                route add default via fe80::1 dev eth0\nEND"
        ))?;
        // A pod that the API server was not told of has no status.
        let _ = self.api.patch(
            &format!("{}/status", pod.path),
            json!({"status": {"phase": "Running", "podIP": v4, "podIPs": [{"ip": v4}]}}),
        );
        Ok(())
    }

    /// Creates the Node's object, which only a takeover needs.
    pub fn add_node(&self) -> Result<Value> {
        self.api
            .create("/api/v1/nodes", json!({"metadata": {"name": NODE}}))
    }

    /// Sets the Node's label `take`, or with `None` takes it off.
    pub fn label_node(&self, value: Option<&str>) -> Result<Value> {
        self.api
            .patch(NODE_PATH, json!({"metadata": {"labels": {"take": value}}}))
    }

    /// Deletes its object, and ends it.
    pub fn remove(&self, pod: RigPod) -> Result<()> {
        self.api
            .delete(&format!("{}?gracePeriodSeconds=0", pod.path))?;
        pod.end()
    }
}

impl RigPod {
    /// Its probe's process ID.
    pub fn id(&self) -> u32 {
        self.probe.as_ref().map_or(0, Daemon::id)
    }

    /// Ends its process and removes its pod's cgroup.
    pub fn end(mut self) -> Result<()> {
        // Its inode would count as a leak in the soak's slab figure.
        let _ = fs::remove_file(&self.pod.socket);
        self.probe = None;
        seal::remove_cgroup(self.cgroup.parent().unwrap_or(&self.cgroup))
    }
}

impl Deref for Rig {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Deref for RigPod {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}
