//! Two agents on one node, with kills, stalls, label changes and `detach` in any order.
//!
//! The duty is the real one. The driver and the node are a model of a few lines each.

use std::array;

use fastrand::Rng;

use super::{
    Duty, Event, TakeoverIntent,
    machine::{HookCheck, Phase, Task},
};
use crate::formats::report::Mode;

const SEEDS: u64 = 3000;
const STEPS: usize = 300;
/// Far more turns than a start, a hand-over and a takeover need.
const TURNS_TO_SETTLE: usize = 60;

#[derive(Debug, Default)]
struct Agent {
    duty: Duty,
    is_stalled: bool,
    /// It would refuse a pod that is served, so its proofs fail.
    is_worse: bool,
    /// It reads no label, and nobody has accepted that it opens the node.
    is_audit: bool,
    /// `detach` has left it a tombstone.
    is_detached: bool,
    /// A request to yield waits in its socket.
    is_asked: bool,
}

#[derive(Debug)]
struct Node {
    agents: [Agent; 2],
    label: TakeoverIntent,
    lock: Option<usize>,
    mode: Mode,
    has_hooks: bool,
}

impl Node {
    fn report(&mut self, who: usize, event: Event) {
        let duty = &mut self.agents[who].duty;
        *duty = duty.clone().after(event);
    }

    fn take_lock(&mut self, who: usize) -> Option<Event> {
        self.lock.is_none().then(|| {
            self.lock = Some(who);
            Event::GotLock
        })
    }

    fn proof(&self, who: usize) -> Event {
        if self.agents[who].is_worse {
            Event::Objection("a pod would lose its role".into())
        } else {
            Event::Cleared
        }
    }

    /// The driver performs the agent's task, if that can be done now.
    fn drive(&mut self, who: usize) {
        let agent = &self.agents[who];
        let event = match agent.duty.task() {
            Task::Wait if matches!(agent.duty.phase, Phase::Loading { .. }) => {
                (!agent.is_detached).then_some(Event::Loaded)
            }
            Task::Wait | Task::AwaitOwnership => None,
            Task::Exit => return self.restart(who),
            Task::Challenge(_) => {
                let proof = agent.duty.listed.then(|| self.proof(who));
                self.take_lock(who).or(proof)
            }
            Task::Queue => self.take_lock(who),
            Task::Demand => {
                assert!(!agent.is_worse, "a worse agent displaces another");
                if let Some(holder) = self.lock {
                    self.agents[holder].is_asked = true;
                }
                self.take_lock(who)
            }
            Task::Begin if agent.is_detached => {
                self.lock = None;
                Some(Event::Detached("detached".into()))
            }
            Task::Begin => Some(Event::Began(self.mode)),
            Task::ProveTakeover(_) => Some(self.proof(who)),
            Task::ProveOpening(_) if agent.is_audit => {
                Some(Event::Objection("not accepted".into()))
            }
            Task::ProveOpening(_) | Task::Drain => Some(Event::Cleared),
            Task::Enter(_) if agent.is_detached => Some(Event::Objection("detached".into())),
            Task::Enter(mode) => Some(self.enter(who, mode)),
            Task::Leave => {
                self.lock = None;
                Some(Event::Left)
            }
        };
        if let Some(event) = event {
            self.report(who, event);
        }
    }

    fn enter(&mut self, who: usize, mode: Mode) -> Event {
        assert_eq!(self.lock, Some(who), "the mode is changed without the lock");
        let Agent {
            duty,
            is_worse,
            is_audit,
            ..
        } = &self.agents[who];
        match (self.mode, mode) {
            (_, Mode::Standby) => assert!(
                duty.intent == Some(TakeoverIntent::StandBy) && !is_audit,
                "the guard is dropped unasked"
            ),
            (Mode::Standby, _) => assert!(
                !is_worse || duty.intent != Some(TakeoverIntent::OnceProven),
                "the takeover was not proven"
            ),
            _ => {}
        }
        self.mode = mode;
        Event::ModeIs(mode)
    }

    /// The watches, the upkeep and the socket each bring their news, in any order with the driver.
    fn bring_news(&mut self, who: usize, source: u8) {
        let agent = &mut self.agents[who];
        let event = match source {
            0 => Event::Listed,
            1 if agent.is_audit => Event::IntentIs(TakeoverIntent::StandBy),
            1 => Event::IntentIs(self.label.clone()),
            2 if std::mem::take(&mut agent.is_asked) => Event::AskedToYield,
            3 if agent.duty.is_on_duty() && agent.is_detached => Event::Detached("detached".into()),
            3 if agent.duty.is_on_duty() => {
                self.has_hooks = true;
                Event::HooksChecked(HookCheck::default())
            }
            _ => return,
        };
        self.report(who, event);
    }

