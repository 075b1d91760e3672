//! Annotation values, as people type them.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::{InvalidArn, Narrowing, Texts, arn, is_name_character, quote};

/// The longest list, map, expression or policy that is read.
pub const LONGEST_VALUE: usize = 16 * 1024;
/// STS's limits.
const MOST_POLICY_ARNS: usize = 10;
const MOST_POLICY_CHARACTERS: usize = 2048;
const EXTERNAL_ID_LENGTHS: std::ops::RangeInclusive<usize> = 2..=1224;

/// What is wrong with an annotation's value. Users' text in here has been through `quote`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidValue {
    #[error("it is longer than {LONGEST_VALUE} bytes")]
    TooLong,
    #[error("it is empty")]
    Empty,
    #[error(transparent)]
    Arn(#[from] InvalidArn),
    #[error(r#"{0} is not a list such as ["app", "team-*"]"#)]
    NotList(String),
    #[error(r#"{0} is not a JSON list such as ["app"], and this profile reads no other form"#)]
    NotJsonList(String),
    #[error("{0} is not a map such as {{app: reader, proxy: none}}")]
    NotMap(String),
    /// It never repeats the ID, which some treat as a secret.
    #[error("an external ID has 2 to 1224 letters, digits and _+=,.@:/-")]
    ExternalId,
    #[error("it is not JSON: {0}")]
    NotJson(String),
    #[error("a policy needs a Statement")]
    NoStatement,
    #[error("{0} is not the ARN of a policy")]
    NotPolicyArn(String),
    #[error("it lists {0} policies, and STS takes 1 to {MOST_POLICY_ARNS}")]
    PolicyCount(usize),
    #[error(
        "the policy and the policy ARNs have {0} characters, and STS takes {MOST_POLICY_CHARACTERS}"
    )]
    PoliciesTooLong(usize),
    #[error("{quoted} is a broken regular expression: {cause}")]
    BrokenExpression { quoted: String, cause: String },
    #[error("an empty expression would allow every role")]
    EmptyExpression,
    #[error("it has more than {0} expressions")]
    TooManyExpressions(usize),
    #[error("the pod has no container {0}")]
    NoSuchContainer(String),
    #[error("the pod has more than {0} containers")]
    TooManyContainers(usize),
    #[error("a service account's role cannot be chained")]
    ChainFromWebIdentity,
}

/// Without the white space around it, unless it is empty or too long.
pub fn bounded(text: &str) -> Result<&str, InvalidValue> {
    match text.trim() {
        _ if text.len() > LONGEST_VALUE => Err(InvalidValue::TooLong),
        "" => Err(InvalidValue::Empty),
        text => Ok(text),
    }
}

/// Without anchors and aliases, which could make a short value huge.
fn yaml<T: DeserializeOwned>(text: &str) -> Option<T> {
    let options = || serde_saphyr::options! { budget: serde_saphyr::budget! { max_anchors: 0, max_aliases: 0 } };
    serde_json::from_str(text)
        .ok()
        .or_else(|| serde_saphyr::from_str_with_options(text, options()).ok())
}

/// A list in JSON alone, as the previous tools read it.
pub fn json_list(text: &str) -> Result<Vec<String>, InvalidValue> {
    serde_json::from_str(bounded(text)?).map_err(|_| InvalidValue::NotJsonList(quote(text)))
}

/// A list in JSON or YAML, or with commas or lines between its items.
pub fn list(text: &str) -> Result<Vec<String>, InvalidValue> {
    let text = bounded(text)?;
    if let Some(items) = yaml::<Vec<String>>(text) {
        return Ok(items.iter().map(|item| item.trim().into()).collect());
    }
    // To YAML an unquoted `*` is an alias, so lists of patterns often end up here.
    let inside = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(text);
    let items = inside
        .split([',', '\n'])
        .map(|item| item.trim().trim_start_matches("- ").trim());
    let items: Option<_> = items.filter(|item| !item.is_empty()).map(pattern).collect();
    items.ok_or_else(|| InvalidValue::NotList(quote(text)))
}

/// One item of a loose list, without its quotes.
fn pattern(item: &str) -> Option<String> {
    let unquoted = ['"', '\'']
        .iter()
        .find_map(|&mark| item.strip_prefix(mark)?.strip_suffix(mark))
        .unwrap_or(item);
    let is_allowed = |character| is_name_character(character) || "*/:".contains(character);
    unquoted.chars().all(is_allowed).then(|| unquoted.into())
}

/// A map in JSON or YAML.
pub fn map(text: &str) -> Result<Texts, InvalidValue> {
    yaml(bounded(text)?).ok_or_else(|| InvalidValue::NotMap(quote(text)))
}

/// An empty ID is not sent.
pub fn external_id(text: &str) -> Result<Option<String>, InvalidValue> {
    let is_allowed = |character| is_name_character(character) || ":/".contains(character);
    match text.trim() {
        "" => Ok(None),
        id if EXTERNAL_ID_LENGTHS.contains(&id.len()) && id.chars().all(is_allowed) => {
            Ok(Some(id.into()))
        }
        _ => Err(InvalidValue::ExternalId),
    }
}

/// The policy without its white space, which would count against STS's limit.
pub fn policy_document(text: &str) -> Result<String, InvalidValue> {
    let policy: Value = serde_json::from_str(bounded(text)?)
        .map_err(|error| InvalidValue::NotJson(error.to_string()))?;
    match &policy["Statement"] {
        Value::Array(statements) if !statements.is_empty() => Ok(policy.to_string()),
        Value::Object(_) => Ok(policy.to_string()),
        _ => Err(InvalidValue::NoStatement),
    }
}

/// A list of managed policies.
pub fn policy_arns(text: &str) -> Result<Vec<String>, InvalidValue> {
    let policy = |typed: &String| {
        let policy = arn::expand(typed, None);
        let is_policy = arn::resource(&policy)?.starts_with("policy/")
            && policy.bytes().all(|byte| byte.is_ascii_graphic());
        if is_policy {
            Ok(policy)
        } else {
            Err(InvalidValue::NotPolicyArn(quote(typed)))
        }
    };
    match list(text)? {
        arns if (1..=MOST_POLICY_ARNS).contains(&arns.len()) => arns.iter().map(policy).collect(),
        arns => Err(InvalidValue::PolicyCount(arns.len())),
    }
}

/// Both kinds of session policy, if STS has room for them together.
pub fn narrowing(policy: Option<String>, arns: Vec<String>) -> Result<Narrowing, InvalidValue> {
    match policy
        .iter()
        .chain(&arns)
        .map(|text| text.chars().count())
        .sum()
    {
        ..=MOST_POLICY_CHARACTERS => Ok(Narrowing { policy, arns }),
        length => Err(InvalidValue::PoliciesTooLong(length)),
    }
}
