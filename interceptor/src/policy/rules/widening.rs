//! What one set of rules gives that another did not, whether or not any pod is there to take it.
//!
//! It compares rule with rule, so it names a grant that only several earlier rules held between them.

use std::fmt;

use super::{AccessRule, selector::Glob};
use crate::model::Narrowing;

/// One thing that a rule gives. Texts are as they were typed.
#[derive(PartialEq)]
enum Grant {
    NodeRole,
    /// It is only for those that have no other credentials.
    LastResort,
    Role(String),
    Metadata(String),
    NodeSecret(String),
    /// IAM policies can give access by it.
    Tag(String),
}

/// One thing that a rule withholds.
#[derive(PartialEq)]
enum Limit<'a> {
    Denial,
    SessionPolicy(&'a Narrowing),
}

/// One sentence for each grant that is new to some pod, and for each limit that some pod is rid of.
pub fn widenings(before: &[&AccessRule], after: &[&AccessRule]) -> Vec<String> {
    let mut all = Vec::new();
    for rule in after {
        let was_given = |grant: &Grant| {
            rule.covering(before)
                .any(|old| old.grants().any(|given| given.covers(grant)))
        };
        let new = rule.grants().filter(|grant| !was_given(grant));
        all.extend(
            new.map(|grant| format!("{} gives {grant} to pods that did not have it", rule.name)),
        );
    }
    for rule in before {
        let still_holds = |limit: &Limit| {
            rule.covering(after)
                .any(|new| new.limits().any(|kept| kept == *limit))
        };
        let lifted = rule.limits().filter(|limit| !still_holds(limit));
        all.extend(
            lifted
                .map(|limit| format!("{limit} of {} no longer holds for all its pods", rule.name)),
        );
    }
    all
}

impl AccessRule {
    /// Those `others` that match every pod that this one does.
    fn covering<'a>(&self, others: &[&'a Self]) -> impl Iterator<Item = &'a Self> {
        others
            .iter()
            .copied()
            .filter(|other| other.selector.covers(&self.selector))
    }

    fn grants(&self) -> impl Iterator<Item = Grant> {
        let exemption = if self.is_last_resort {
            Grant::LastResort
        } else {
            Grant::NodeRole
        };
        let roles = self.role.iter().chain(&self.allow);
        let globs = self.metadata.iter().flat_map(|list| &list.globs);
        let secrets = self.metadata.iter().flat_map(|list| list.secret_names());
        let tags = self.session.tags.iter();
        (self.exempt.then_some(exemption).into_iter())
            .chain(roles.map(|role| Grant::Role(role.to_string())))
            .chain(globs.map(|glob| Grant::Metadata(glob.to_string())))
            .chain(secrets.map(Grant::NodeSecret))
            .chain(tags.map(|(key, value)| Grant::Tag(format!("{key}={value}"))))
    }

    fn limits(&self) -> impl Iterator<Item = Limit<'_>> {
        let policy = self.session.narrowing.iter().map(Limit::SessionPolicy);
        self.deny.then_some(Limit::Denial).into_iter().chain(policy)
    }
}

impl Grant {
    /// A pattern covers another if it matches that one's text, since only its own `*` can match a `*` there.
    fn covers(&self, other: &Self) -> bool {
        let is_arn = |role: &str| role.to_lowercase().starts_with("arn:");
        match (self, other) {
            (Self::NodeRole, Self::LastResort) => true,
            (Self::Role(wide), Self::Role(role)) => {
                is_arn(wide) == is_arn(role) && Glob::new(wide).matches(role)
            }
            (Self::Metadata(wide), Self::Metadata(path)) => Glob::new(wide).matches(path),
            _ => self == other,
        }
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeRole | Self::LastResort => write!(f, "the node's role"),
            Self::Role(role) => write!(f, "the role {role}"),
            Self::Metadata(path) => write!(f, "the metadata {path}"),
            Self::NodeSecret(secret) => write!(f, "the node's {secret}"),
            Self::Tag(tag) => write!(f, "the session tag {tag}"),
        }
    }
}

impl fmt::Display for Limit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Denial => "the denial",
            Self::SessionPolicy(_) => "the session policy",
        })
    }
}
