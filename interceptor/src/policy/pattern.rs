//! A namespace's `allowed-roles` and `permitted`, compiled.

use regex_lite::{Regex, RegexBuilder};
use wildmatch::WildMatchPattern;

use super::{
    AllowedRoles, Permissions, Permitted,
    annotation::{self, InvalidValue},
};
use crate::model::{Base, RoleArn, arn, quote};

/// `*` is the only wildcard.
type Glob = WildMatchPattern<'*', '\0'>;

/// What the expressions of one annotation may take together, besides [`BYTES_PER_CHARACTER`].
/// It bounds their memory, and with it the time of a match.
const COMPILED_BYTES: usize = 256 * 1024;
/// Enough for an expression that repeats nothing a counted number of times.
const BYTES_PER_CHARACTER: usize = 128;
/// More than fit in an annotation, unless they are a few letters each.
const MOST_EXPRESSIONS: usize = 1024;
/// How many of a list's patterns a refusal shows.
const SHOWN_PATTERNS: usize = 8;

/// How a rule judged a role, with the exact strings that were compared.
pub enum Judgement {
    Allowed(String),
    NotAllowed(String),
}

/// One annotation of a namespace.
pub enum Rule {
    List(Vec<Pattern>),
    Expression {
        regex: Regex,
        format: Permitted,
        /// The profile made white space at its ends a part of it.
        is_padded: bool,
    },
    /// It allows nothing, for this reason.
    Unusable(InvalidValue),
}

/// One item of `allowed-roles`. A broken one matches nothing, and spoils no other.
pub enum Pattern {
    Glob(String, Glob),
    Regex(Regex),
    Broken(InvalidValue),
}

impl Rule {
    /// Reads `allowed-roles`.
    pub fn list(typed: &str, settings: &Permissions, base: Option<&Base>) -> Self {
        let items = if settings.exact {
            annotation::json_list(typed)
        } else {
            annotation::list(typed)
        };
        let items = match items {
            Ok(items) => items,
            Err(why) => return Self::Unusable(why),
        };
        let is_regexp = settings.allowed_roles == AllowedRoles::Regexp;
        if is_regexp && items.len() > MOST_EXPRESSIONS {
            return Self::Unusable(InvalidValue::TooManyExpressions(MOST_EXPRESSIONS));
        }
        let pattern = |item: &String| {
            let text = with_base(item, settings.exact, base);
            if !is_regexp {
                return Pattern::Glob(quote(&text), Glob::new(&text));
            }
            if item.is_empty() {
                return Pattern::Broken(InvalidValue::EmptyExpression);
            }
            compile(&text, COMPILED_BYTES / items.len())
                .map_or_else(Pattern::Broken, Pattern::Regex)
        };
        Self::List(items.iter().map(pattern).collect())
    }

    /// Reads `permitted`.
    pub fn expression(typed: &str, settings: &Permissions) -> Self {
        let trimmed = match annotation::bounded(typed) {
            Ok(trimmed) => trimmed,
            Err(why) => return Self::Unusable(why),
        };
        let expression = if settings.exact { typed } else { trimmed };
        let anchored = match settings.permitted {
            Permitted::KiamV4 => format!("^{expression}$"),
            Permitted::KiamV4Unanchored | Permitted::KiamV3 => expression.into(),
            Permitted::Whole | Permitted::Ignore => format!("^(?:{expression})$"),
        };
        // Alone first: `a)|(b` would slip out of the group that anchors it.
        match compile(expression, COMPILED_BYTES).and_then(|_| compile(&anchored, COMPILED_BYTES)) {
            Ok(regex) => Self::Expression {
                regex,
                format: settings.permitted,
                is_padded: expression != trimmed,
            },
            Err(error) => Self::Unusable(error),
        }
    }

    /// Whether it allows the role, and why.
    pub fn judge(&self, role: &RoleArn, base: Option<&Base>) -> Judgement {
        let arn = role.as_str();
        match self {
            Self::Unusable(why) => Judgement::NotAllowed(why.to_string()),
            Self::List(patterns) => judge_by_list(patterns, arn),
            Self::Expression {
                regex,
                format,
                is_padded,
            } => {
                let subjects = match format {
                    Permitted::KiamV4 | Permitted::KiamV4Unanchored => vec![arn],
                    Permitted::KiamV3 => vec![role.relative_to(base)],
                    Permitted::Whole | Permitted::Ignore => vec![arn, role.relative_to(base)],
                };
                let shown = quote(regex.as_str());
                if let Some(subject) = subjects.iter().find(|subject| regex.is_match(subject)) {
                    return Judgement::Allowed(format!("{shown} matches {}", quote(subject)));
                }
                let subjects: Vec<_> = subjects.into_iter().map(quote).collect();
                let hint = if *is_padded {
                    " (the white space around it counts in this profile)"
                } else {
                    ""
                };
                Judgement::NotAllowed(format!(
                    "{shown} does not match {}{hint}",
                    subjects.join(" or ")
                ))
            }
        }
    }
}

fn judge_by_list(patterns: &[Pattern], arn: &str) -> Judgement {
    if let Some(pattern) = patterns.iter().find(|pattern| pattern.matches(arn)) {
        return Judgement::Allowed(format!("{} matches {}", pattern.shown(), quote(arn)));
    }
    let mut tried: Vec<_> = patterns
        .iter()
        .take(SHOWN_PATTERNS)
        .map(Pattern::shown)
        .collect();
    if patterns.len() > SHOWN_PATTERNS {
        tried.push(format!("and {} more", patterns.len() - SHOWN_PATTERNS));
    }
    Judgement::NotAllowed(format!(
        "{} matches none of [{}]",
        quote(arn),
        tried.join(", ")
    ))
}

impl Pattern {
    fn matches(&self, arn: &str) -> bool {
        match self {
            Self::Glob(_, glob) => glob.matches(arn),
            Self::Regex(regex) => regex.is_match(arn),
            Self::Broken(_) => false,
        }
    }

    fn shown(&self) -> String {
        match self {
            Self::Glob(quoted, _) => quoted.clone(),
            Self::Regex(regex) => quote(regex.as_str()),
            Self::Broken(why) => format!("({why})"),
        }
    }
}

/// Puts the base before a pattern that is no ARN. If it must be `exact`, nothing else is repaired.
fn with_base(pattern: &str, exact: bool, base: Option<&Base>) -> String {
    if !exact {
        arn::expand(pattern, base)
    } else if pattern.to_lowercase().starts_with("arn:") {
        pattern.into()
    } else {
        format!("{}{pattern}", base.map_or("", Base::as_str))
    }
}

fn compile(expression: &str, allowance: usize) -> Result<Regex, InvalidValue> {
    let limit = (allowance + BYTES_PER_CHARACTER * expression.len()).min(COMPILED_BYTES);
    let compiled = RegexBuilder::new(expression).size_limit(limit).build();
    compiled.map_err(|cause| InvalidValue::BrokenExpression {
        quoted: quote(expression),
        cause: cause.to_string(),
    })
}
