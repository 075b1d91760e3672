//! Which release a node belongs to. Another neither takes it nor clears it, unless it is told to.

use anyhow::Result;

use crate::{agent::checkpoint, kernel::Pins, settings::NodeFlags, support::admin::RunDir};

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
    let pins = Pins::at(&flags.bpf_mount).ok()?;
    pins.owner()
        .or_else(|| last_on_duty(&flags.run_dir()).filter(|_| pins.has_hooks()))
}

/// Version 0.1.0 recorded no owner, but its checkpoint has its agent's own pod.
fn last_on_duty(run_dir: &RunDir) -> Option<String> {
    let pod = checkpoint::pod(run_dir, &run_dir.instance_on_duty()?)?;
    Some(format!("{}/{}", pod.namespace, pod.service_account))
}

/// Makes the node this release's. The caller holds the node's lock.
pub fn claim(flags: &NodeFlags) -> Result<()> {
    let pins = Pins::at(&flags.bpf_mount)?;
    match &flags.release {
        Some(release) if pins.owner().as_ref() != Some(release) => pins.set_owner(release),
        _ => Ok(()),
    }
}
