//! The wire: a veth pair from a pod's network namespace to a private one, which holds the metadata
//! addresses and one listener.
//!
//! ```text
//! the pod's namespace                       a namespace that only the listener keeps alive
//! eth0, out: into_wire   -> interceptor ==> 169.254.169.254, fd00:ec2::254
//! eth0, in:  out_of_wire <- interceptor <== replies
//! ```
//!
//! The pair goes when its listener is closed. The program on `eth0` stays, and then drops.
//! Everything here blocks, and must be an errand of a `NetnsThread`.

mod origin;
mod pair;

use std::{collections::HashSet, fs::File, io};

use anyhow::{Context, Result, ensure};
use aya::programs::{Program, SchedClassifier, SockOps};
use netlink_sys::protocols::NETLINK_ROUTE;
use socket2::Socket;

pub use self::origin::{CameBy, Origin};
use super::{
    CgroupId, Cgroups, Hooks, Pins, hooks,
    interfaces::{self, Interface},
    netlink::Netlink,
    tc::{
        self,
        filter::{self, Spot},
        tcx,
    },
};
use crate::settings::{AgentFlags, Attachment};

/// Every container runtime gives a pod's first interface this name.
const POD_INTERFACE: &str = "eth0";
/// Before the pod's UID, in the name of a pinned link.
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

    /// Makes a wire from the current namespace, and returns its listener.
    /// `None` if the pod has no interface yet, or no more.
    pub fn lay(&mut self, pod: &WiredPod) -> Result<Option<Socket>> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let Some(ends) = Ends::find(&netlink)? else {
            let is_bare = interfaces::ethernet(&netlink)?.is_empty();
            ensure!(
                is_bare,
                "the pod has no Ethernet interface named {POD_INTERFACE}"
            );
            return Ok(None);
        };
        // First, so that a call waits instead of failing.
        self.hook_interface(&netlink, &ends.interface, pod)?;
        if let Some(stale) = &ends.wire {
            pair::remove(&netlink, stale)?;
        }
        let socket = pair::make(&netlink, &ends.interface)?;
        Ok(self.mend(pod)?.then_some(socket))
    }

    /// Puts this release's programs on the wire of the current namespace. False if it is no longer there.
    pub fn mend(&mut self, pod: &WiredPod) -> Result<bool> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let Some(Ends {
            interface,
            wire: Some(wire),
        }) = Ends::find(&netlink)?
        else {
            return Ok(false);
        };
        filter::attach(&netlink, &self.out_of_wire, &wire, Spot::Ingress)?;
        pair::set_up(&netlink, wire.index)?;
        self.hook_interface(&netlink, &interface, pod)?;
        self.admit_nested()?;
        Ok(true)
    }

    fn hook_interface(
        &mut self,
        netlink: &Netlink,
        interface: &Interface,
        pod: &WiredPod,
    ) -> Result<()> {
        let attached = match self.attachment {
            Attachment::Auto => {
                let pin = format!("{PIN_PREFIX}{}", pod.uid);
                tcx::attach(&self.pins, &pin, &mut self.into_wire, interface)
            }
            _ if pod.has_runtime_class => {
                filter::attach(netlink, &self.copy_to_wire, interface, Spot::Root)
            }
            _ => filter::attach(netlink, &self.into_wire, interface, Spot::Egress),
        };
        attached
            .map(drop)
            .with_context(|| format!("attaching to the pod's {POD_INTERFACE}"))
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
    let Some(Ends { interface, wire }) = Ends::find(&netlink)? else {
        return Ok(());
    };
    for spot in [Spot::Egress, Spot::Root] {
        filter::detach(&netlink, &interface, spot)?;
    }
    wire.map_or(Ok(()), |wire| pair::remove(&netlink, &wire))
}

/// Removes the pinned links of all pods but those with these UIDs.
pub fn unpin_others(pins: &Pins, uids: &HashSet<String>) -> Result<()> {
    pins.remove_unless(PIN_PREFIX, |pinned| uids.contains(pinned))?;
    pins.remove_unless(NOTE_NESTED, |_| !uids.is_empty())?;
    Ok(())
}

/// The two interfaces in a pod that packets pass between.
struct Ends {
    interface: Interface,
    wire: Option<Interface>,
}

impl Ends {
    fn find(netlink: &Netlink) -> io::Result<Option<Self>> {
        let all = interfaces::ethernet(netlink)?;
        let Some(interface) = all
            .iter()
            .find(|interface| interface.name == POD_INTERFACE)
            .cloned()
        else {
            return Ok(None);
        };
        let wire = all
            .into_iter()
            .find(|other| pair::is_end_for(other, &interface));
        Ok(Some(Self { interface, wire }))
    }
}
