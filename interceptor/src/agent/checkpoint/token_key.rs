//! The node's key for IMDSv2 tokens. It has a file of its own, so that tokens outlive a bad checkpoint.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
};

use anyhow::{Context, Result, anyhow};

use crate::support::admin::RunDir;

pub(super) const FILE: &str = "token.key";

pub type TokenKey = [u8; 32];

/// The stored key, or a new one if the node has none.
pub(super) fn of_node(run_dir: &RunDir) -> Result<TokenKey> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.map_err(|_| anyhow!("the kernel gives no random bytes"))?;
    agree_on(run_dir, random.expose()).context("writing the token key")
}

/// Stores `proposed`, unless there is a key already. Returns the one that is stored.
pub(super) fn agree_on(run_dir: &RunDir, proposed: TokenKey) -> io::Result<TokenKey> {
    let path = run_dir.0.join(FILE);
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(&path)?;
    // Two agents that start together must agree on it.
    file.lock()?;
    if let Ok(key) = fs::read(&path)?.try_into() {
        return Ok(key);
    }
    file.set_len(0)?;
    file.write_all(&proposed).map(|()| proposed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_key_is_made_once() {
        let folder = tempfile::tempdir().unwrap();
        let run_dir = RunDir(folder.path().into());
        let key = of_node(&run_dir).unwrap();
        assert_eq!(of_node(&run_dir).unwrap(), key);
        fs::write(folder.path().join(FILE), "short").unwrap();
        assert_ne!(of_node(&run_dir).unwrap(), key);
    }
}
