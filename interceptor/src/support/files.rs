//! Files that people write.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Result, ensure};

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
