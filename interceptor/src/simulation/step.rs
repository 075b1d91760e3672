//! All that can happen in the simulation.

use fastrand::Rng;

use super::{
    api_server::{Fault, Kind},
    cluster::{ACCOUNTS, Change, LABELS, LATE, NAMESPACES, PODS, Target},
};

/// Only `Wait` takes time.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// For this many milliseconds.
    Wait(u64),
    Edit(Change),
    /// Between one daemon and the API server, for one kind of object.
    Break(Daemon, Kind, Fault),
    /// That daemon cannot reach the API server at all.
    CutOff(Daemon),
    Heal(Daemon),
    Freeze(Daemon),
    Thaw(Daemon),
    /// Any successor takes the node from a killed agent. A daemon that nobody replaces starts again.
    Kill(Daemon),
    /// The session of the pod in this place, on duty.
    Flush(usize),
    /// It is held back at the gate until `HandOver`.
    StartSuccessor,
    /// The same, and STS does not trust it with the roles of this namespace.
    StartWorseSuccessor(&'static str),
    /// The successor goes ahead as soon as its proof passes.
    HandOver,
    StsIsDown(bool),
    DiskIsFull(bool),
}

/// A place that a process fills. Its link to the API server outlasts the process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Daemon {
    OnDuty,
    Successor,
    Server,
}

impl Step {
    /// Often too short for what the step before it has begun.
    pub fn wait(random: &mut Rng) -> Self {
        Self::Wait(one_of(random, [0, 0, 10, 100, 300, 1500, 8000, 30_000]))
    }

    /// Any step but a wait.
    pub fn action(random: &mut Rng) -> Self {
        use Daemon::*;
        let daemon = one_of(random, [OnDuty, OnDuty, Successor, Successor, Server]);
        let kind = one_of(random, Kind::ALL);
        let fault = one_of(random, [Fault::Slow, Fault::Throttled, Fault::Silent]);
        match random.u8(..34) {
            0..3 => Self::Break(daemon, kind, fault),
            3..5 => Self::CutOff(daemon),
            5..9 => Self::Heal(daemon),
            9 => Self::Freeze(daemon),
            10 => Self::Thaw(daemon),
            11..14 => Self::Kill(daemon),
            14..16 => Self::StartSuccessor,
            16 | 32 => Self::HandOver,
            33 => Self::StartWorseSuccessor(one_of(random, [NAMESPACES[0], LATE])),
            17 => Self::StsIsDown(random.bool()),
            18 => Self::DiskIsFull(random.bool()),
            19 => Self::Flush(random.usize(..PODS)),
            _ => Self::Edit(change(random)),
        }
    }
}

fn change(random: &mut Rng) -> Change {
    let pod = random.usize(..PODS);
    let namespace = one_of(random, NAMESPACES);
    let label = one_of(random, LABELS);
    let account = one_of(random, ACCOUNTS);
    match random.u8(..20) {
        0 => Change::ReplacePod(pod),
        1..3 => Change::RestartContainer(pod),
        3..5 => Change::LabelPod(pod, label),
        5 => Change::WithdrawRole(pod),
        6..8 => Change::AllowAnotherRole(namespace),
        8 => Change::Deny(namespace, Target::Account(account)),
        9..11 => Change::Deny(namespace, Target::Label(label)),
        11 => Change::LiftDenial,
        12 => Change::AddRuleWithNewLabel,
        13 => Change::AddInvalidRule,
        14 => Change::MistypeDenial,
        15 => Change::MendRules,
        16 => Change::Revoke(namespace, Target::Account(account)),
        17 => Change::Revoke(namespace, Target::Label(label)),
        18 => Change::LiftRevocation,
        _ => Change::StartLatePods,
    }
}

fn one_of<T: Copy, const COUNT: usize>(random: &mut Rng, among: [T; COUNT]) -> T {
    among[random.usize(..COUNT)]
}
