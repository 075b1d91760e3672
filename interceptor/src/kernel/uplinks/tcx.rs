//! The guard as a tcx link, from Linux 6.6. It needs no qdisc, so a CNI cannot remove it by accident.

use anyhow::Result;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, tc::TcAttachOptions};

use super::interfaces::Interface;
use crate::kernel::Pins;

/// Before the interface's index, in the name of a pinned link.
const PIN_PREFIX: &str = "uplink_";

/// Whether this kernel has tcx.
pub fn is_supported() -> bool {
    SchedClassifier::query_tcx("lo", TcAttachType::Egress).is_ok()
}

/// Puts the program first on the interface, and tells whether it was not there.
pub fn attach(pins: &Pins, program: &mut SchedClassifier, interface: &Interface) -> Result<bool> {
    let pin = format!("{PIN_PREFIX}{}", interface.index);
    let ours = program.info()?.id();
    let (_revision, attached) = SchedClassifier::query_tcx(&interface.name, TcAttachType::Egress)?;
    match attached.iter().position(|other| other.id() == ours) {
        Some(0) => return Ok(false),
        // A program before it could end the chain, and the kernel takes no program twice.
        Some(_) => pins.remove(&pin)?,
        None => {}
    }
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let link = program.attach_with_options(&interface.name, TcAttachType::Egress, first)?;
    pins.replace(&pin, program.take_link(link)?.try_into()?)?;
    Ok(true)
}

/// Removes the links of all interfaces but those whose index is `kept`, and counts them.
pub fn detach_all(pins: &Pins, kept: impl Fn(u32) -> bool) -> Result<usize> {
    let mut unwanted = pins.links();
    unwanted.retain(|pin| {
        pin.strip_prefix(PIN_PREFIX)
            .is_some_and(|index| !index.parse().is_ok_and(&kept))
    });
    unwanted.iter().try_for_each(|pin| pins.remove(pin))?;
    Ok(unwanted.len())
}
