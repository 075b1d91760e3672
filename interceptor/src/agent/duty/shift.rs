//! The part of the state that exists only on duty: the node's mode, and whether its hooks work.

use super::{
    TakeoverIntent,
    machine::{Event, Rest, Task},
};
use crate::formats::report::Mode;

/// One spell of duty.
#[derive(Clone, Debug, PartialEq)]
pub struct Shift {
    pub mode: Mode,
    pub hooks: Hooks,
    pub host_listener_fault: Option<String>,
    pub uplink_fault: Option<String>,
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

impl Shift {
    /// It carries on in the `mode` that the previous agent left.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            hooks: Hooks::Unchecked,
            host_listener_fault: None,
            uplink_fault: None,
            next_step: NextStep::Untried,
        }
    }

    /// Forgets how the next step was going, since its goal has changed.
    pub fn start_over(&mut self) {
        self.next_step = NextStep::Untried;
    }

    /// The shift after `event`.
    #[must_use]
    pub fn after(mut self, event: Event) -> Self {
        match event {
            Event::HooksChecked(check) => {
                self.hooks = check.fault.map_or(Hooks::Working, Hooks::Broken);
                self.host_listener_fault = check.host_listener_fault;
            }
            Event::UplinksChecked { fault } => self.uplink_fault = fault,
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
        let is_cleared = self.next_step == NextStep::Cleared;
        match (self.mode, intent) {
            // Giving a node back needs nothing to work.
            (Mode::Draining | Mode::Active, Some(StandBy)) => Task::Enter(Mode::Standby),
            // An active node stays so, whatever this agent knows yet.
            (Mode::Active, _) => Task::Wait,
            _ if self.hooks != Hooks::Working => Task::Wait,

            (Mode::Standby, _) if !listed => Task::Wait,
            (Mode::Standby, None | Some(StandBy | Audit | NotUnderstood(_))) => Task::Wait,
            (_, Some(Always)) => Task::Enter(Mode::Active),
            (Mode::Standby, Some(AtOnce)) => Task::Enter(Mode::Draining),
            (Mode::Standby, Some(OnceProven)) => match self.next_step {
                NextStep::Untried => Task::ProveTakeover(Rest::None),
                NextStep::Objected(_) => Task::ProveTakeover(Rest::AfterObjection),
                NextStep::Cleared => Task::Enter(Mode::Draining),
            },

            (Mode::Draining, _) if is_cleared => Task::Enter(Mode::Active),
            (Mode::Draining, _) => Task::Drain,
        }
    }
}
