//! Annotation values, as people type them. An error says what is wrong with the value.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::model::arn;

/// The longest list, map, expression or policy that is read.
pub const LONGEST_VALUE: usize = 16 * 1024;
const LONGEST_QUOTE: usize = 200;

/// A user's text for a message: quoted, with control characters escaped, and not too long.
pub fn quote(text: &str) -> String {
    match text.floor_char_boundary(LONGEST_QUOTE) {
        end if end < text.len() => format!("{:?}...", &text[..end]),
        _ => format!("{text:?}"),
    }
}

/// What IAM allows in role and session names.
pub fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_+=,.@-".contains(character)
}

pub fn bounded(text: &str) -> Result<&str, String> {
    match text.trim() {
        _ if text.len() > LONGEST_VALUE => Err(format!("it is longer than {LONGEST_VALUE} bytes")),
        "" => Err("it is empty".into()),
        text => Ok(text),
    }
}

/// Without anchors and aliases, which could make a short value huge.
fn yaml<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    let options =
        || serde_saphyr::options! { budget: serde_saphyr::budget! { max_anchors: 0, max_aliases: 0 } };
    serde_json::from_str(text).ok().or_else(|| serde_saphyr::from_str_with_options(text, options()).ok())
}

/// A list in JSON alone, as the previous tools read it.
pub fn json_list(text: &str) -> Result<Vec<String>, String> {
    serde_json::from_str(bounded(text)?).map_err(|_| {
        format!(r#"{} is not a JSON list such as ["app"], and this profile reads no other form"#, quote(text))
    })
}

/// A list in JSON or YAML, or with commas or lines between its items.
pub fn list(text: &str) -> Result<Vec<String>, String> {
    let text = bounded(text)?;
    if let Some(items) = yaml::<Vec<String>>(text) {
        return Ok(items.iter().map(|item| item.trim().into()).collect());
    }
    // To YAML an unquoted `*` is an alias, so lists of patterns often end up here.
    let inside = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
    let items = inside.split([',', '\n']).map(|item| item.trim().trim_start_matches("- ").trim());
    let item = |item: &str| {
        let unquoted = ['"', '\''].iter().find_map(|&mark| item.strip_prefix(mark)?.strip_suffix(mark));
        Some(unquoted.unwrap_or(item))
            .filter(|item| item.chars().all(|it| is_name_character(it) || "*/:".contains(it)))
            .map(String::from)
            .ok_or_else(|| format!(r#"{} is not a list such as ["app", "team-*"]"#, quote(text)))
    };
    items.filter(|item| !item.is_empty()).map(item).collect()
}

pub fn map(text: &str) -> Result<BTreeMap<String, String>, String> {
    yaml(bounded(text)?)
        .ok_or_else(|| format!("{} is not a map such as {{app: reader, proxy: none}}", quote(text)))
}

/// An empty ID is not sent. Messages never repeat the ID, which some treat as a secret.
pub fn external_id(text: &str) -> Result<Option<String>, String> {
    match text.trim() {
        "" => Ok(None),
        id if (2..=1224).contains(&id.len())
            && id.chars().all(|it| is_name_character(it) || ":/".contains(it)) =>
        {
            Ok(Some(id.into()))
        }
        _ => Err("an external ID has 2 to 1224 letters, digits and _+=,.@:/-".into()),
    }
}

/// The policy without its white space, which would count against STS's limit.
pub fn policy_document(text: &str) -> Result<String, String> {
    let policy: Value =
        serde_json::from_str(bounded(text)?).map_err(|error| format!("it is not JSON: {error}"))?;
    match &policy["Statement"] {
        Value::Array(statements) if !statements.is_empty() => Ok(policy.to_string()),
        Value::Object(_) => Ok(policy.to_string()),
        _ => Err("a policy needs a Statement".into()),
    }
}

pub fn policy_arns(text: &str) -> Result<Vec<String>, String> {
    let policy = |typed: &String| {
        let policy = arn::expand(typed, None);
        let is_policy =
            arn::resource(&policy)?.starts_with("policy/") && policy.chars().all(|it| it.is_ascii_graphic());
        if is_policy { Ok(policy) } else { Err(format!("{} is not the ARN of a policy", quote(typed))) }
    };
    match list(text)? {
        arns if (1..=10).contains(&arns.len()) => arns.iter().map(policy).collect(),
        arns => Err(format!("it lists {} policies, and STS takes 1 to 10", arns.len())),
    }
}
