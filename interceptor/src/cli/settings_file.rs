//! The file of `--config`.

use anyhow::{Context, Result};

use crate::{settings::arguments, support::files::read_text};

/// Every flag with a long value would not fill a hundredth of it.
const LARGEST_SETTINGS: u64 = 1024 * 1024;

/// Puts the flags of `--config` before those of the command line.
pub fn with_settings_file(typed: &[String]) -> Result<Vec<String>> {
    let Some(file) = arguments::peek(typed, "--config") else {
        return Ok(typed.to_vec());
    };
    let flags = read_text(file.as_ref(), LARGEST_SETTINGS)
        .and_then(|text| arguments::of_settings_file(&text));
    Ok([
        flags.with_context(|| format!("reading {file}"))?,
        typed.to_vec(),
    ]
    .concat())
}
