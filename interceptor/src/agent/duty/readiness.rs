//! What an agent's probe waits for. It is derived from the duty, and nothing else sets it.

use super::{
    Duty, TakeoverIntent,
    machine::{Departure, Phase},
    node_state::{Hooks, NextStep, NodeState},
};
use crate::formats::{
    readiness::{DUTY, HOST_LISTENER, Outstanding, START, TAKEOVER, is_blocking},
    report::Mode,
};

// More keys of `waitingFor`, which scripts read.
const OWNER: &str = "owner";
const HOOKS: &str = "hooks";
const UPLINKS: &str = "uplinks";

impl Duty {
    /// What keeps the agent from being ready, apart from watches that have not been listed.
    pub fn outstanding(&self) -> Outstanding {
        let (key, why) = match &self.phase {
            Phase::OnDuty(node) => return self.outstanding_on(node),
            Phase::Loading { obstacle } => {
                (START, obstacle.as_deref().unwrap_or("the agent is loading"))
            }
            Phase::Detached { why } | Phase::Leaving(Departure::Detached { why }) => {
                (START, why.as_str())
            }
            Phase::Excluded { why } => (OWNER, why.as_str()),
            Phase::Candidate { objection } => (
                DUTY,
                objection
                    .as_deref()
                    .unwrap_or("the agent is warming its cache"),
            ),
            Phase::Claiming | Phase::Beginning => (DUTY, "the node is being handed over"),
            Phase::GaveBack { fault } | Phase::Leaving(Departure::Failed { fault }) => {
                (HOOKS, fault.as_str())
            }
            // It can still serve. Were it unready, the DaemonSet would delete it before its successor is ready.
            Phase::Leaving(_) | Phase::Relieved | Phase::Stopped => return Outstanding::new(),
        };
        [(key.into(), why.into())].into()
    }

    fn outstanding_on(&self, node: &NodeState) -> Outstanding {
        let hooks = match &node.hooks {
            Hooks::Unchecked => Some("they are being attached"),
            Hooks::Broken(fault) => Some(fault.as_str()),
            Hooks::Working => None,
        };
        let all = [
            (HOOKS, hooks),
            (HOST_LISTENER, node.host_listener_fault.as_deref()),
            (UPLINKS, node.uplink_fault.as_deref()),
            (TAKEOVER, self.takeover_obstacle(node)),
        ];
        all.into_iter()
            .filter_map(|(key, why)| Some((key.into(), why?.into())))
            .collect()
    }

    /// Why the node is not in the mode that is wanted.
    fn takeover_obstacle<'a>(&self, node: &'a NodeState) -> Option<&'a str> {
        use TakeoverIntent::{NotUnderstood, StandBy};
        Some(match (node.mode, &self.intent, &node.next_step) {
            (_, _, NextStep::Objected(why)) => why,
            (Mode::Draining | Mode::Active, Some(StandBy), _) => "the node is being given back",
            (Mode::Active, ..) if self.listed && !node.has_wires => "wires are being laid",
            (Mode::Active, ..) => return None,
            _ if node.hooks != Hooks::Working => "the hooks come first",
            (Mode::Draining, ..) => "calls to the previous tool are finishing",
            _ if !self.listed => "the first lists come first",
            (_, None, _) => "the API server has no Node of this node's name",
            (_, Some(StandBy | NotUnderstood(_)), _) => return None,
            _ => "the node is being taken over",
        })
    }

    /// Whether a test call through the hooks has failed, or has yet to be made.
    pub fn hooks_fail(&self) -> bool {
        self.outstanding().contains_key(HOOKS)
    }

    /// Whether hostNetwork pods' calls cannot arrive.
    pub fn host_listener_fails(&self) -> bool {
        self.outstanding().contains_key(HOST_LISTENER)
    }

    /// A hostNetwork pod that has taken the port must not keep other pods off the node.
    pub fn can_take_new_pods(&self) -> bool {
        self.listed && !is_blocking(&self.outstanding())
    }
}
