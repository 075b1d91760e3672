//! Particular ways to lose a "no" or a session, each told step by step.

use super::{
    api_server::{Fault::*, Kind::*},
    cluster::{Change::*, LATE, Target},
    step::{
        Daemon::*,
        Step::{self, *},
    },
    world::{Sessions, World},
};

/// The place of the pod `shop/web`.
const WEB: usize = 0;
const DENY_WEB: Step = Edit(Deny("shop", Target::Account("web")));
const DENY_RED: Step = Edit(Deny("shop", Target::Label("red")));
const MAKE_WEB_RED: Step = Edit(LabelPod(WEB, "red"));
const A_SECOND: Step = Wait(1000);
/// Less than the time between two checkpoints.
const A_MOMENT: Step = Wait(100);

#[track_caller]
fn play(steps: &[Step]) {
    for sessions in [Sessions::FromSts, Sessions::FromServer] {
        if let Err(broken) = World::play(sessions, &[steps, &[A_SECOND; 5]].concat()) {
            panic!("{broken:#}");
        }
    }
}

/// Each makes the node refuse `shop/web`.
fn each_no() -> [Vec<Step>; 6] {
    [
        vec![DENY_WEB],
        vec![Edit(Revoke("shop", Target::Account("web")))],
        vec![Edit(WithdrawRole(WEB))],
        vec![MAKE_WEB_RED, A_SECOND, DENY_RED, Wait(200)],
        vec![DENY_RED, A_SECOND, MAKE_WEB_RED],
        vec![Edit(AddInvalidRule), DENY_WEB],
    ]
}

#[test]
fn a_checkpoints_older_rules_do_not_replace_newer_ones() {
    play(&[
        Freeze(OnDuty),
        DENY_WEB,
        Break(Successor, Pods, Slow),
        StartSuccessor,
        A_SECOND,
        Kill(OnDuty),
    ]);
}

#[test]
fn a_successor_that_has_heard_less_takes_each_no_from_the_checkpoint() {
    for no in each_no() {
        let held_back = [StartSuccessor, A_SECOND, CutOff(Successor)];
        play(&[&held_back, &no[..], &[A_SECOND, Kill(OnDuty)]].concat());
    }
}

#[test]
fn a_no_outlives_an_agent_that_is_killed_just_after_it() {
    for no in each_no() {
        play(&[&no[..], &[A_MOMENT, CutOff(OnDuty), Kill(OnDuty)]].concat());
    }
}

#[test]
fn a_no_outlives_an_agent_whose_disk_is_full() {
    for no in each_no() {
        let end = [A_SECOND, CutOff(OnDuty), Kill(OnDuty)];
        play(&[&[DiskIsFull(true)], &no[..], &end].concat());
    }
}

#[test]
fn a_denial_waits_for_no_list_that_another_rule_needs() {
    play(&[
        Break(OnDuty, Pods, Throttled),
        Edit(AddRuleWithNewLabel),
        A_SECOND,
        DENY_WEB,
    ]);
}

#[test]
fn a_denial_applies_beside_an_invalid_rule() {
    play(&[Edit(AddInvalidRule), DENY_WEB]);
}

#[test]
fn a_denial_outlives_a_slip_in_its_own_text() {
    play(&[
        Edit(AddInvalidRule),
        DENY_WEB,
        A_SECOND,
        Edit(MistypeDenial),
        A_SECOND,
        Kill(OnDuty),
    ]);
}

#[test]
fn a_slow_list_does_not_undo_what_the_checkpoint_has_brought() {
    for (kind, no) in [
        (ConfigMaps, DENY_WEB),
        (Namespaces, Edit(WithdrawRole(WEB))),
    ] {
        play(&[
            Break(Successor, kind, Slow),
            StartSuccessor,
            Wait(if kind == Namespaces { 13_000 } else { 1000 }),
            CutOff(Successor),
            no,
            A_SECOND,
            Kill(OnDuty),
            Wait(15_000),
        ]);
    }
}

#[test]
fn a_pod_that_changes_in_the_midst_of_an_edit_keeps_its_session() {
    let mut edits = vec![Edit(AllowAnotherRole("shop"))];
    edits.extend((0..3).map(|place| Edit(RestartContainer(place))));
    edits.push(A_MOMENT);
    // Which watch is heard first is chance.
    play(&[vec![Freeze(Server)], edits.repeat(30)].concat());
}

#[test]
fn a_successor_takes_the_label_that_a_denial_reads_from_the_checkpoint() {
    let held_back = [MAKE_WEB_RED, StartSuccessor, A_SECOND, CutOff(Successor)];
    play(&[held_back, [DENY_RED, A_SECOND, A_SECOND, Kill(OnDuty)]].concat());
}

#[test]
fn a_successor_drops_a_session_that_was_flushed_within_its_first_second() {
    for offset in [0, 250, 500, 750] {
        let mut steps = vec![Wait(offset), Flush(WEB), Wait(400), StartSuccessor];
        steps.extend([Flush(WEB), A_SECOND, HandOver]);
        play(&steps);
    }
}

#[test]
fn a_namespace_that_is_read_in_the_midst_of_a_proof_hides_no_loss() {
    for offset in (0..2600).step_by(200) {
        play(&[
            StartWorseSuccessor(LATE),
            A_SECOND,
            Break(Successor, Namespaces, Throttled),
            Edit(StartLatePods),
            Wait(3000),
            HandOver,
            Wait(offset),
            Edit(AllowAnotherRole(LATE)),
        ]);
    }
}

#[test]
fn a_server_that_is_asked_many_times_at_once_about_a_new_pod_serves_it() {
    let mut steps = vec![Freeze(Server), Edit(ReplacePod(WEB))];
    steps.extend([Wait(30_000); 30]);
    play(&steps);
}
