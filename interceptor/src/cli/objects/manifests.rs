//! The objects of manifest files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::tidy;
use crate::{
    support::files::read_text,
    support::yaml::{self, DuplicateKeyPolicy},
};

/// It is read whole, and takes several times its size once parsed. 150,000 pods fit.
const LARGEST_FILE: u64 = 2 * 1024 * 1024 * 1024;

/// Files, folders of them, or `-` for standard input. An object with no namespace is in this one.
pub fn of_files(paths: &[PathBuf], namespace: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for path in paths {
        if path.is_dir() {
            let is_manifest = |path: &Path| {
                path.is_dir()
                    || path.extension().is_some_and(|extension| {
                        ["yaml", "yml", "json"]
                            .iter()
                            .any(|known| extension.eq_ignore_ascii_case(known))
                    })
            };
            let mut inside: Vec<_> = fs::read_dir(path)?
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| is_manifest(path))
                .collect();
            inside.sort();
            objects.extend(of_files(&inside, namespace)?);
        } else {
            let file = if path == "-" {
                Path::new("/dev/stdin")
            } else {
                path
            };
            let documents = read_text(file, LARGEST_FILE).and_then(|text| parse(&text));
            objects.extend(documents.with_context(|| format!("reading {}", path.display()))?);
        }
    }
    for metadata in objects
        .iter_mut()
        .filter_map(|object| object.get_mut("metadata")?.as_object_mut())
    {
        metadata.entry("namespace").or_insert(namespace.into());
    }
    Ok(objects)
}

fn parse(text: &str) -> Result<Vec<Value>> {
    // Many charts repeat a label, and kubectl takes the last.
    let documents = serde_json::from_str(text)
        .map(|document| vec![document])
        .or_else(|_| yaml::documents(text, DuplicateKeyPolicy::LastWins))?;
    let unlisted =
        |mut document: Value| match document.get_mut("items").and_then(Value::as_array_mut) {
            Some(items) => std::mem::take(items),
            None => vec![document],
        };
    let mut objects: Vec<_> = documents
        .into_iter()
        .flat_map(unlisted)
        .filter(Value::is_object)
        .collect();
    objects.iter_mut().for_each(tidy);
    Ok(objects)
}
