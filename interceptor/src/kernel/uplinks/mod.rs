//! Keeps the `uplink` program on each interface that leads out of the node.

mod routes;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::programs::SchedClassifier;
use netlink_sys::protocols::NETLINK_ROUTE;

pub use self::routes::NetworkChanges;
use super::{
    Pins, interfaces,
    netlink::Netlink,
    tc::{
        self,
        filter::{self, Spot},
        tcx,
    },
};
use crate::settings::Attachment;

/// Before the interface's index, in the name of a pinned link.
const PIN_PREFIX: &str = "uplink_";

/// The guard on the node's uplinks.
pub struct Uplinks {
    pins: Pins,
    guard: Attachment,
    /// The names of the interfaces that this agent has guarded, by index.
    guarded: BTreeMap<u32, String>,
    /// Whether what an earlier agent attached in another way has been removed.
    tidied: bool,
}

impl Uplinks {
    pub fn new(pins: Pins, wanted: Attachment) -> Self {
        Self {
            pins,
            guard: tc::possible(wanted),
            guarded: BTreeMap::new(),
            tidied: false,
        }
    }

    /// The names of the interfaces that are guarded.
    pub fn guarded(&self) -> Vec<String> {
        self.guarded.values().cloned().collect()
    }

    /// Forgets what it has done, since another agent has been in charge.
    pub fn start_afresh(&mut self) {
        self.guarded.clear();
        self.tidied = false;
    }

    /// Guards every uplink, and counts those that had lost their guard. One that fails stops no other.
    pub fn attach(&mut self, program: &mut SchedClassifier) -> Result<usize> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let interfaces = interfaces::ethernet(&netlink).context("listing the node's interfaces")?;
        let uplinks =
            routes::uplinks(&netlink, &interfaces).context("listing the node's routes")?;
        let before = std::mem::take(&mut self.guarded);
        // One whose route has gone for a moment keeps its guard.
        let is_wanted = |index| uplinks.contains(&index) || before.contains_key(&index);
        let mut repaired = 0;
        let mut outcome = Ok(());
        for interface in interfaces
            .iter()
            .filter(|interface| is_wanted(interface.index))
        {
            let attached = match self.guard {
                Attachment::Auto => {
                    let pin = format!("{PIN_PREFIX}{}", interface.index);
                    tcx::attach(&self.pins, &pin, program, interface)
                }
                Attachment::Filter => filter::attach(&netlink, program, interface, Spot::Egress),
                Attachment::Off => break,
            };
            match attached {
                Ok(was_missing) => {
                    repaired += usize::from(was_missing && before.contains_key(&interface.index));
                    self.guarded.insert(interface.index, interface.name.clone());
                }
                Err(error) => {
                    outcome =
                        Err(error.context(format!("guarding the interface {}", interface.name)))
                }
            }
        }
        outcome?;
        remove_links(&self.pins, |index| {
            self.guard == Attachment::Auto && self.guarded.contains_key(&index)
        })?;
        if !self.tidied && self.guard != Attachment::Filter {
            remove_filters()?;
        }
        self.tidied = true;
        Ok(repaired)
    }

    /// Takes the guard off every interface, unless that has been done.
    pub fn detach(&mut self) -> Result<()> {
        if !self.tidied || !self.guarded.is_empty() {
            remove_all(Some(&self.pins))?;
        }
        self.guarded.clear();
        self.tidied = true;
        Ok(())
    }
}

/// Takes the guard off every interface, however it was attached, and counts them.
pub fn remove_all(pins: Option<&Pins>) -> Result<usize> {
    Ok(pins.map_or(Ok(0), |pins| remove_links(pins, |_| false))? + remove_filters()?)
}

/// The forward hook's pins have the same prefix, and no index.
fn remove_links(pins: &Pins, is_kept: impl Fn(u32) -> bool) -> Result<usize> {
    pins.remove_unless(PIN_PREFIX, |index| index.parse().ok().is_none_or(&is_kept))
}

fn remove_filters() -> Result<usize> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut removed = 0;
    for interface in interfaces::ethernet(&netlink).context("listing the node's interfaces")? {
        let detached = filter::detach(&netlink, &interface, Spot::Egress);
        removed += usize::from(
            detached.with_context(|| format!("removing the tc filter of {}", interface.name))?,
        );
    }
    Ok(removed)
}
