//! YAML that an administrator wrote, or a tool of theirs.

use serde_json::Value;
pub use serde_saphyr::DuplicateKeyPolicy;
use serde_saphyr::{Error, budget::BudgetBreach};

/// The schemas of custom resources go several times deeper than any other object.
const DEEPEST: usize = 256;

/// What aliases may add to any document, however short.
const SPARE_EVENTS: usize = 20_000;
const SPARE_BYTES: usize = 1024 * 1024;

/// Why a text cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum InvalidYaml {
    #[error("its aliases (`*name`) would make it too large: write out what they stand for")]
    Aliases,
    /// It is worded for whoever wrote the file. The library's own wording is for a programmer.
    #[error("{}", .0.render_with_formatter(&serde_saphyr::UserMessageFormatter))]
    Mistake(Error),
}

impl From<Error> for InvalidYaml {
    fn from(error: Error) -> Self {
        let mut cause = &error;
        while let Error::AliasError { error, .. } = cause {
            cause = error;
        }
        match cause {
            Error::AliasReplayLimitExceeded { .. }
            | Error::Budget {
                breach: BudgetBreach::ScalarBytes { .. },
                ..
            } => Self::Aliases,
            _ => Self::Mistake(error),
        }
    }
}

/// Each document of `text`. Its size is the caller's to limit, and what aliases add is limited here, in proportion.
pub fn documents(
    text: &str,
    duplicate_keys: DuplicateKeyPolicy,
) -> Result<Vec<Value>, InvalidYaml> {
    read(text, duplicate_keys, SPARE_EVENTS + text.len() / 2)
}

/// One of a text's many pieces, if it is valid. It may have no alias, since their allowances would add up.
pub fn fragment(text: &str) -> Option<Value> {
    read(text, DuplicateKeyPolicy::LastWins, 0)
        .ok()?
        .into_iter()
        .next()
}

fn read(
    text: &str,
    duplicate_keys: DuplicateKeyPolicy,
    events_by_alias: usize,
) -> Result<Vec<Value>, InvalidYaml> {
    let options = serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        // The lines around a mistake may hold a secret, and a message must fit one line.
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: events_by_alias,
        },
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: SPARE_BYTES + 16 * text.len(),
            enforce_alias_anchor_ratio: false,
        },
    };
    Ok(serde_saphyr::from_multiple_with_options(text, options)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each level has the one before it ten times.
    fn nested(seed: &str, levels: usize) -> String {
        let level = |index: usize| {
            let earlier = format!("*l{}", index - 1);
            format!(
                "l{index}: &l{index} [{}]\n",
                [earlier.as_str(); 10].join(",")
            )
        };
        format!(
            "l0: &l0 {seed}\n{}",
            String::from_iter((1..=levels).map(level))
        )
    }

    #[test]
    fn aliases_cannot_make_a_short_document_huge() {
        let read = |text: &str| documents(text, DuplicateKeyPolicy::Error);
        assert!(read(&nested("{a: b}", 3)).is_ok());
        for bomb in [nested("{a: b}", 4), nested(&"x".repeat(5000), 3)] {
            let error = read(&bomb).err().unwrap().to_string();
            assert!(error.contains("its aliases"), "{error}");
        }
    }
}
