//! Which cause is named, after which calls.

use super::*;
use crate::{
    broker::Denial,
    formats::{Call, Outcome},
};

/// The cause, after these calls of a pod whose session is ready. A cause of `Served` is a success.
fn cause_after(calls: &[(Route, Cause)]) -> Cause {
    cause_of(Some(Cause::Served), &[(1, calls)])
}

/// The cause, for a pod with this prospect, after each of these cgroups has made its calls in turn.
fn cause_of(prospect: Option<Cause>, turns: &[(u64, &[(Route, Cause)])]) -> Cause {
    let mut history = History::default();
    let calls = turns
        .iter()
        .flat_map(|&(cgroup, calls)| calls.iter().map(move |&call| (cgroup, call)));
    for (index, (cgroup, (route, cause))) in calls.enumerate() {
        let is_served = cause == Cause::Served;
        let call = Call {
            time: clock::now() + Duration::from_millis(index as u64),
            cgroup,
            route,
            outcome: if is_served {
                Outcome::Served
            } else {
                Outcome::Refused
            },
            status: 0,
            imdsv2: true,
            reason: None,
        };
        let path = (cause == Cause::PathBlocked).then(|| format!("/latest/meta-data/tags/{index}"));
        history.record(
            call,
            (!is_served).then(|| Denial {
                blocked_path: path,
                ..Finding::from(cause).into()
            }),
            &|| None,
        );
    }
    Evidence {
        entry: None,
        prospect: prospect.map(Finding::from),
        bypass: None,
        history: &history,
    }
    .conclude()
    .cause
}

const FETCH: (Route, Cause) = (Route::Credentials, Cause::Served);
const STALE: (Route, Cause) = (Route::RoleName, Cause::BadToken);
const DENIED: (Route, Cause) = (Route::Credentials, Cause::StsDenied);

#[test]
fn a_failure_stands_until_a_fetch_works() {
    assert_eq!(cause_after(&[FETCH, STALE]), Cause::BadToken);
    assert_eq!(
        cause_after(&[STALE, (Route::Token, Cause::Served)]),
        Cause::BadToken
    );
    assert_eq!(cause_after(&[STALE, FETCH]), Cause::Served);
}

#[test]
fn a_second_client_that_keeps_failing_is_not_hidden_by_the_first() {
    assert_eq!(
        cause_after(&[STALE, FETCH, STALE, FETCH, STALE, FETCH]),
        Cause::BadToken
    );
}

#[test]
fn fetches_that_straddled_edits_of_the_role_do_not_hide_a_later_refusal() {
    let straddled = (Route::Credentials, Cause::OtherRole);
    let mut calls = [straddled, FETCH].repeat(3);
    calls.push((Route::RoleName, Cause::TooManySessions));
    assert_eq!(
        cause_of(Some(Cause::TooManySessions), &[(1, &calls)]),
        Cause::TooManySessions
    );
}

#[test]
fn a_faulty_call_gives_way_to_what_its_container_met_next() {
    for prospect in [Some(Cause::StsDenied), Some(Cause::Served), None] {
        assert_eq!(
            cause_of(prospect, &[(1, &[STALE, DENIED])]),
            Cause::StsDenied
        );
        assert_eq!(
            cause_of(prospect, &[(1, &[DENIED, STALE])]),
            Cause::BadToken
        );
    }
}

#[test]
fn a_faulty_call_does_not_give_way_to_a_sidecar_without_a_role() {
    let roleless = (Route::RoleName, Cause::NoRole);
    assert_eq!(
        cause_of(Some(Cause::NoRole), &[(1, &[STALE]), (2, &[roleless])]),
        Cause::BadToken
    );
}

#[test]
fn a_sidecar_that_is_given_no_role_is_not_at_fault_for_one_expired_token() {
    let given_none = (Route::RoleName, Cause::NoRoleByChoice);
    assert_eq!(
        cause_of(
            Some(Cause::Served),
            &[(1, &[FETCH]), (2, &[STALE, given_none])]
        ),
        Cause::Served
    );
}

#[test]
fn a_crawler_does_not_push_out_a_failure() {
    let mut calls = vec![DENIED];
    calls.extend([(Route::Metadata, Cause::PathBlocked); 100]);
    assert_eq!(cause_after(&calls), Cause::StsDenied);
}
