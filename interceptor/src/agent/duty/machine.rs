//! Who serves the node, as one agent sees it: a state, and a pure function that steps it.
//!
//! ```text
//! Loading -> Candidate -> Claiming -> Beginning -> OnDuty -> Leaving -> Relieved, GaveBack or Stopped
//!                |                        ^                                  |
//!                +--- the lock is free ---+-------- the lock is free --------+
//! ```
//!
//! The state says which [`Task`] is next. The driver performs it, and reports an [`Event`].

use super::{TakeoverIntent, node_state::NodeState};
use crate::formats::report::Mode;

/// One agent's duty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Duty {
    pub phase: Phase,
    /// What the operator wants of this node. It is unknown until the Node has been read.
    pub intent: Option<TakeoverIntent>,
    /// All that a decision rests on has been read once.
    pub listed: bool,
    /// This agent's hooks have worked here. From then on, it never gives the node back.
    has_worked: bool,
    /// How often it has given the node back.
    failures: u32,
    stopping: bool,
}

/// Where an agent stands. Each text says why it stands there, for its probe.
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Loading {
        obstacle: Option<String>,
    },
    /// It wants the node, and must show that it would do no worse than the agent on duty.
    Candidate {
        objection: Option<String>,
    },
    /// It has shown that, and asks the agent on duty to let go.
    Claiming,
    /// It has the lock, and is opening its listeners.
    Beginning,
    OnDuty(NodeState),
    /// It still has the lock, and is closing its listeners.
    Leaving(Departure),
    /// It has handed the node over, and takes it back only if its successor goes.
    Relieved,
    /// Its hooks did not work. It tries again later.
    GaveBack {
        fault: String,
    },
    /// The node belongs to another release.
    Excluded {
        why: String,
    },
    /// The node was detached. The process must end, since its maps are no longer the node's.
    Detached {
        why: String,
    },
    Stopped,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Loading { obstacle: None }
    }
}

/// Why an agent leaves its duty.
#[derive(Clone, Debug, PartialEq)]
pub enum Departure {
    Asked,
    Failed { fault: String },
    Detached { why: String },
    Stopping,
}

/// Something that has happened. One that means nothing in the current phase is ignored.
#[derive(Clone, Debug)]
pub enum Event {
    CannotLoad(String),
    Loaded,
    Listed,
    IntentIs(TakeoverIntent),
    /// The proof has passed, or the previous tool's calls have had their time.
    Cleared,
    /// The proof has failed, or the mode could not be changed.
    Objection(String),
    GotLock,
    Began(Mode),
    Excluded(String),
    Admitted,
    Detached(String),
    HooksChecked(HookCheck),
    UplinksChecked {
        fault: Option<String>,
    },
    WiresLaid,
    ModeIs(Mode),
    AskedToYield,
    Left,
    Stop,
}

impl Event {
    /// What it says has gone wrong.
    pub fn trouble(&self) -> Option<&str> {
        match self {
            Self::CannotLoad(why)
            | Self::Objection(why)
            | Self::Excluded(why)
            | Self::Detached(why) => Some(why),
            Self::HooksChecked(check) => check
                .fault
                .as_deref()
                .or(check.host_listener_fault.as_deref()),
            Self::UplinksChecked { fault } => fault.as_deref(),
            _ => None,
        }
    }
}

/// The result of one check and repair of the hooks.
#[derive(Clone, Debug, Default)]
pub struct HookCheck {
    pub fault: Option<String>,
    pub host_listener_fault: Option<String>,
    /// This agent's listener port is another than its predecessor's.
    pub changed_port: bool,
    /// Another agent runs on this node, and could take it back.
    pub has_fallback: bool,
}

/// What the driver is to do. It drops a task that is no longer the state's, unless the task `must_finish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Wait,
    /// Take the lock if it falls free. Meanwhile, after a rest, prove that this agent may ask for it.
    Challenge(Rest),
    /// Take the lock if it falls free.
    Queue,
    /// Ask for the lock until it is ours.
    Demand,
    AwaitOwnership,
    Begin,
    /// Prove that the node can be taken over from the previous tool.
    ProveTakeover(Rest),
    /// Prove that an administrator has decided to open the node.
    ProveOpening(Rest),
    Drain,
    Enter(Mode),
    Leave,
    Exit,
}

/// How long to wait before a proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    None,
    AfterObjection,
    AfterFailures(u32),
}

impl Task {
    /// Whether dropping it halfway would leave the state behind the facts.
    pub fn must_finish(self) -> bool {
        matches!(self, Self::Begin | Self::Enter(_) | Self::Leave)
    }
}

