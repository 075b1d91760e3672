//! YAML that an administrator wrote, or a tool of theirs.

use serde_json::Value;
pub use serde_saphyr::DuplicateKeyPolicy;

/// The schemas of custom resources go several times deeper than any other object.
const DEEPEST: usize = 256;

/// It is worded for whoever wrote the file. The library's own wording is for a programmer.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.render_with_formatter(&serde_saphyr::UserMessageFormatter))]
pub struct InvalidYaml(serde_saphyr::Error);

/// Each document of `text`. Its size is the caller's to limit, and only aliases have a limit here.
pub fn documents(
    text: &str,
    duplicate_keys: DuplicateKeyPolicy,
) -> Result<Vec<Value>, InvalidYaml> {
    let options = serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(InvalidYaml)
}
