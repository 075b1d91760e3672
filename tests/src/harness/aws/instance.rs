//! The machines that nodes run on, and their links to the AWS host.

use std::net::IpAddr;

use anyhow::Result;

use super::HOST;
use crate::process::sh;

/// One EC2 instance.
#[derive(Clone, Copy)]
pub struct Instance {
    pub name: &'static str,
    pub id: &'static str,
    pub address: &'static str,
    /// The first three numbers of its pods' addresses.
    pub pod_prefix: &'static str,
}

/// A lone node is the first, at the control plane's address.
pub const INSTANCES: [Instance; 2] = [
    Instance {
        name: "node1",
        id: "i-0123456789abcdef0",
        address: "192.0.2.11",
        pod_prefix: "198.51.100",
    },
    Instance {
        name: "node2",
        id: "i-0fedcba9876543210",
        address: "192.0.2.12",
        pod_prefix: "203.0.113",
    },
];

impl Instance {
    /// The one that a call to the metadata service came from.
    pub fn of_caller(from: IpAddr) -> &'static Self {
        let from = from.to_string();
        let is_its =
            |instance: &&Self| from == instance.address || from.starts_with(instance.pod_prefix);
        INSTANCES.iter().find(is_its).unwrap_or(&INSTANCES[0])
    }

    /// Gives the network namespace of this `process` its one link. The AWS host routes between nodes.
    pub fn connect(&self, process: u32) -> Result<()> {
        let Self {
            name,
            address,
            pod_prefix,
            ..
        } = self;
        sh(&format!(
            r#"on_node() {{ nsenter --target {process} --net "$@"; }}
            ip netns exec aws sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
            ip -n aws link add {name} type veth peer name eth0 netns {process}
            ip -n aws link set {name} up
            ip -n aws route add {address} dev {name}
            ip -n aws route add {pod_prefix}.0/24 via {address} dev {name} onlink
            ip route add {address} via {HOST}
            on_node sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
            on_node ip link set lo up
            on_node ip address add {address} dev eth0
            on_node ip link set eth0 up
            on_node ip route add default via {HOST} dev eth0 onlink"#
        ))
        .map(drop)
    }
}
