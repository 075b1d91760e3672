//! Finds the interfaces that lead out of a pod.
//!
//! Routes cannot tell which one a call takes: gVisor removes them as it takes the interfaces over.

use std::io;

use super::pair;
use crate::kernel::{
    interfaces::{self, Interface},
    netlink::Netlink,
};

/// Every container runtime gives a pod's first interface this name.
pub const POD_INTERFACE: &str = "eth0";
/// Each costs the kernel a namespace, and a tenant can ask Multus for any number.
const MOST: usize = 8;

/// One way out of a pod.
pub struct Way {
    pub interface: Interface,
    /// The pod's end of its pair, if it has one.
    pub wire: Option<Interface>,
    /// Its place among the pod's, from 0.
    number: usize,
}

impl Way {
    /// A `name` for something of this way's, which no other way of the pod has.
    pub fn numbered(&self, name: &str) -> String {
        match self.number {
            0 => name.into(),
            number => format!("{name}_{number}"),
        }
    }
}

/// Those of the current namespace, with `eth0` first. Without that one there is none.
pub fn find(netlink: &Netlink) -> io::Result<Vec<Way>> {
    let all = interfaces::ethernet(netlink)?;
    let Some(first) = all.iter().find(|interface| interface.name == POD_INTERFACE) else {
        return Ok(Vec::new());
    };
    let is_another = |other: &&Interface| {
        let is_card = other.kind.is_none();
        let leads_to_host = other.far_netns.is_some() && other.far_netns == first.far_netns;
        other.index != first.index && (is_card || leads_to_host)
    };
    let way = |(number, interface): (usize, &Interface)| Way {
        interface: interface.clone(),
        wire: all
            .iter()
            .find(|end| pair::is_end_for(end, interface))
            .cloned(),
        number,
    };
    let outward = [first].into_iter().chain(all.iter().filter(is_another));
    Ok(outward.take(MOST).enumerate().map(way).collect())
}
