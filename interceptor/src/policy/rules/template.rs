//! A rule's text with `{fields}`, and the proof that it keeps tenants apart.
//!
//! A namespace's name and labels say whose pod it is. The service account, and whatever a `*`
//! stands for, are that tenant's own choice. A template is safe if its result shows the former,
//! whatever the latter are.

use std::fmt;

use crate::{
    model::{is_label_key, quote},
    policy::Facts,
};

/// One part of a template.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Piece {
    Text(String),
    Star,
    Namespace,
    ServiceAccount,
    NamespaceLabel(String),
}

impl Piece {
    /// Whether its value says whose pod it is.
    pub(super) fn names_tenant(&self) -> bool {
        matches!(self, Self::Namespace | Self::NamespaceLabel(_))
    }

    /// Whether a value of this field can hold the character. To IAM, case makes no difference.
    pub(super) fn can_hold(&self, character: char) -> bool {
        let marks = match self {
            Self::Text(_) | Self::Star => return true,
            Self::Namespace => "-",
            Self::ServiceAccount => "-.",
            Self::NamespaceLabel(_) => "-._",
        };
        character.is_ascii_alphanumeric() || marks.contains(character)
    }

    /// Whether a reader can tell where this piece ends and its `neighbour` begins.
    fn is_set_off_by(&self, neighbour: &Self) -> bool {
        match (self, neighbour) {
            (Self::Text(_), _) => true,
            (_, Self::Text(text)) => text.chars().any(|character| !self.can_hold(character)),
            _ => false,
        }
    }
}

/// A role, a pattern of roles, or a tag's value.
#[derive(Clone, Debug)]
pub struct RuleTemplate(Vec<Piece>);

/// What is wrong with the text of a template.
#[derive(Debug, thiserror::Error)]
pub enum InvalidTemplate {
    #[error("its braces do not pair up")]
    Malformed,
    #[error("{} is none of {{namespace}}, {{service-account}} and {{namespace-label:KEY}}", quote(.0))]
    UnknownField(String),
    #[error(
        "one tenant could reach what is another's, as the namespace a does with a-b's under \
         {{namespace}}-*: set each field off with a character that no name can hold, such as / or @"
    )]
    Ambiguous,
}

/// Why a template gives nothing for a pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfilled {
    #[error("the namespace has no label {0}")]
    MissingLabel(String),
    /// Kubernetes admits no such name or label, but a manifest can hold one.
    #[error("{} is no valid name or label", quote(.0))]
    NotText(String),
}

impl RuleTemplate {
    /// With no field and no wildcard, whatever it holds.
    pub fn text(text: &str) -> Self {
        Self(vec![Piece::Text(text.into())])
    }

    /// Refuses one by which two tenants could get the same result.
    pub fn parse(text: &str) -> Result<Self, InvalidTemplate> {
        let braces: String = text.matches(['{', '}']).collect();
        if !braces.replace("{}", "").is_empty() {
            return Err(InvalidTemplate::Malformed);
        }
        let mut pieces = Vec::new();
        // The parts alternate: text, field, text.
        for (index, part) in text.split(['{', '}']).enumerate() {
            if index % 2 == 1 {
                pieces.push(field(part)?);
                continue;
            }
            let texts = part.split('*').map(|text| Piece::Text(text.into()));
            pieces.extend(texts.flat_map(|text| [Piece::Star, text]).skip(1));
        }
        pieces.retain(|piece| *piece != Piece::Text(String::new()));
        if !keeps_tenants_apart(&pieces) {
            return Err(InvalidTemplate::Ambiguous);
        }
        Ok(Self(pieces))
    }

    /// Whether it has a `*`.
    pub fn is_pattern(&self) -> bool {
        self.0.contains(&Piece::Star)
    }

    /// Whether it has the namespace's name, or one of its labels.
    pub fn names_tenant(&self) -> bool {
        self.0.iter().any(Piece::names_tenant)
    }

    /// Whether it has `{service-account}`.
    pub fn names_account(&self) -> bool {
        self.0.contains(&Piece::ServiceAccount)
    }

