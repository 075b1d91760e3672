//! A program as a tcx link, from Linux 6.6. It needs no qdisc, so a CNI cannot remove it by accident.

use anyhow::Result;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, tc::TcAttachOptions};

use crate::kernel::{Pins, interfaces::Interface};

/// Whether this kernel has tcx.
pub fn is_supported() -> bool {
    SchedClassifier::query_tcx("lo", TcAttachType::Egress).is_ok()
}

/// Puts the program first on the interface's way out, pinned as `pin`, and tells whether it was not there.
pub fn attach(
    pins: &Pins,
    pin: &str,
    program: &mut SchedClassifier,
    interface: &Interface,
) -> Result<bool> {
    let ours = program.info()?.id();
    let (_revision, attached) = SchedClassifier::query_tcx(&interface.name, TcAttachType::Egress)?;
    match attached.iter().position(|other| other.id() == ours) {
        Some(0) => return Ok(false),
        // A program before it could end the chain, and the kernel takes no program twice.
        Some(_) => pins.remove(pin)?,
        None => {}
    }
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let link = program.attach_with_options(&interface.name, TcAttachType::Egress, first)?;
    pins.replace(pin, program.take_link(link)?.try_into()?)?;
    Ok(true)
}
