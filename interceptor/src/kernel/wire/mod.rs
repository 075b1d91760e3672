//! The wire: a veth pair from a pod's network namespace to a private one, which holds the metadata
//! addresses and one listener.
//!
//! ```text
//! the pod's namespace                       a namespace that only the listener keeps alive
//! eth0, out: into_wire   -> interceptor ==> 169.254.169.254, fd00:ec2::254
//! eth0, in:  out_of_wire <- interceptor <== replies
//! ```
//!
//! Each interface that leads out of the pod has a pair of its own, since a sandbox keeps its routes to itself.
//! The pair goes when its listener is closed. The program on `eth0` stays, and then drops.
//! Everything here blocks, and must be an errand of a `NetnsThread`.

mod origin;
mod pair;
mod ways;

use std::{collections::HashSet, fs::File};

use anyhow::{Context, Result, ensure};
use aya::programs::{Program, SchedClassifier, SockOps};
use netlink_sys::protocols::NETLINK_ROUTE;
use socket2::Socket;

pub use self::origin::{CameBy, Origin};
use self::ways::{POD_INTERFACE, Way};
use super::{
    CgroupId, Cgroups, Hooks, Pins, hooks, interfaces,
    netlink::Netlink,
    tc::{
        self,
        filter::{self, Spot},
        tcx,
    },
};
use crate::settings::{AgentFlags, Attachment};

/// Before the pod's UID, in the name of a pinned link. `_` and a number follow for any way but the first.
const PIN_PREFIX: &str = "wire_";
/// The program that lets nested containers past the cgroup guard, and its link.
const NOTE_NESTED: &str = "note_nested";

/// The pod that a wire is for.
#[derive(Clone)]
pub struct WiredPod {
    pub uid: String,
    /// Its runtime may want an ingress qdisc on the interface, as Kata does.
    pub has_runtime_class: bool,
}

/// The programs that wires are made with.
pub struct WirePrograms {
    pins: Pins,
    attachment: Attachment,
    into_wire: SchedClassifier,
    copy_to_wire: SchedClassifier,
    out_of_wire: SchedClassifier,
    /// `None` if the uplinks have no guard, which would have to stop a call that meets no wire.
    note_nested: Option<Program>,
    root_cgroup: (File, Option<CgroupId>),
}

impl WirePrograms {
    pub fn new(hooks: &mut Hooks, cgroups: &Cgroups, flags: &AgentFlags) -> Result<Self> {
        let note_nested =
            SockOps::from_program_info(hooks.program(NOTE_NESTED)?, NOTE_NESTED.into())?;
        let mut classifier = |name: &'static str| {
            anyhow::Ok(SchedClassifier::from_program_info(
                hooks.program(name)?,
                name.into(),
            )?)
        };
        let root = "/".as_ref();
        Ok(Self {
            pins: Pins::at(&flags.on_node.bpf_mount)?,
            attachment: tc::possible(flags.wire),
            into_wire: classifier("into_wire")?,
            copy_to_wire: classifier("copy_to_wire")?,
            out_of_wire: classifier("out_of_wire")?,
            note_nested: (flags.uplink_guard != Attachment::Off)
                .then_some(Program::SockOps(note_nested)),
            root_cgroup: (File::open(cgroups.folder(root))?, cgroups.id(root)),
        })
    }

    /// Makes a wire from the current namespace, and returns a listener for each way out.
    /// There is none if the pod has no interface yet, or no more.
    pub fn lay(&mut self, pod: &WiredPod) -> Result<Vec<Socket>> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let ways = ways::find(&netlink)?;
        ensure!(
            !ways.is_empty() || interfaces::ethernet(&netlink)?.is_empty(),
            "the pod has no Ethernet interface named {POD_INTERFACE}"
        );
        for way in &ways {
            // First, so that a call waits instead of failing.
            self.hook(&netlink, way, pod)?;
            if let Some(stale) = &way.wire {
                pair::remove(&netlink, stale)?;
            }
        }
        let sockets = ways.iter().map(|way| pair::make(&netlink, way));
        let sockets = sockets.collect::<Result<_>>()?;
        Ok(if self.mend(pod)? { sockets } else { Vec::new() })
    }

    /// Puts this release's programs on the wire of the current namespace. False if a part of it is missing.
    pub fn mend(&mut self, pod: &WiredPod) -> Result<bool> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let ways = ways::find(&netlink)?;
        for way in &ways {
            let Some(wire) = &way.wire else {
                return Ok(false);
            };
            filter::attach(&netlink, &self.out_of_wire, wire, Spot::Ingress)?;
            pair::set_up(&netlink, wire.index)?;
            self.hook(&netlink, way, pod)?;
            self.admit_nested()?;
        }
        Ok(!ways.is_empty())
    }

    fn hook(&mut self, netlink: &Netlink, way: &Way, pod: &WiredPod) -> Result<()> {
        let interface = &way.interface;
        let attached = match self.attachment {
            Attachment::Auto => {
                let pin = way.numbered(&format!("{PIN_PREFIX}{}", pod.uid));
                tcx::attach(&self.pins, &pin, &mut self.into_wire, interface)
            }
            _ if pod.has_runtime_class => {
                filter::attach(netlink, &self.copy_to_wire, interface, Spot::Root)
            }
            _ => filter::attach(netlink, &self.into_wire, interface, Spot::Egress),
        };
        attached
            .map(drop)
            .with_context(|| format!("attaching to the pod's {}", interface.name))
    }

    fn admit_nested(&mut self) -> Result<()> {
        let Some(program) = &mut self.note_nested else {
            return self.pins.remove_unless(NOTE_NESTED, |_| false).map(drop);
        };
        let (root, root_id) = &self.root_cgroup;
        if self.pins.target(NOTE_NESTED) != Some(program.info()?.id()).zip(*root_id) {
            let link = hooks::link(program, root.try_clone()?);
            link.and_then(|link| self.pins.replace(NOTE_NESTED, link))
                .context("attaching to the root cgroup")?;
        }
        Ok(())
    }
}

/// Takes the wire and its filters out of the current namespace.
pub fn take_up() -> Result<()> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    for Way {
        interface, wire, ..
    } in ways::find(&netlink)?
    {
        for spot in [Spot::Egress, Spot::Root] {
            filter::detach(&netlink, &interface, spot)?;
        }
        wire.map_or(Ok(()), |wire| pair::remove(&netlink, &wire))?;
    }
    Ok(())
}

/// Removes the pinned links of all pods but those with these UIDs.
pub fn unpin_others(pins: &Pins, uids: &HashSet<String>) -> Result<()> {
    let is_in_use =
        |pinned: &str| uids.contains(pinned.split_once('_').map_or(pinned, |(uid, _)| uid));
    pins.remove_unless(PIN_PREFIX, is_in_use)?;
    pins.remove_unless(NOTE_NESTED, |_| !uids.is_empty())?;
    Ok(())
}
