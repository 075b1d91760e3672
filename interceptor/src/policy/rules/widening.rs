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
    /// For a pod that names none.
    GivenRole(String),
    AllowedRole(String),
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
    /// It may be all that keeps a later rule's value for that key from counting.
    Tag(String),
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
    all.extend(uncovered(before, after));
    all
}

/// The first rule with a role wins. So when one goes or moves down, its pods fall to the next, or to a preset.
fn uncovered(before: &[&AccessRule], after: &[&AccessRule]) -> Vec<String> {
    let mut all = Vec::new();
    for (place, next) in after.iter().enumerate() {
        let Some(fallback) = next.fallback() else {
            continue;
        };
        let is_the_same = |old: &&AccessRule| {
            old.selector.covers(&next.selector) && old.fallback().as_ref() == Some(&fallback)
        };
        let were_ahead = &before[..before.iter().position(is_the_same).unwrap_or(0)];
        let stood_in_the_way = |old: &&&AccessRule| {
            old.role.is_some()
                && old.selector.may_overlap(&next.selector)
                && old.fallback().as_ref() != Some(&fallback)
        };
        for old in were_ahead.iter().filter(stood_in_the_way) {
            if !old
                .covering(&after[..place])
                .any(|ahead| ahead.role.is_some())
            {
                all.push(format!(
                    "pods of {} may now get {fallback}, by {}",
                    old.name, next.name
                ));
            }
        }
    }
    all
}

impl AccessRule {
    /// What it gives to a pod that has no other role.
    fn fallback(&self) -> Option<Grant> {
        let role = self
            .role
            .as_ref()
            .map(|role| Grant::GivenRole(role.to_string()));
        role.or(self.is_last_resort.then_some(Grant::LastResort))
    }
    /// Those `others` that match every pod that this one does.
    fn covering<'a>(&self, others: &[&'a Self]) -> impl Iterator<Item = &'a Self> {
        others
            .iter()
            .copied()
            .filter(|other| other.selector.covers(&self.selector))
    }

    fn grants(&self) -> impl Iterator<Item = Grant> {
        let is_always_exempt = self.exempt && !self.is_last_resort;
        let globs = self.metadata.iter().flat_map(|list| &list.globs);
        let secrets = self.metadata.iter().flat_map(|list| list.secret_names());
        let tags = self.session.tags.iter();
        (is_always_exempt.then_some(Grant::NodeRole).into_iter())
            .chain(self.fallback())
            .chain(
                self.allow
                    .iter()
                    .map(|role| Grant::AllowedRole(role.to_string())),
            )
            .chain(globs.map(|glob| Grant::Metadata(glob.to_string())))
            .chain(secrets.map(Grant::NodeSecret))
            .chain(tags.map(|(key, value)| Grant::Tag(format!("{key}={value}"))))
    }

    fn limits(&self) -> impl Iterator<Item = Limit<'_>> {
        let policy = self.session.narrowing.iter().map(Limit::SessionPolicy);
        let tags = self
            .session
            .tags
            .iter()
            .map(|(key, _)| Limit::Tag(key.to_lowercase()));
        self.deny
            .then_some(Limit::Denial)
            .into_iter()
            .chain(policy)
            .chain(tags)
    }
}

impl Grant {
    /// A pattern covers another if it matches that one's text, since only its own `*` can match a `*` there.
    fn covers(&self, other: &Self) -> bool {
        let is_arn = |role: &str| role.to_lowercase().starts_with("arn:");
        match (self, other) {
            (Self::NodeRole, Self::LastResort) => true,
            (Self::AllowedRole(wide) | Self::GivenRole(wide), Self::AllowedRole(role)) => {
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
            Self::GivenRole(role) | Self::AllowedRole(role) => write!(f, "the role {role}"),
            Self::Metadata(path) => write!(f, "the metadata {path}"),
            Self::NodeSecret(secret) => write!(f, "the node's {secret}"),
            Self::Tag(tag) => write!(f, "the session tag {tag}"),
        }
    }
}

impl fmt::Display for Limit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denial => write!(f, "the denial"),
            Self::SessionPolicy(_) => write!(f, "the session policy"),
            Self::Tag(key) => write!(f, "the session tag {key}"),
        }
    }
}
