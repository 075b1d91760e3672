//! The limits that STS's API model puts on parameters.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

/// The form fields of one call.
pub type Parameters = BTreeMap<String, String>;

/// Fails as STS would with a `ValidationError`.
pub fn check(parameters: &Parameters, longest_session: u64) -> Result<()> {
    const NAME: &str = "_+=,.@-";
    const TAG: &str = " _.:/=+-@";
    ensure!(
        parameters.contains_key("RoleArn") && parameters.contains_key("RoleSessionName"),
        "a parameter is missing"
    );
    for (name, value) in parameters {
        let (lengths, others) = match name.split('.').collect::<Vec<_>>()[..] {
            ["RoleArn"] | ["PolicyArns", .., "arn"] => (20..=2048, None),
            ["RoleSessionName" | "SourceIdentity"] => (2..=64, Some(NAME)),
            ["ExternalId"] => (2..=1224, Some("_+=,.@-:/")),
            ["Tags", .., "Key"] | ["TransitiveTagKeys", ..] => (1..=128, Some(TAG)),
            ["Tags", .., "Value"] => (0..=256, Some(TAG)),
            _ => (1..=20000, None),
        };
        ensure!(
            lengths.contains(&value.chars().count()),
            "{name} must have a length in {lengths:?}"
        );
        let allowed = |character: char| {
            character.is_ascii_alphanumeric()
                || others.is_none_or(|others| others.contains(character))
        };
        ensure!(
            value.chars().all(allowed),
            "{name} has a character that is not allowed"
        );
    }
    ensure!(
        (900..=longest_session).contains(&seconds(parameters)),
        "DurationSeconds must be 900 to {longest_session}"
    );
    let policies = || {
        parameters
            .iter()
            .filter(|(name, _)| name.starts_with("Policy"))
    };
    ensure!(
        policies().count() <= 11
            && policies().map(|(_, policy)| policy.len()).sum::<usize>() <= 2048,
        "the policies are too large"
    );
    if let Some(policy) = parameters.get("Policy") {
        serde_json::from_str::<serde_json::Value>(policy)?;
    }
    Ok(())
}

/// AWS does not say how it packs policies and tags, so this limit is made up.
pub fn is_packed_too_large(parameters: &Parameters) -> bool {
    let packed = parameters
        .iter()
        .filter(|(name, _)| name.starts_with("Policy") || name.starts_with("Tags"));
    packed.map(|(_, value)| value.len()).sum::<usize>() > 3000
}

/// The session's length that is asked for.
pub fn seconds(parameters: &Parameters) -> u64 {
    parameters
        .get("DurationSeconds")
        .map_or(3600, |seconds| seconds.parse().unwrap_or(0))
}