    fn restart(&mut self, who: usize) {
        self.lock = self.lock.filter(|&holder| holder != who);
        let Agent {
            is_worse,
            is_audit,
            is_detached,
            ..
        } = self.agents[who];
        self.agents[who] = Agent {
            is_worse,
            is_audit,
            is_detached,
            ..Agent::default()
        };
    }

    /// As when the holder of the lock is frozen, it does not wait.
    fn detach(&mut self) {
        self.agents
            .iter_mut()
            .for_each(|agent| agent.is_detached = true);
        self.mode = Mode::Standby;
        self.has_hooks = false;
    }

    fn step(&mut self, random: &mut Rng) {
        use TakeoverIntent::{AtOnce, NotUnderstood, OnceProven, StandBy};
        let who = random.usize(..2);
        match random.u32(..400) {
            0 => self.detach(),
            1..5 => self.restart(who),
            5..8 => {
                // A new pod has no tombstone, and may have other settings.
                self.agents[who] = Agent {
                    is_worse: random.bool(),
                    is_audit: random.u8(..4) == 0,
                    ..Agent::default()
                };
                self.restart(who);
            }
            8..11 => self.report(who, Event::Stop),
            11..20 => self.agents[who].is_stalled ^= true,
            20..35 => {
                self.label = random
                    .choice([StandBy, OnceProven, AtOnce, NotUnderstood(String::new())])
                    .unwrap()
            }
            _ if self.agents[who].is_stalled => {}
            35..220 => self.drive(who),
            _ => self.bring_news(who, random.u8(..4)),
        }
    }

    fn check(&self) {
        for (who, agent) in self.agents.iter().enumerate() {
            let needs_lock = matches!(
                agent.duty.phase,
                Phase::Beginning | Phase::OnDuty(_) | Phase::Leaving(_)
            );
            // There is one lock, so two are never on duty.
            assert_eq!(needs_lock, self.lock == Some(who), "{self:#?}");
        }
        assert!(
            self.mode == Mode::Standby || self.has_hooks,
            "unguarded: {self:#?}"
        );
    }

    fn settle(&mut self) {
        for _ in 0..TURNS_TO_SETTLE {
            for who in 0..2 {
                (0..4).for_each(|source| self.bring_news(who, source));
                self.drive(who);
                self.check();
            }
        }
    }

    fn check_settled(&mut self) {
        let duties = |node: &Self| node.agents.each_ref().map(|agent| agent.duty.clone());
        let before = duties(self);
        self.settle();
        assert_eq!(duties(self), before, "it has not settled");
        let Some(on_duty) = self.agents.iter().find(|agent| agent.duty.is_on_duty()) else {
            return assert!(
                self.agents.iter().all(|agent| agent.is_detached) && !self.has_hooks,
                "nobody serves: {self:#?}"
            );
        };
        assert!(
            !on_duty.is_detached && self.mode != Mode::Draining,
            "{self:#?}"
        );
        match self.label {
            _ if on_duty.is_audit => {}
            TakeoverIntent::StandBy => assert_eq!(self.mode, Mode::Standby),
            TakeoverIntent::NotUnderstood(_) => {}
            TakeoverIntent::OnceProven if on_duty.is_worse => {}
            _ => assert_eq!(self.mode, Mode::Active),
        }
    }
}

#[test]
fn one_agent_serves_and_the_node_settles_whatever_happens() {
    let mut ended_active = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let mut node = Node {
            agents: array::from_fn(|_| Agent::default()),
            label: TakeoverIntent::OnceProven,
            lock: None,
            mode: Mode::Standby,
            has_hooks: false,
        };
        for _ in 0..STEPS {
            node.step(&mut random);
            node.check();
        }
        node.settle();
        node.check_settled();
        ended_active += u64::from(node.mode == Mode::Active);
    }
    assert!(ended_active > SEEDS / 5, "too few runs get anywhere");
}

#[test]
fn an_enforcing_agent_guards_whatever_it_cannot_read_or_mend() {
    for fault in [None, Some("kubepods is not there".into())] {
        let events = [
            Event::IntentIs(TakeoverIntent::Always),
            Event::Loaded,
            Event::GotLock,
            Event::Began(Mode::Standby),
            Event::HooksChecked(HookCheck {
                fault,
                ..HookCheck::default()
            }),
        ];
        let duty = events.into_iter().fold(Duty::default(), Duty::after);
        assert_eq!(duty.task(), Task::Enter(Mode::Active));
        assert!(!duty.after(Event::ModeIs(Mode::Active)).can_take_new_pods());
    }
}
