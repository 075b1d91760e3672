//! Containers inside a rig's pod, as a Docker daemon makes them: outside `kubepods`, behind a bridge and NAT.

use anyhow::Result;

use super::{
    pod::pod,
    rig::{Rig, RigPod, container_id},
};
use crate::process::sh;

impl RigPod {
    /// Runs a script in its network namespace, as the node's root.
    pub fn configure(&self, script: &str) -> Result<String> {
        sh(&format!(
            "nsenter --target {} --net sh -e <<'END'\n{script}\nEND",
            self.id()
        ))
    }

    /// Makes it pass on what arrives by any interface, under its own address.
    pub fn act_as_router(&self) -> Result<()> {
        self.configure(
            "echo 1 > /proc/sys/net/ipv4/ip_forward
            echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
            iptables-legacy -w -t nat -A POSTROUTING -o eth0 -j MASQUERADE
            ip6tables-legacy -w -t nat -A POSTROUTING -o eth0 -j MASQUERADE",
        )
        .map(drop)
    }
}

impl Rig {
    /// A probe that no connect hook sees, in a network namespace with no link.
    pub fn stranger(&self) -> Result<RigPod> {
        let spec = pod("shop/nested");
        let beside_kubepods = self.kubepods.replace("kubepods", "docker");
        let cgroup = format!("{beside_kubepods}/{}/app", container_id());
        self.run_in(&cgroup, &spec, spec.known_as("none"))
    }

    /// Starts one in `outer`, on the bridge `docker0`. Each has the same addresses.
    pub fn nest(&self, outer: &RigPod) -> Result<RigPod> {
        let inner = self.stranger()?;
        outer.act_as_router()?;
        outer.configure(&format!(
            "ip link add docker0 type bridge
            ip address add 172.17.0.1/16 dev docker0
            ip address add fd17::1/64 dev docker0 nodad
            ip link add port type veth peer name eth0 netns {}
            ip link set port master docker0 up
            ip link set docker0 up",
            inner.id()
        ))?;
        inner.configure(
            "ip address add 172.17.0.2/16 dev eth0
            ip address add fd17::2/64 dev eth0 nodad
            ip link set eth0 up
            ip route add default via 172.17.0.1
            ip route add default via fd17::1",
        )?;
        Ok(inner)
    }
}
