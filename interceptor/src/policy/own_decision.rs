//! A decision by this process's own reading, with what lies behind it, to be compared or told to a person.

use super::{Decision, Decisions, Facts, Policy, Refusal, RuleName, SessionTerms};

/// It names the role even where the server has the last word.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnDecision {
    /// `None` if it is for the whole pod.
    pub container: Option<String>,
    pub decision: Decision,
    /// The named rule that gives or refuses the role.
    pub rule: Option<String>,
    /// What rules set for its session. These count for a role by web identity too.
    pub terms: Option<SessionTerms>,
}

impl OwnDecision {
    /// What a pod gets, with each container's name if they differ in that.
    pub fn tell(all: &[Self]) -> String {
        let told = |one: &Self| match &one.container {
            Some(name) => format!("{name}: {}", one.decision),
            None => one.decision.to_string(),
        };
        all.iter().map(told).collect::<Vec<_>>().join(", ")
    }

    /// The first refusal among them.
    pub fn refusal(all: &[Self]) -> Option<&Refusal> {
        all.iter().find_map(|one| match &one.decision {
            Decision::Refused(refusal) => Some(refusal),
            _ => None,
        })
    }

    /// Whether a pod that was served has lost its role by the decision `after` this one.
    pub fn loses_role(&self, after: &Self) -> bool {
        match (&self.decision, &after.decision) {
            (Decision::Granted(_), now) => self.decision.role() != now.role(),
            (Decision::Exempt(_), now) => !matches!(now, Decision::Exempt(_)),
            // The server has given it a role that we cannot see.
            (Decision::NoRole, Decision::Refused(refusal)) => refusal.rule().is_some(),
            _ => false,
        }
    }

    /// Whether the server's session may still be served, by the decision `after` this one.
    pub fn may_keep_session(&self, after: &Self) -> bool {
        // What the server granted against our own reading is not ours to judge.
        let was_ours = matches!(self.decision, Decision::Granted(_));
        self.terms == after.terms && (!was_ours || self.decision == after.decision)
    }
}

impl Policy {
    /// One for the pod, or one for each container, in the order of [`Self::decide`].
    pub fn own_decisions(&self, facts: Facts) -> Vec<OwnDecision> {
        let matched = self.matched(facts);
        let named = |rule: &RuleName| rule.named().map(String::from);
        let explained = |(container, decision)| OwnDecision {
            container,
            rule: match &decision {
                Decision::Granted(request) => request
                    .role()
                    .and_then(|role| named(matched.permission(role).ok()?.0)),
                Decision::Exempt(rule) => named(rule),
                Decision::NoRole => None,
                Decision::Refused(refusal) => refusal.rule().map(Into::into),
            },
            decision,
            terms: matched.session_terms().ok(),
        };
        let decisions = match self.without_a_role(facts.pod, &matched) {
            Some(decision) => Decisions::Pod(decision),
            None => self.decide_roles(facts, &matched, Decision::from),
        };
        decisions.into_list().into_iter().map(explained).collect()
    }
}