    /// Its text, fields and stars, from left to right.
    pub(super) fn pieces(&self) -> &[Piece] {
        &self.0
    }

    /// Whether a tenant, by naming an account, would choose a role's whole name and path.
    pub fn is_tenants_choice(&self) -> bool {
        let bounds_it = |piece: &Piece| match piece {
            Piece::Text(text) => !text.trim_matches('/').is_empty(),
            field => field.names_tenant(),
        };
        self.names_account() && !self.without_account().iter().any(bounds_it)
    }

    /// Its pieces after `arn:...:role/`, or all of them if it is no ARN.
    pub(super) fn without_account(&self) -> Vec<Piece> {
        let after_account = |(place, piece): (usize, &Piece)| {
            let Piece::Text(text) = piece else {
                return None;
            };
            let (_, name) = text.split_once(":role/")?;
            Some([&[Piece::Text(name.into())], &self.0[place + 1..]].concat())
        };
        let mut pieces = self
            .0
            .iter()
            .enumerate()
            .find_map(after_account)
            .unwrap_or_else(|| self.0.clone());
        if let Some(Piece::Text(first)) = pieces.first_mut() {
            *first = first.trim_start_matches('/').into();
        }
        pieces
    }

    /// Whether it is just `*`.
    pub fn is_only_wildcard(&self) -> bool {
        self.0 == [Piece::Star]
    }

    /// The keys of the namespace labels in it.
    pub fn label_keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::NamespaceLabel(key) => Some(key.as_str()),
            _ => None,
        })
    }

    /// With one letter for each field and each `*`, to check the rest by.
    pub fn sample(&self) -> String {
        self.0
            .iter()
            .map(|piece| {
                if let Piece::Text(text) = piece {
                    text
                } else {
                    "x"
                }
            })
            .collect()
    }

    /// No value can bring a `*` or a separator with it, so each stays text.
    pub fn fill(&self, facts: Facts) -> Result<String, Unfilled> {
        let value = |piece: &Piece| {
            let value = match piece {
                Piece::Text(text) => return Ok(text.clone()),
                Piece::Star => return Ok("*".into()),
                Piece::Namespace => &facts.pod.namespace,
                Piece::ServiceAccount => &facts.pod.service_account,
                Piece::NamespaceLabel(key) => {
                    let label = facts
                        .namespace
                        .and_then(|namespace| namespace.labels.get(key));
                    label
                        .filter(|value| !value.is_empty())
                        .ok_or_else(|| Unfilled::MissingLabel(key.clone()))?
                }
            };
            if value.is_empty() || !value.chars().all(|character| piece.can_hold(character)) {
                return Err(Unfilled::NotText(value.clone()));
            }
            Ok(value.clone())
        };
        self.0.iter().map(value).collect()
    }
}

impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Star => f.write_str("*"),
            Self::Namespace => f.write_str("{namespace}"),
            Self::ServiceAccount => f.write_str("{service-account}"),
            Self::NamespaceLabel(key) => write!(f, "{{namespace-label:{key}}}"),
        }
    }
}

impl fmt::Display for RuleTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|piece| piece.fmt(f))
    }
}

fn field(name: &str) -> Result<Piece, InvalidTemplate> {
    match (name, name.strip_prefix("namespace-label:")) {
        ("namespace", _) => Ok(Piece::Namespace),
        ("service-account", _) => Ok(Piece::ServiceAccount),
        (_, Some(key)) if is_label_key(key) => Ok(Piece::NamespaceLabel(key.into())),
        _ => Err(InvalidTemplate::UnknownField(format!("{{{name}}}"))),
    }
}

/// Reads off, from either end, each piece whose extent is certain. What remains must be one piece,
/// or say nothing of the tenant.
fn keeps_tenants_apart(mut pieces: &[Piece]) -> bool {
    loop {
        pieces = match pieces {
            [first, second, ..] if first.is_set_off_by(second) => &pieces[1..],
            [.., before, last] if last.is_set_off_by(before) => &pieces[..pieces.len() - 1],
            rest => return rest.len() <= 1 || !rest.iter().any(Piece::names_tenant),
        };
    }
}
