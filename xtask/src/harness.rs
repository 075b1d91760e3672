//! Prepares what the harness runs, then starts it as root. Everything is downloaded and built here,
//! since the harness has no network.

use std::{
    ffi::OsStr,
    fs,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{Exit, image::Image, step, target, tools};

/// A folder of binaries and images for the harness.
pub struct Stage {
    pub folder: PathBuf,
}

impl Stage {
    pub fn prepare(sh: &Shell, release: bool) -> Result<Self> {
        tools::ensure_all(sh, tools::RIG)?;
        tools::ensure_all(sh, tools::NODE)?;
        step("Building the agent and the harness");
        let (profile, folder) = if release { ("release", "release") } else { ("dev", "debug") };
        cmd!(sh, "cargo build --locked --workspace --exclude xtask --profile {profile}").quiet().run()?;
        let stage = Self { folder: target(sh).join(folder) };
        let agent = stage.folder.join("interceptor");
        stage.image("interceptor", "local/interceptor:test", &agent, || Image::interceptor(sh, &agent))?;
        stage.image("tools", "local/tools:1", &stage.folder.join("probe"), || stage.tools_image(sh))?;
        Ok(stage)
    }

    /// Saves an image as `images/FILE.tar`, unless it is newer than the binary that it carries.
    pub fn image(
        &self,
        file: &str,
        name: &str,
        binary: &Path,
        make: impl FnOnce() -> Result<Image>,
    ) -> Result<()> {
        let archive = self.folder.join(format!("images/{file}.tar"));
        let modified = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
        if modified(&archive) < modified(binary) {
            step(format_args!("Making the image {name}"));
            let unfinished = archive.with_extension("new");
            make()?.save(name, &unfinished)?;
            fs::rename(unfinished, archive)?;
        }
        Ok(())
    }

    fn tools_image(&self, sh: &Shell) -> Result<Image> {
        let found = |program| tools::find(sh, program).with_context(|| format!("{program} is missing"));
        let busybox = found("busybox")?;
        let mut image = Image::running(&["/bin/probe", "idle"]);
        for applet in cmd!(sh, "{busybox} --list").read()?.lines() {
            image.link(format!("/bin/{applet}"), "busybox");
        }
        image.program(sh, &busybox, "/bin/busybox")?;
        image.program(sh, &found("curl")?, "/bin/curl")?;
        image.program(sh, &self.folder.join("probe"), "/bin/probe")?;
        image.file("/tmp/.keep", Vec::new(), 0o644);
        Ok(image)
    }

    /// Runs the harness with the terminal, and fails with its exit status.
    pub fn run(&self, sh: &Shell, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<()> {
        // Ctrl-C reaches the harness too: outlive it, so that it has cleaned up when we return.
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::new(AtomicBool::new(false)))?;
        let harness = tools::as_root(sh, self.folder.join("harness"))?;
        let mut harness = Command::from(harness.env("INTERCEPTOR_CHECKOUT", sh.current_dir()).args(args));
        let status =
            harness.current_dir(std::env::current_dir()?).status().context("starting the harness")?;
        match status.code().or(status.signal().map(|signal| 128 + signal)) {
            Some(0) => Ok(()),
            code => Err(Exit(code.unwrap_or(1) as u8).into()),
        }
    }
}
