//! What a pod gets, in a form that can be compared and told to a person.

use std::{fmt, sync::Arc};

use super::{Decision, Facts, Policy, Refusal, RuleName, SessionTerms, each_container};
use crate::model::{Request, RoleArn};

/// A pod's or a container's lot by this process's own reading, even where the server has the last word.
#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub container: Option<String>,
    pub holding: Holding,
    /// The named rule that gives or refuses it.
    pub rule: Option<String>,
    /// What rules set for its session. These count for a role by web identity too.
    pub terms: Option<SessionTerms>,
}

/// What it has.
#[derive(Clone, Debug, PartialEq)]
pub enum Holding {
    Session(Arc<Request>),
    NodeRole,
    Nothing,
    Refusal(Refusal),
}

impl Holding {
    /// The role of its session.
    pub fn role(&self) -> Option<&RoleArn> {
        match self {
            Self::Session(request) => request.role(),
            _ => None,
        }
    }
}

impl fmt::Display for Holding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.role()) {
            (_, Some(role)) => role.fmt(f),
            (Self::NodeRole, _) => f.write_str("the node's role"),
            _ => f.write_str("none"),
        }
    }
}

impl Standing {
    /// What a pod holds, with each container's name if they differ in that.
    pub fn tell(standings: &[Self]) -> String {
        let told = |Self {
                        container, holding, ..
                    }: &Self| match container {
            Some(name) => format!("{name}: {holding}"),
            None => holding.to_string(),
        };
        standings.iter().map(told).collect::<Vec<_>>().join(", ")
    }

    /// The first among them.
    pub fn refusal(standings: &[Self]) -> Option<&Refusal> {
        standings
            .iter()
            .find_map(|standing| match &standing.holding {
                Holding::Refusal(refusal) => Some(refusal),
                _ => None,
            })
    }

    /// Whether a pod that was served has lost its role by the time it stands `after`.
    pub fn loses_role(&self, after: &Self) -> bool {
        match (&self.holding, &after.holding) {
            (Holding::Session(_), now) => self.holding.role() != now.role(),
            (Holding::NodeRole, now) => *now != Holding::NodeRole,
            // The server has given it a role that we cannot see.
            (Holding::Nothing, Holding::Refusal(refusal)) => refusal.rule().is_some(),
            _ => false,
        }
    }

    /// Whether the server's session from before may still be served, now that it stands `after`.
    pub fn may_keep_session(&self, after: &Self) -> bool {
        // What the server granted against our own reading is not ours to judge.
        let was_ours = matches!(self.holding, Holding::Session(_));
        self.terms == after.terms && (!was_ours || self.holding == after.holding)
    }
}

impl Policy {
    /// One for the pod, or one for each container, in the order of [`Self::rule`]'s decisions.
    pub fn standings(&self, facts: Facts) -> Vec<Standing> {
        let matched = self.matched(facts);
        let ruling = self.without_a_role(facts.pod, &matched).map_or_else(
            || {
                let asked = self.read_annotations(facts.pod, &matched);
                each_container(facts.pod, |container| {
                    self.request(facts, &matched, &asked, container).into()
                })
            },
            super::Ruling::Pod,
        );
        let standing = |(container, decision)| {
            let named = |rule: &RuleName| rule.named().map(String::from);
            let (rule, holding) = match decision {
                Decision::Granted(request) => {
                    let permission = request
                        .role()
                        .and_then(|role| matched.permission(role).ok());
                    (
                        permission.and_then(|(rule, _)| named(rule)),
                        Holding::Session(request),
                    )
                }
                Decision::Exempt(rule) => (named(&rule), Holding::NodeRole),
                Decision::NoRole => (None, Holding::Nothing),
                Decision::Refused(refusal) => {
                    (refusal.rule().map(Into::into), Holding::Refusal(refusal))
                }
            };
            Standing {
                container,
                holding,
                rule,
                terms: matched.session_terms().ok(),
            }
        };
        ruling.into_decisions().into_iter().map(standing).collect()
    }
}
