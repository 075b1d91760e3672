//! Pushes the image, and a chart that names it, to a registry.

use std::{fs::File, path::PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    image::Image,
    release::{self, VERSION},
    step,
    tools::{self, Source, Tool, tool},
};

/// It reads the logins of Docker and its credential helpers, as Helm does.
pub const CRANE: Tool = tool(
    "crane",
    Source::Conda("crane", &["crane"]),
    "crane, of go-containerregistry",
);
/// In the chart's values.
const REPOSITORY: &str = "  repository: interceptor\n";

#[derive(clap::Args)]
pub struct Flags {
    /// A host, with a path if you wish; the image is REGISTRY/interceptor, and the chart REGISTRY/charts/interceptor
    #[arg(value_parser = registry)]
    registry: String,
    /// One image for amd64 and arm64, and not only for this machine's architecture
    #[arg(long)]
    all_architectures: bool,
    /// Put this binary in the image, instead of building one
    #[arg(long, value_name = "FILE", conflicts_with = "all_architectures")]
    binary: Option<PathBuf>,
}

/// The image goes first, so that no chart names one that is missing.
pub fn run(sh: &Shell, flags: &Flags) -> Result<()> {
    tools::ensure_all(sh, &[CRANE, tools::HELM])?;
    let scratch = sh.create_temp_dir()?;
    let scratch = scratch.path();
    let registry = &flags.registry;
    let repository = format!("{registry}/interceptor");
    let name = format!("{repository}:{VERSION}");
    let archive = match &flags.binary {
        Some(binary) => {
            let archive = scratch.join("image.tar");
            Image::interceptor(sh, &std::path::absolute(binary)?)?.save(&name, &archive)?;
            archive
        }
        None if flags.all_architectures => release::image_for_all(sh, &name)?,
        None => release::image(sh, &name)?,
    };
    step(format_args!("Pushing {name}"));
    tar::Archive::new(File::open(archive)?).unpack(scratch.join("image"))?;
    cmd!(sh, "crane push {scratch}/image {name}")
        .quiet()
        .run()
        .context("is there a login, and does the repository exist?")?;

    step("Pushing the chart");
    cmd!(sh, "cp -r deploy/chart {scratch}").quiet().run()?;
    let values = sh.read_file("deploy/chart/values.yaml")?;
    ensure!(
        values.contains(REPOSITORY),
        "the chart's values have no {REPOSITORY:?}"
    );
    let values = values.replacen(REPOSITORY, &format!("  repository: {repository:?}\n"), 1);
    sh.write_file(scratch.join("chart/values.yaml"), values)?;
    cmd!(sh, "helm package {scratch}/chart --destination {scratch}")
        .quiet()
        .ignore_stdout()
        .run()?;
    Ok(cmd!(
        sh,
        "helm push {scratch}/interceptor-{VERSION}.tgz oci://{registry}/charts"
    )
    .quiet()
    .run()?)
}

/// As people copy it. Without a dot or a port, the tools would take the name for a user of a public registry.
fn registry(typed: &str) -> Result<String> {
    let typed = typed.trim();
    let bare = typed.split_once("://").map_or(typed, |(_, rest)| rest);
    let host = bare.split('/').next().unwrap_or_default();
    ensure!(
        host.contains(['.', ':']),
        "it must begin with a host's name"
    );
    Ok(bare.trim_end_matches('/').into())
}
