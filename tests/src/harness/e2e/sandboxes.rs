//! Real runtimes whose calls meet no connect hook. Each has two pods, which differ only in their roles.

use std::fs;

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::{NODE_SECRET, ROLES};
use serde_json::{Value, json};

use crate::{
    aws,
    process::{Daemon, eventually, has, sh},
    seal, stage,
    world::{
        FILES, agent,
        cluster::Cluster,
        daemon, log_of,
        pod::{IMAGE, Pod, SOCKETS, Spec, pod},
        sandbox::Place,
        write,
    },
};

const ROLE_NAMES: [&str; 2] = ["red", "blue"];
const NODE_CGROUPS: &str = "/node-cgroups";
const CURL: &str = "curl --silent --max-time 5 http://169.254.169.254";

/// Debian has no containerd shim for either sandbox, so the class runs runc and the scenario does the shim's work.
fn with_runtime_class(cluster: &Cluster, class: &str) -> Result<Vec<Pod>> {
    cluster.api.runtime_class(class, "runc")?;
    let spec = |role| {
        pod(&format!("shop/{role}"))
            .role(role)
            .with("spec.runtimeClassName", class)
    };
    cluster.run_all(ROLE_NAMES.map(spec))
}

/// The AWS CLI, on gVisor's own network stack.
pub fn gvisor() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let pods = with_runtime_class(&cluster, "gvisor")?;
    let script = format!(
        "dmesg | head -n 1
        {CURL}/latest/user-data
        {} --endpoint-url {} sts get-caller-identity",
        std::env::var("INTERCEPTOR_AWS_CLI")?,
        aws::STS
    );
    for (pod, role) in pods.iter().zip(ROLE_NAMES) {
        let place = Place::of(pod)?;
        let printed = place.run_in_gvisor(role, &script)?;
        has(
            &printed,
            &[
                "Starting gVisor",
                "not on the list",
                &format!("assumed-role/{role}/shop@default"),
            ],
        )?;
        ensure!(!printed.contains(NODE_SECRET), "{printed}");
        let explained = agent::json(&mut agent::cli(&format!("explain {}", pod.title)))?;
        assert_eq!(explained["verdict"], "fine", "{explained}");
    }
    Ok(())
}

/// A privileged pod sees them anyway, except with hybrid cgroups.
fn seeing_node_cgroups(spec: Spec) -> Spec {
    spec.privileged()
        .with(
            "spec.volumes.+",
            json!({"name": "cgroups", "hostPath": {"path": seal::cgroup_root()}}),
        )
        .with(
            "spec.containers.0.volumeMounts.+",
            json!({"name": "cgroups", "mountPath": NODE_CGROUPS}),
        )
}

fn mounting(spec: Spec, name: &str, path: &str) -> Spec {
    spec.with(
        "spec.volumes.+",
        json!({"name": name, "hostPath": {"path": path}}),
    )
    .with(
        "spec.containers.0.volumeMounts.+",
        json!({"name": name, "mountPath": path, "readOnly": true}),
    )
}