impl Duty {
    /// The state after `event`.
    #[must_use]
    pub fn after(mut self, event: Event) -> Self {
        match event {
            Event::Listed => self.listed = true,
            Event::Stop => self.stopping = true,
            Event::IntentIs(intent) => self.set_intent(intent),
            event => {
                let phase = std::mem::take(&mut self.phase);
                self.phase = self.next_phase(phase, event);
            }
        }
        if self.stopping {
            self.phase = match self.phase {
                Phase::OnDuty(_) => Phase::Leaving(Departure::Stopping),
                with_lock @ (Phase::Beginning | Phase::Leaving(_)) => with_lock,
                _ => Phase::Stopped,
            };
        }
        self
    }

    fn set_intent(&mut self, intent: TakeoverIntent) {
        if self.intent.as_ref() != Some(&intent)
            && let Phase::OnDuty(node) = &mut self.phase
        {
            node.start_over();
        }
        self.intent = Some(intent);
    }

    fn next_phase(&mut self, phase: Phase, event: Event) -> Phase {
        use Phase::*;
        match (phase, event) {
            (Loading { .. }, Event::CannotLoad(why)) => Loading {
                obstacle: Some(why),
            },
            (Loading { .. }, Event::Loaded) | (Excluded { .. }, Event::Admitted) => {
                Candidate { objection: None }
            }

            (Candidate { .. } | GaveBack { .. }, Event::Objection(why)) => Candidate {
                objection: Some(why),
            },
            (Candidate { .. } | GaveBack { .. }, Event::Cleared) => Claiming,
            (Candidate { .. } | Claiming | Relieved | GaveBack { .. }, Event::GotLock) => Beginning,
            (
                Candidate { .. } | Claiming | Relieved | GaveBack { .. } | Beginning,
                Event::Excluded(why),
            ) => Excluded { why },

            (Beginning, Event::Detached(why)) => Detached { why },
            (Beginning, Event::Began(mode)) => OnDuty(NodeState::new(mode)),

            (OnDuty(_), Event::AskedToYield) => Leaving(Departure::Asked),
            (OnDuty(_), Event::Detached(why)) => Leaving(Departure::Detached { why }),
            (OnDuty(node), Event::HooksChecked(check)) => self.after_check(node, check),
            (OnDuty(node), event) => OnDuty(node.after(event)),

            (Leaving(Departure::Asked), Event::Left) => Relieved,
            (Leaving(Departure::Failed { fault }), Event::Left) => GaveBack { fault },
            (Leaving(Departure::Detached { why }), Event::Left) => Detached { why },
            (Leaving(Departure::Stopping), Event::Left) => Stopped,

            (phase, _) => phase,
        }
    }

    /// An agent that has never worked here gives the node back, if there is anyone to take it.
    fn after_check(&mut self, node: NodeState, check: HookCheck) -> Phase {
        // A taken port is this agent's fault only if it chose that port.
        let port_fault = check
            .host_listener_fault
            .as_ref()
            .filter(|_| check.changed_port);
        match check.fault.as_ref().or(port_fault) {
            None => self.has_worked = true,
            Some(fault) if !self.has_worked && check.has_fallback => {
                self.failures += 1;
                return Phase::Leaving(Departure::Failed {
                    fault: fault.clone(),
                });
            }
            Some(_) => {}
        }
        Phase::OnDuty(node.after(Event::HooksChecked(check)))
    }

    /// What is to be done in this state.
    pub fn task(&self) -> Task {
        match &self.phase {
            Phase::Loading { .. } => Task::Wait,
            Phase::Candidate { objection: None } => Task::Challenge(Rest::None),
            Phase::Candidate { objection: Some(_) } => Task::Challenge(Rest::AfterObjection),
            Phase::GaveBack { .. } => Task::Challenge(Rest::AfterFailures(self.failures)),
            Phase::Claiming => Task::Demand,
            Phase::Relieved => Task::Queue,
            Phase::Excluded { .. } => Task::AwaitOwnership,
            Phase::Beginning => Task::Begin,
            Phase::OnDuty(node) => node.task(self.intent.as_ref(), self.listed),
            Phase::Leaving(_) => Task::Leave,
            Phase::Detached { .. } | Phase::Stopped => Task::Exit,
        }
    }

    /// The node's, while this agent is on duty.
    pub fn mode(&self) -> Option<Mode> {
        match &self.phase {
            Phase::OnDuty(node) => Some(node.mode),
            _ => None,
        }
    }

    /// Whether this agent serves the node now.
    pub fn is_on_duty(&self) -> bool {
        matches!(self.phase, Phase::OnDuty(_))
    }
}
