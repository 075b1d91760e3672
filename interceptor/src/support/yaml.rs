//! YAML that an administrator wrote, or a tool of theirs.

use serde_json::Value;
pub use serde_saphyr::DuplicateKeyPolicy;

/// The schemas of custom resources go several times deeper than any other object.
const DEEPEST: usize = 256;

/// What aliases may add to any document, however short.
const SPARE_EVENTS: usize = 20_000;
const SPARE_BYTES: usize = 1024 * 1024;

/// It is worded for whoever wrote the file. The library's own wording is for a programmer.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.render_with_formatter(&serde_saphyr::UserMessageFormatter))]
pub struct InvalidYaml(serde_saphyr::Error);

/// Each document of `text`. Its size is the caller's to limit, and what aliases add is limited here, in proportion.
pub fn documents(
    text: &str,
    duplicate_keys: DuplicateKeyPolicy,
) -> Result<Vec<Value>, InvalidYaml> {
    let options = serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: SPARE_EVENTS + text.len() / 2,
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
    serde_saphyr::from_multiple_with_options(text, options).map_err(InvalidYaml)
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
            assert!(error.contains("too large or too complex"), "{error}");
        }
    }
}
