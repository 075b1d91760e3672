//! `/interceptor/explain`: a container's own diagnosis.
//!
//! An application can be tricked into fetching it. So it has only the caller's own role and calls, and
//! each cause in words that name nothing: the particulars can name the node's role or other pods'.

use std::fmt::Write;

use hyper::{Method, StatusCode, header::ACCEPT};

use super::exchange::{Answer, Exchange, SHORT_PATIENCE};
use crate::{
    broker::Denial,
    broker::{
        Assignment, Entry,
        diagnosis::{Evidence, prospect},
    },
    formats::{Call, Cause, Outcome, history::History, report::OwnExplanation},
    support::http,
};

impl Exchange<'_> {
    /// As JSON for `Accept: application/json` or `?format=json`, and otherwise as text.
    pub async fn explain(&self) -> Result<Answer, Denial> {
        let headers = &self.request.headers;
        if self.request.method != Method::GET {
            return Err(Denial::with_status(
                Cause::BadRequest,
                StatusCode::METHOD_NOT_ALLOWED,
                "only GET is allowed here",
            ));
        }
        if headers.contains_key("x-forwarded-for") {
            return Err(Denial::with_status(
                Cause::BadRequest,
                StatusCode::FORBIDDEN,
                "a request with X-Forwarded-For is refused",
            ));
        }
        let entry = self.visit.entry(SHORT_PATIENCE).await;
        self.check_token().await?;
        if self.is_imdsv2() {
            self.visit.forget_last_token();
        }

        let explanation = self.diagnose(entry.as_deref()).await;
        let accepted = headers
            .get(ACCEPT)
            .and_then(|accepted| accepted.to_str().ok());
        let wants_json = accepted.is_some_and(|accepted| accepted.contains("application/json"))
            || self.request.uri.query() == Some("format=json");
        let reply = if wants_json {
            http::json(StatusCode::OK, &explanation)
        } else {
            http::text(StatusCode::OK, text(&explanation))
        };
        Ok(Answer {
            outcome: Outcome::Served,
            reply,
        })
    }

    async fn diagnose(&self, entry: Option<&Entry>) -> OwnExplanation {
        let history = self.visit.own_history();
        let caller = &self.visit.caller;
        let Some((entry, cgroup)) = entry.zip(caller.pod.as_ref()) else {
            return discreetly(
                Evidence {
                    entry: None,
                    prospect: Some(Cause::PodUnknown.into()),
                    bypass: None,
                    history: &history,
                },
                None,
            );
        };
        let on_wire = self.visit.refusal_on_wire(entry);
        let assignment = self.visit.assignment(entry, cgroup).await;
        let prospect = match (on_wire, assignment) {
            (Some(refusal), _) => refusal.finding(&entry.pod),
            (None, Some(assignment)) => {
                prospect(&self.imds.broker.resolver.roster.policy, entry, assignment)
            }
            (None, None) => Cause::ContainerUnknown.into(),
        };
        // It is not known which container's environment has one.
        let bypasses = entry
            .pod
            .bypasses
            .iter()
            .filter(|_| entry.pod.containers.len() == 1);
        let bypass = bypasses.filter_map(Cause::of_bypass).next();
        let evidence = Evidence {
            entry: Some(entry),
            prospect: Some(prospect),
            bypass,
            history: &history,
        };
        discreetly(evidence, assignment.and_then(role_of))
    }
}

fn role_of(assignment: &Assignment) -> Option<String> {
    let lease = assignment.leased()?;
    let given = lease.session().map(|session| session.role.to_string());
    given.or(lease.request().role().map(ToString::to_string))
}

fn discreetly(evidence: Evidence, role: Option<String>) -> OwnExplanation {
    let History { calls, groups, .. } = evidence.history;
    let finding = evidence.conclude();
    let blocked = groups
        .iter()
        .filter(|group| evidence.is_still_blocked(group));
    OwnExplanation {
        verdict: finding.cause.verdict(),
        code: finding.cause,
        cause: finding.cause.summary().into(),
        fix: finding.fix,
        role,
        blocked_paths: blocked.filter_map(|group| group.path.clone()).collect(),
        calls: calls
            .iter()
            .map(|call| Call {
                reason: None,
                ..call.clone()
            })
            .collect(),
    }
}

fn text(explanation: &OwnExplanation) -> String {
    let mut text = String::new();
    let mut line = |name: &str, value: &str| {
        let _ = writeln!(text, "{name:<9}{}", value.replace(char::is_control, " "));
    };
    line("verdict", &explanation.verdict.to_string());
    line("cause", &explanation.cause);
    explanation.fix.iter().for_each(|fix| {
        line(
            if explanation.code == Cause::Served {
                "note"
            } else {
                "fix"
            },
            fix,
        )
    });
    explanation.role.iter().for_each(|role| line("role", role));
    explanation
        .blocked_paths
        .iter()
        .for_each(|path| line("blocked", path));
    for Call {
        time,
        route,
        status,
        outcome,
        ..
    } in &explanation.calls
    {
        line("call", &format!("{time:.3} {route} {status} {outcome}"));
    }
    text
}
