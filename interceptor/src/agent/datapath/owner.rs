//! Which release a node belongs to. Another neither takes it nor clears it, unless it is told to.

use anyhow::Result;

use crate::{kernel::Pins, settings::NodeFlags};

/// The node has the hooks of another release.
#[derive(Debug, thiserror::Error)]
#[error(
    "this node belongs to the release {owner}, so {intruder} leaves it alone; \
     to replace that release, set takeFrom={owner} (--take-from)"
)]
pub struct OwnedByAnother {
    owner: String,
    intruder: String,
}

/// Fails unless this process may change the node's state. One that names no release is root's own.
pub fn check(flags: &NodeFlags) -> Result<(), OwnedByAnother> {
    match (current(flags), &flags.release) {
        (Some(owner), Some(release))
            if owner != *release && Some(&owner) != flags.take_from.as_ref() =>
        {
            Err(OwnedByAnother {
                owner,
                intruder: release.clone(),
            })
        }
        _ => Ok(()),
    }
}

/// The node's owner, if it has one.
pub fn current(flags: &NodeFlags) -> Option<String> {
    Pins::at(&flags.bpf_mount).ok()?.owner()
}

/// Makes the node this release's. The caller holds the node's lock.
pub fn claim(flags: &NodeFlags) -> Result<()> {
    let pins = Pins::at(&flags.bpf_mount)?;
    match &flags.release {
        Some(release) if pins.owner().as_ref() != Some(release) => pins.set_owner(release),
        _ => Ok(()),
    }
}
