//! The part of the state that exists only on duty: the node's mode, and whether its hooks work.

use super::{
    TakeoverIntent,
    machine::{Event, Rest, Task},
};
use crate::formats::report::Mode;

/// How the node stands while this agent serves it.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeState {
    pub mode: Mode,
    pub hooks: Hooks,
    pub host_listener_fault: Option<String>,
    pub uplink_fault: Option<String>,
    /// The pods that were running have had their time to get wires.
    pub has_wires: bool,
    /// How the step from this mode to the next is going.
    pub next_step: NextStep,
}

/// What the last test call showed.
#[derive(Clone, Debug, PartialEq)]
pub enum Hooks {
    Unchecked,
    Working,
    Broken(String),
}

/// Whether the wait before the next mode is over: the proof, or the draining.
#[derive(Clone, Debug, PartialEq)]
pub enum NextStep {
    Untried,
    Objected(String),
    Cleared,
}

impl NodeState {
    /// It carries on in the `mode` that the previous agent left.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            hooks: Hooks::Unchecked,
            host_listener_fault: None,
            uplink_fault: None,
            has_wires: false,
            next_step: NextStep::Untried,
        }
    }

    /// Forgets how the next step was going, since its goal has changed.
    pub fn start_over(&mut self) {
        self.next_step = NextStep::Untried;
    }

    /// The state after `event`.
    #[must_use]
    pub fn after(mut self, event: Event) -> Self {
        match event {
            Event::HooksChecked(check) => {
                self.hooks = check.fault.map_or(Hooks::Working, Hooks::Broken);
                self.host_listener_fault = check.host_listener_fault;
            }
            Event::UplinksChecked { fault } => self.uplink_fault = fault,
            Event::WiresLaid => self.has_wires = true,
            Event::Cleared => self.next_step = NextStep::Cleared,
            Event::Objection(why) => self.next_step = NextStep::Objected(why),
            Event::ModeIs(mode) => {
                self.mode = mode;
                self.start_over();
            }
            _ => {}
        }
        self
    }

    /// The next step towards the mode that is wanted.
    pub fn task(&self, intent: Option<&TakeoverIntent>, listed: bool) -> Task {
        use TakeoverIntent::*;
        match (self.mode, intent, &self.next_step) {
            // Giving a node back needs nothing to work.
            (Mode::Standby, Some(StandBy), _) => Task::Wait,
            (_, Some(StandBy), NextStep::Untried) => Task::ProveOpening(Rest::None),
            (_, Some(StandBy), NextStep::Cleared) => Task::Enter(Mode::Standby),
            (Mode::Draining, Some(StandBy), NextStep::Objected(_)) => Task::Enter(Mode::Active),
            (_, Some(StandBy), NextStep::Objected(_)) => Task::ProveOpening(Rest::AfterObjection),
            // An active node stays so, whatever this agent knows yet.
            (Mode::Active, ..) => Task::Wait,

            // The guard needs only the flags. One look at the hooks lets a broken agent give the node back first.
            _ if self.hooks == Hooks::Unchecked => Task::Wait,
            (_, Some(Always), _) => Task::Enter(Mode::Active),

            // The previous tool serves the node until this agent can.
            _ if self.hooks != Hooks::Working => Task::Wait,
            (Mode::Standby, ..) if !listed => Task::Wait,
            (Mode::Standby, None | Some(NotUnderstood(_)), _) => Task::Wait,
            (Mode::Standby, Some(AtOnce), _) => Task::Enter(Mode::Draining),
            (Mode::Standby, Some(OnceProven), next_step) => match next_step {
                NextStep::Untried => Task::ProveTakeover(Rest::None),
                NextStep::Objected(_) => Task::ProveTakeover(Rest::AfterObjection),
                NextStep::Cleared => Task::Enter(Mode::Draining),
            },

            (Mode::Draining, _, NextStep::Cleared) => Task::Enter(Mode::Active),
            (Mode::Draining, ..) => Task::Drain,
        }
    }
}
