//! The release build, and the image and archive that are made of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{
    image::{self, Image},
    step, target,
};

/// The product's, too.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Builds these binaries statically, so that they run on any node. Returns their folder.
pub fn build(sh: &Shell, binaries: &[&str]) -> Result<PathBuf> {
    step("Building the release");
    let about = cmd!(sh, "rustc --version --verbose").read()?;
    let host = about
        .lines()
        .find_map(|line| line.strip_prefix("host: "))
        .context("rustc names no host")?;
    let binaries = binaries.iter().map(|name| format!("--bin={name}"));
    // With a target named, the flag does not reach build scripts and macros.
    cmd!(
        sh,
        "cargo build --locked --release --workspace --exclude xtask --target {host} {binaries...}"
    )
    .env("RUSTFLAGS", "-Ctarget-feature=+crt-static")
    .quiet()
    .run()?;
    Ok(target(sh).join(host).join("release"))
}

/// Writes the image to `target/dist`.
pub fn image(sh: &Shell, name: &str) -> Result<()> {
    let archive = target(sh).join(format!(
        "dist/interceptor-{VERSION}-image-{}.tar",
        image::architecture()
    ));
    Image::interceptor(sh, &build(sh, &["interceptor"])?.join("interceptor"))?
        .save(name, &archive)?;
    finish(sh, &archive)
}

/// Writes the release archive to `target/dist`, and returns its path.
pub fn archive(sh: &Shell) -> Result<PathBuf> {
    let binary = build(sh, &["interceptor"])?.join("interceptor");
    let name = format!("interceptor-{VERSION}-linux-{}", image::architecture());
    let scratch = sh.create_temp_dir()?;
    let parent = scratch.path();
    let root = scratch.path().join(&name);
    sh.copy_file(&binary, sh.create_dir(root.join("bin"))?)?;
    cmd!(sh, "ln -s interceptor {root}/bin/kubectl-interceptor")
        .quiet()
        .run()?;
    cmd!(
        sh,
        "cp -r README.md LICENSE-APACHE LICENSE-MIT deploy docs {root}"
    )
    .quiet()
    .run()?;
    for shell in ["bash", "fish", "zsh"] {
        sh.write_file(
            root.join(format!("completions/interceptor.{shell}")),
            cmd!(sh, "{binary} completions {shell}").read()?,
        )?;
    }
    let archive = sh
        .create_dir(target(sh).join("dist"))?
        .join(format!("{name}.tar.gz"));
    cmd!(
        sh,
        "tar --create --gzip --sort=name --owner=0 --group=0 --file {archive} -C {parent} {name}"
    )
    .quiet()
    .run()?;
    finish(sh, &archive).map(|()| archive)
}

/// Writes the file's checksum beside it, as `sha256sum --check` reads it.
fn finish(sh: &Shell, file: &Path) -> Result<()> {
    let sum = hex::encode(Sha256::digest(sh.read_binary_file(file)?));
    let name = file.file_name().unwrap_or_default();
    sh.write_file(
        file.with_added_extension("sha256"),
        format!("{sum}  {}\n", name.display()),
    )?;
    println!("{}", file.display());
    Ok(())
}

/// Installs the product in both ways that users have, for the `installed` test.
pub fn install_both(sh: &Shell, into: &Path) -> Result<()> {
    let archive = archive(sh)?;
    let unpacked = sh.create_dir(into.join("archive"))?;
    cmd!(
        sh,
        "tar --extract --strip-components=1 --file {archive} -C {unpacked}"
    )
    .quiet()
    .run()?;
    step("Running `cargo install` on the last commit");
    // The archive has shown that the release profile builds, and the debug one can reuse what is built.
    let checkout = sh.current_dir();
    let builds = target(sh);
    let _outside = sh.push_dir(std::env::temp_dir());
    cmd!(sh, "cargo install --quiet --debug --locked --git file://{checkout} interceptor --root {into}/cargo --target-dir {builds}")
        .run()?;
    Ok(())
}
