//! Reads a kubeconfig as kubectl does.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kube::config::Kubeconfig;

use crate::support::{
    files::read_text,
    yaml::{self, DuplicateKeyPolicy},
};

/// Room for thousands of clusters.
const LARGEST: u64 = 16 * 1024 * 1024;

/// The `named` file, or else those of `KUBECONFIG`, or else `~/.kube/config`.
pub fn read(named: Option<&Path>) -> Result<Kubeconfig> {
    let mut files = named.map_or_else(usual_files, |file| vec![file.into()]);
    files.retain(|file| named.is_some() || file.exists());
    let first = files.first().context("there is no kubeconfig")?;
    files[1..].iter().try_fold(
        read_one(first)?,
        |all, file| Ok(all.merge(read_one(file)?)?),
    )
}

fn usual_files() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    }
}

fn read_one(file: &Path) -> Result<Kubeconfig> {
    let read = || {
        // kube's own limit lets aliases take hundreds of megabytes. A pipe can be read only once.
        if file.is_file() {
            let text = read_text(file, LARGEST)?;
            yaml::documents(&text, DuplicateKeyPolicy::LastWins)?;
        }
        anyhow::Ok(Kubeconfig::read_from(file)?)
    };
    read().with_context(|| format!("reading {}", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_of(text: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        format!("{:#}", read(Some(file.path())).unwrap_err())
    }

    #[test]
    fn nested_aliases_are_refused() {
        let mut text = "l0: &l0 {a: b}\n".to_owned();
        for level in 1..=4 {
            let earlier = format!("*l{},", level - 1).repeat(10);
            text += &format!("l{level}: &l{level} [{earlier}]\n");
        }
        assert!(error_of(&text).contains("its aliases"));
    }

    #[test]
    fn a_mistake_shows_no_token() {
        let error = error_of("users:\n- user: {token: SECRET\n  name: ]\n");
        assert!(
            error.contains("line") && !error.contains("SECRET"),
            "{error}"
        );
    }
}