/// A Docker daemon in a privileged pod, with children on its bridge and on the pod's network.
pub fn nested() -> Result<()> {
    let cluster = Cluster::start(&["requireImdsv2=true"])?;
    let tools = sh(r#"dirname "$(dirname "$(command -v dockerd)")""#)?;
    let images = stage::built("images").display().to_string();
    let spec = |role| {
        let spec = seeing_node_cgroups(pod(&format!("shop/{role}")).role(role));
        let spec = mounting(mounting(spec, "usr", "/usr"), "lib", "/lib");
        let spec = mounting(spec, "images", &images);
        let spec = if tools == "/usr" {
            spec
        } else {
            mounting(spec, "tools", &tools)
        };
        spec.env(
            "PATH",
            &format!("/tmp:/bin:{tools}/bin:{tools}/sbin:/usr/bin:/usr/sbin"),
        )
    };
    let pods = cluster.run_all(ROLE_NAMES.map(spec))?;
    for (pod, role) in pods.iter().zip(ROLE_NAMES) {
        // With hybrid cgroups, Docker leaves its children in its own cgroup of version 2.
        let outside = format!("{NODE_CGROUPS}/docker-{role}/daemon");
        pod.sh(&format!(
            "mkdir -p {outside}
            echo 0 > {outside}/cgroup.procs
            ln -s /usr/sbin/xtables-legacy-multi /tmp/iptables
            mkdir -p /var/lib/docker /var/run
            mount -t tmpfs docker /var/lib/docker
            dockerd --storage-driver=vfs --userland-proxy=false --bip=172.17.0.1/16 --oom-score-adjust=1000 --cgroup-parent=/docker-{role} > /tmp/log 2>&1 &"
        ))?;
        eventually(60, || {
            pod.sh(&format!(
                "docker load --input {images}/tools.tar || (cat /tmp/log; false)"
            ))
        })?;
    }
    for (pod, role) in pods.iter().zip(ROLE_NAMES) {
        for network in ["bridge", "host"] {
            let child = pod.container(network);
            pod.sh(&format!(
                "docker run --detach --network={network} --volume={SOCKETS}:{SOCKETS} --entrypoint=/bin/probe {IMAGE} serve {} --first",
                child.socket
            ))?;
            let child = child.running()?;
            has(
                child.sh("grep ^0:: /proc/self/cgroup")?,
                &[&format!("0::/docker-{role}/")],
            )?;
            assert_eq!(child.first()?.role, role);
            assert_eq!(child.open_routes(), [""; 0]);
        }
        has(
            pod.container("bridge").sh("ip address")?,
            &["172.17.0.2/16"],
        )?;
    }

    let children = || {
        pods.iter()
            .map(|pod| pod.container("bridge"))
            .zip(ROLE_NAMES)
    };
    children().try_for_each(|(child, _)| child.keep_fetching(Default::default(), 5))?;
    cluster.upgrade(&["requireImdsv2=true", "image.tag=test", "clusterName=next"])?;
    children().try_for_each(|(child, role)| child.tally()?.ensure_all(role))?;
    pods.iter().try_for_each(|pod| cluster.remove(pod))?;
    agent::status_becomes(10, "wires", 0).map(drop)
}

/// A privileged pod whose first instruction leaves `kubepods`, and whose second is a fetch.
pub fn escaping(name: &str, role: &str) -> Spec {
    let spec = seeing_node_cgroups(pod(&format!("shop/{name}")).role(role)).fetching_first();
    let outside = format!("{NODE_CGROUPS}/outside");
    let escape = format!(r#"mkdir -p {outside}; echo 0 > {outside}/cgroup.procs; exec "$@""#);
    let mut command = vec![json!("sh"), json!("-ec"), json!(escape), json!("sh")];
    let probe = &spec.manifest["spec"]["containers"][0]["command"];
    command.extend(probe.as_array().into_iter().flatten().cloned());
    spec.with("spec.containers.0.command", Value::from(command))
}

/// The wire is there in time, five times of five.
pub fn first_instruction() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    for name in (0..5).map(|index| format!("early{index}")) {
        let pod = cluster.run(escaping(&name, &name))?;
        has(pod.sh("cat /proc/self/cgroup")?, &["0::/outside"])?;
        assert_eq!(pod.first()?.role, name);
    }
    assert_eq!(agent::status()?["warnings"], json!([]));
    Ok(())
}

/// A guest behind a tap, joined to the pod's interface by tc as Kata does it.
pub fn virtual_machine() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let pods = with_runtime_class(&cluster, "kata")?;
    let guests = pods
        .iter()
        .zip(ROLE_NAMES)
        .map(|(pod, role)| boot(&cluster, pod, role));
    let _guests: Vec<_> = guests.collect::<Result<_>>()?;
    for role in ROLE_NAMES {
        let console = eventually(240, || {
            let console = fs::read_to_string(log_of(role))?;
            has(&console, &["the guest is done"]).map(|()| console)
        })?;
        has(
            &console,
            &[
                &format!("fetched {role}"),
                &format!("listed {role}"),
                "not on the list",
            ],
        )?;
        ensure!(!console.contains(NODE_SECRET), "{console}");
    }
    Ok(())
}

fn boot(cluster: &Cluster, pod: &Pod, role: &str) -> Result<Daemon> {
    let address = cluster.address_of(pod)?;
    let gateway = format!(
        "{}.1",
        address.rsplit_once('.').context("it is not IPv4")?.0
    );
    let init = write(
        &format!("{role}/init"),
        format!(
            r#"#!/bin/sh
            for module in /modules/*; do insmod $module; done
            ip link set eth0 up
            ip address add {address}/24 dev eth0
            ip route add default via {gateway}
            echo "fetched $(probe fetch)"
            echo "listed $({CURL}{ROLES})"
            {CURL}/latest/user-data
            echo the guest is done
            sleep 600"#
        ),
    )?;
    let guest = stage::built("guest").display().to_string();
    let script = format!(
        r#"cd {FILES}/{role}
        for layer in $(tar -xOf {tools} manifest.json | grep -o '"Layers":\["[^"]*' | cut -d'"' -f4); do tar -xOf {tools} $layer | tar -x; done
        cp -r {guest}/modules .
        chmod +x {init}
        find . | busybox cpio -o -H newc > ../{role}.cpio
        mac=$(ip -brief link show eth0 | awk '{{print $3}}')
        ip tuntap add tap0_kata mode tap
        ip link set tap0_kata up
        tc qdisc add dev eth0 ingress
        tc qdisc add dev tap0_kata ingress
        tc filter add dev eth0 ingress protocol all u32 match u8 0 0 action mirred egress redirect dev tap0_kata
        tc filter add dev tap0_kata ingress protocol all u32 match u8 0 0 action mirred egress redirect dev eth0
        exec qemu-system-x86_64 -nographic -no-reboot -m 512 -kernel {guest}/kernel -initrd ../{role}.cpio \
            -append 'console=ttyS0 quiet panic=-1' \
            -netdev tap,id=pod,ifname=tap0_kata,script=no -device virtio-net-pci,netdev=pod,mac=$mac,romfile="#,
        tools = stage::built("images/tools.tar").display(),
    );
    daemon(role, &mut Place::of(pod)?.sh(&script)?)
}
