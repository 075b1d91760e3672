//! The checkpoint's file in the run folder, which is root-only and in memory.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Seek, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::Result;
use tracing::error;

use super::token_key;
use crate::{
    formats::{checkpoint::Checkpoint, history::History},
    support::admin::RunDir,
};

pub(super) const FILE: &str = "checkpoint.json";
/// The next checkpoint, while it is being written.
pub const UNFINISHED: &str = "checkpoint.json.new";
pub(super) const SET_ASIDE: &str = "checkpoint.unusable";

/// One that cannot be trusted whole is set aside, and the agent starts as if there were none.
pub fn read(run_dir: &RunDir) -> Checkpoint {
    let file = run_dir.0.join(FILE);
    parse(&file).unwrap_or_else(|why| {
        if file.exists() {
            let aside = run_dir.0.join(SET_ASIDE);
            error!(why = format!("{why:#}"), moved_to = %aside.display(), "the checkpoint is unusable");
            let _ = fs::rename(file, aside);
        }
        Checkpoint::default()
    })
}

fn parse(file: &Path) -> Result<Checkpoint> {
    Ok(Checkpoint::parse(&fs::read(file)?)?)
}

/// The checkpoint's histories, or none. This changes nothing, even if it is unusable.
pub fn histories(run_dir: &RunDir) -> Vec<History> {
    parse(&run_dir.0.join(FILE))
        .unwrap_or_default()
        .histories
        .pods
}

/// Even when this fails, no older checkpoint is left to be believed.
pub(super) fn save(checkpoint: &Checkpoint, run_dir: &RunDir) -> io::Result<()> {
    let (file, unfinished) = (run_dir.0.join(FILE), run_dir.0.join(UNFINISHED));
    let saved = overwrite(&unfinished, checkpoint).and_then(|()| fs::rename(&unfinished, &file));
    if saved.is_err() {
        let _ = fs::remove_file(unfinished);
        // On a full disk, the old file's own blocks are all the room there is.
        let _ = overwrite(&file, checkpoint)
            .or_else(|_| overwrite(&file, &checkpoint.rules_alone()))
            .or_else(|_| fs::remove_file(&file));
    }
    saved
}

fn overwrite(path: &Path, checkpoint: &Checkpoint) -> io::Result<()> {
    let mut options = File::options();
    options.write(true).create(true).truncate(false).mode(0o600);
    let mut writer = BufWriter::new(options.open(path)?);
    serde_json::to_writer(&mut writer, checkpoint)?;
    writer.flush()?;
    let length = writer.stream_position()?;
    writer.get_ref().set_len(length)
}

/// Whether something has deleted the checkpoint or the token key.
pub(super) fn is_missing(run_dir: &RunDir) -> bool {
    let exists = |file| run_dir.0.join(file).exists();
    !exists(FILE) || !exists(token_key::FILE)
}

/// Removes every file that holds a secret.
pub fn remove(run_dir: &RunDir) {
    for file in [FILE, UNFINISHED, SET_ASIDE, token_key::FILE] {
        let _ = fs::remove_file(run_dir.0.join(file));
    }
}
