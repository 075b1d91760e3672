//! Files that people write: settings and manifests.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

use crate::settings::arguments;

/// Every flag with a long value would not fill a hundredth of it.
const LARGEST_SETTINGS: u64 = 1024 * 1024;

/// A file as editors and shells save it: UTF-8, or UTF-16 with its byte order mark.
pub fn read_text(file: &Path, largest: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?
        .take(largest + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= largest,
        "it is larger than {largest} bytes"
    );
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not text in UTF-8 or UTF-16");
    Ok(text.into_owned())
}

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
