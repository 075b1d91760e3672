//! Who serves the node: going on duty, taking the node over, and handing it to another agent.
//!
//! Two changes of hands are kept apart. In a *succession* one of our agents replaces another, as in
//! an upgrade. In a *takeover* the node passes from the previous tool, such as kube2iam, to us.
//! Each needs its [`proof`] first.
//!
//! [`machine`] and [`node_state`] decide, with no I/O. [`driver`] does what they say, to a [`Node`].

mod driver;
mod intent;
mod machine;
mod node;
mod node_state;
mod predecessor;
mod previous_tool;
mod proof;
mod readiness;
mod replay;
#[cfg(test)]
mod simulation;
mod this_node;
mod upkeep;

use tokio::sync::watch;
use tracing::{info, warn};

pub(crate) use self::{driver::Driver, node::Node};
pub use self::{
    intent::{TakeoverIntent, follow_label},
    machine::{Duty, Event, Task},
    node::DutyTasks,
    proof::Proofs,
    this_node::ThisNode,
    upkeep::Upkeep,
};

/// The agent's one [`Duty`]. Any part may report an event, or wait for a state.
#[derive(Clone, Default)]
pub struct DutyCell(watch::Sender<Duty>);

impl DutyCell {
    /// Steps the duty, and logs what that changes for the probe.
    pub fn report(&self, event: Event) {
        let trouble = event.trouble().map(String::from);
        self.0.send_if_modified(|duty| {
            let before = std::mem::replace(duty, duty.clone().after(event));
            log_change(&before, duty, trouble.as_deref());
            before != *duty
        });
    }

    /// The state at this moment.
    pub fn now(&self) -> Duty {
        self.0.borrow().clone()
    }

    /// Returns as soon as the state is as `wanted`.
    pub async fn until(&self, wanted: impl Fn(&Duty) -> bool) {
        // This is a sender too, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(wanted).await;
    }
}

/// The ordinary steps of a start are not worth a warning, so only new `trouble` gets one.
fn log_change(before: &Duty, now: &Duty, trouble: Option<&str>) {
    let was_outstanding = before.outstanding();
    let outstanding = now.outstanding();
    for (step, why) in &outstanding {
        if trouble == Some(why) && was_outstanding.get(step) != Some(why) {
            warn!(waiting_for = step, why, "not ready");
        }
    }
    for step in was_outstanding
        .keys()
        .filter(|step| !outstanding.contains_key(*step))
    {
        info!(step, "done");
    }
}
