//! The release build, and the image and archive that are made of it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{
    architecture::Architecture,
    image::{self, Image},
    step, target,
};

/// The product's, too.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Builds these binaries statically, so that they run on any node. Returns their folder.
pub fn build(sh: &Shell, architecture: Architecture, binaries: &[&str]) -> Result<PathBuf> {
    step(format_args!("Building the release for {architecture}"));
    architecture.prepare(sh)?;
    let triple = architecture.target();
    let binaries = binaries.iter().map(|name| format!("--bin={name}"));
    // With a target named, the flag does not reach build scripts and macros.
    cmd!(
        sh,
        "cargo build --locked --release --workspace --exclude xtask --target {triple} {binaries...}"
    )
    .env("RUSTFLAGS", "-Ctarget-feature=+crt-static")
    .quiet()
    .run()?;
    Ok(target(sh).join(triple).join("release"))
}

fn product(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    Ok(build(sh, architecture, &["interceptor"])?.join("interceptor"))
}

/// Writes one image for amd64 and arm64 to `target/dist`.
pub fn image_for_all(sh: &Shell, name: &str) -> Result<PathBuf> {
    let archive = target(sh).join(format!("dist/interceptor-{VERSION}-image.tar"));
    let mut images = Vec::new();
    for &architecture in Architecture::value_variants() {
        images.push((
            architecture,
            Image::interceptor(sh, &product(sh, architecture)?)?,
        ));
    }
    image::save_as_one(&images, name, &archive)?;
    finish(sh, &archive)
}

/// Writes the image for this machine's architecture to `target/dist`.
pub fn image(sh: &Shell, name: &str) -> Result<PathBuf> {
    let archive = target(sh).join(format!(
        "dist/interceptor-{VERSION}-image-{}.tar",
        Architecture::NATIVE
    ));
    Image::interceptor(sh, &product(sh, Architecture::NATIVE)?)?.save(name, &archive)?;
    finish(sh, &archive)
}

/// Writes the release archive to `target/dist`, and returns its path.
pub fn archive(sh: &Shell) -> Result<PathBuf> {
    let binary = product(sh, Architecture::NATIVE)?;
    let name = format!("interceptor-{VERSION}-linux-{}", Architecture::NATIVE);
    let scratch = sh.create_temp_dir()?;
    let parent = scratch.path();
    let root = scratch.path().join(&name);
    sh.copy_file(&binary, sh.create_dir(root.join("bin"))?)?;
    cmd!(sh, "ln -s interceptor {root}/bin/kubectl-interceptor")
        .quiet()
        .run()?;
    cmd!(
        sh,
        "cp -r README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT deploy docs {root}"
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
    finish(sh, &archive)
}

/// Writes the file's checksum beside it, as `sha256sum --check` reads it.
fn finish(sh: &Shell, file: &Path) -> Result<PathBuf> {
    let sum = hex::encode(Sha256::digest(sh.read_binary_file(file)?));
    let name = file.file_name().unwrap_or_default();
    sh.write_file(
        file.with_added_extension("sha256"),
        format!("{sum}  {}\n", name.display()),
    )?;
    println!("{}", file.display());
    Ok(file.into())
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
