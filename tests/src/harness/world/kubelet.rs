//! Configures and starts one node's kubelet, containerd and CNI.

use std::{fs, ops::RangeInclusive, process::Command};

use anyhow::Result;
use serde_json::json;

use super::{FILES, daemon, pod::IMAGE, write, write_script};
use crate::{
    aws::Instance,
    process::{self, Daemon, command, eventually},
    stage,
};

/// Its files are in a folder of the node's name.
pub struct Kubelet(Instance);

impl Kubelet {
    /// Starts nothing yet.
    pub fn of(instance: &Instance) -> Self {
        Self(*instance)
    }

    /// Starts both daemons in this process's namespaces, with the usual images.
    pub fn start(&self, driver: &str) -> Result<[Daemon; 2]> {
        let containerd = self.start_containerd(driver)?;
        import(Command::new("env"), "tools")?;
        import(Command::new("env"), "interceptor")?;
        Ok([containerd, self.start_kubelet(driver)?])
    }

    /// Gives new pods the addresses that end in these numbers, and returns the file.
    pub fn write_cni(&self, numbers: RangeInclusive<u8>) -> Result<String> {
        let Instance {
            name, pod_prefix, ..
        } = self.0;
        let range = json!({
            "subnet": format!("{pod_prefix}.0/24"),
            "rangeStart": format!("{pod_prefix}.{}", numbers.start()),
            "rangeEnd": format!("{pod_prefix}.{}", numbers.end()),
        });
        let ipam =
            json!({"type": "host-local", "ranges": [[range]], "routes": [{"dst": "0.0.0.0/0"}]});
        let plugins = json!([{"type": "ptp", "ipam": ipam}]);
        write(
            &format!("{name}/cni/pods.conflist"),
            json!({"cniVersion": "0.4.0", "name": "pods", "plugins": plugins}),
        )
    }

    fn start_containerd(&self, driver: &str) -> Result<Daemon> {
        let name = self.0.name;
        self.write_cni(2..=254)?;
        let plugins = process::sh(r#"dirname "$(command -v host-local)""#)?;
        // The probes are reached by Unix sockets. No setting of the machine is looked at, or changed.
        let runsc = format!(
            "binary_name = {:?}\nrunsc_config = {{ host-uds = 'all', host-settings = 'ignore' }}",
            stage::part("gvisor/bin/runsc")
        );
        let runsc = write(&format!("{name}/runsc.toml"), runsc)?;
        let shim = gvisor_shim(name)?;
        let config = format!(
            r#"version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            disable_hugetlb_controller = true
            cni = {{ bin_dir = {plugins:?}, conf_dir = "{FILES}/{name}/cni" }}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options = {{ SystemdCgroup = {} }}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.crun]
            runtime_type = "io.containerd.runc.v2"
            options = {{ BinaryName = {:?} }}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runsc]
            runtime_type = "io.containerd.runsc.v1"
            runtime_path = "{shim}"
            options = {{ TypeUrl = "io.containerd.runsc.v1.options", ConfigPath = "{runsc}" }}"#,
            driver == "systemd",
            stage::part("crun/bin/crun"),
        );
        let config = write(&format!("{name}/containerd.toml"), config)?;
        let containerd = daemon("containerd", command("containerd --config").arg(config))?;
        eventually(30, || {
            process::run(&mut command("ctr --connect-timeout 100ms version"))
        })?;
        Ok(containerd)
    }

    fn start_kubelet(&self, driver: &str) -> Result<Daemon> {
        let Instance { name, address, .. } = self.0;
        let manifests = format!("{FILES}/{name}/manifests");
        fs::create_dir_all(&manifests)?;
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "cgroupDriver": driver,
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "staticPodPath": manifests, "volumePluginDir": format!("{FILES}/{name}/volume-plugins"),
            "maxPods": 250, "resolvConf": "", "makeIPTablesUtilChains": false,
            // The machine may have swap, a full disk and no CAP_SYS_RESOURCE.
            "failSwapOn": false, "oomScoreAdj": 0, "localStorageCapacityIsolation": false,
            "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "50Mi"},
            "featureGates": {"KubeletInUserNamespace": true, "KubeletCrashLoopBackOffMax": true},
            "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
        });
        let config = write(&format!("{name}/kubelet.json"), config)?;
        let mut kubelet = command(&format!(
            "kubelet --config={config} --kubeconfig={FILES}/{name}-kubeconfig
                --node-ip={address} --hostname-override={name}"
        ));
        daemon("kubelet", &mut kubelet)
    }
}

/// Imports an image into the runtime of the node that `on_node` runs programs on.
pub fn import(mut on_node: Command, image: &str) -> Result<()> {
    // Without this file containerd reads the archive's other index, and completes the image's name.
    let script = r#"tar --delete oci-layout < "$0" | ctr --namespace k8s.io images import -"#;
    let archive = stage::built(&format!("images/{image}.tar"));
    process::run(on_node.args(["sh", "-ec", script]).arg(archive)).map(drop)
}

/// It fails if it cannot lower its OOM score, unless it takes itself to be in a user namespace.
/// The machine may have no CAP_SYS_RESOURCE, so a private file says that it is, as the kubelet is told too.
fn gvisor_shim(node: &str) -> Result<String> {
    let map = write(&format!("{node}/uid_map"), "0 0 65536\n")?;
    let shim = stage::part("gvisor/bin/shim");
    let script = format!("mount --bind {map} /proc/$$/uid_map\nexec {shim:?} \"$@\"");
    write_script(&format!("{node}/containerd-shim-runsc-v1"), &script)
}
