//! Builds the latest release from git history, for the tests that upgrade from it and go back to it.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{image::Image, step, target};

/// The commit of the latest release.
const COMMIT: &str = "b05771a";

/// Puts its binary and its chart in `stage/released`, and its image beside the others.
pub fn build(sh: &Shell, stage: &Path) -> Result<()> {
    let source = target(sh).join("released").join(COMMIT);
    if !source.exists() {
        let archive = cmd!(sh, "git archive {COMMIT}").output();
        let archive =
            archive.context("this needs the repository's history: run `git fetch --unshallow`")?;
        tar::Archive::new(archive.stdout.as_slice()).unpack(&source)?;
    }
    step(format_args!("Building the release {COMMIT}"));
    {
        let _there = sh.push_dir(&source);
        cmd!(
            sh,
            "cargo build --locked --package interceptor --target-dir target"
        )
        .quiet()
        .run()?;
    }
    let folder = stage.join("released");
    sh.remove_path(&folder)?;
    let binary = sh.create_dir(&folder)?.join("interceptor");
    sh.copy_file(source.join("target/debug/interceptor"), &binary)?;
    cmd!(sh, "cp -r {source}/deploy/chart {folder}")
        .quiet()
        .run()?;
    Image::interceptor(sh, &binary)?.save(
        "local/interceptor:released",
        &stage.join("images/released.tar"),
    )
}
