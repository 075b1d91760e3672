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

use crate::{
    Exit, architecture::Architecture, clients, ebpf, image::Image, release, step, target, tools,
};

/// A folder of binaries and images for the harness.
pub struct Stage {
    pub folder: PathBuf,
}

impl Stage {
    /// What the rig needs.
    pub fn for_rig(sh: &Shell, release: bool) -> Result<Self> {
        tools::ensure_all(sh, tools::RIG)?;
        if release {
            return Ok(Self {
                folder: release::build(
                    sh,
                    Architecture::NATIVE,
                    &["interceptor", "harness", "probe", "rust-sdk"],
                )?,
            });
        }
        step("Building the agent and the harness");
        cmd!(sh, "cargo build --locked --workspace --exclude xtask")
            .quiet()
            .run()?;
        Ok(Self {
            folder: target(sh).join("debug"),
        })
    }

    /// What a real node needs besides.
    pub fn for_node(sh: &Shell, release: bool) -> Result<Self> {
        tools::ensure_all(sh, tools::NODE)?;
        let stage = Self::for_rig(sh, release)?;
        let agent = stage.folder.join("interceptor");
        stage.image("interceptor", "local/interceptor:test", &agent, || {
            Image::interceptor(sh, &agent)
        })?;
        stage.image(
            "tools",
            "local/tools:1",
            &stage.folder.join("probe"),
            || stage.tools_image(sh),
        )?;
        Ok(stage)
    }

    /// What the scenarios on real nodes need besides.
    pub fn for_scenarios(sh: &Shell, release: bool) -> Result<Self> {
        tools::ensure(sh, &tools::PROMETHEUS)?;
        tools::ensure_all(sh, tools::RUNTIMES)?;
        sh.set_var("INTERCEPTOR_AWS_CLI", clients::aws_cli(sh)?);
        let stage = Self::for_node(sh, release)?;
        // One waits a millisecond longer before it stops doubling, and the verifier refuses the other.
        stage.other_release(sh, "next", |instruction| instruction[6] += 16)?;
        stage.other_release(sh, "broken", |instruction| instruction[0] = 0xff)?;
        Ok(stage)
    }

    /// The product, with one instruction of its eBPF object changed.
    fn other_release(&self, sh: &Shell, tag: &str, change: impl FnOnce(&mut [u8])) -> Result<()> {
        let agent = self.folder.join("interceptor");
        self.image(tag, &format!("local/interceptor:{tag}"), &agent, || {
            let mut binary = sh.read_binary_file(&agent)?;
            let object = sh.read_binary_file(ebpf::OBJECT)?;
            let start = memchr::memmem::find(&binary, &object)
                .context("the agent does not hold the object")?;
            let operand = [250_000_000u32, 249_999_999]
                .iter()
                .find_map(|value| memchr::memmem::find(&object, &value.to_le_bytes()));
            change(
                &mut binary[start + operand.context("the object has no DOUBLING_ENDS_NS")? - 4..],
            );
            let mut image = Image::interceptor(sh, &agent)?;
            image.file("/bin/interceptor", binary, 0o755);
            Ok(image)
        })
    }

    /// Saves an image as `images/FILE.tar`, unless it is newer than the binary that it carries.
    fn image(
        &self,
        file: &str,
        name: &str,
        binary: &Path,
        make: impl FnOnce() -> Result<Image>,
    ) -> Result<()> {
        let archive = self.folder.join(format!("images/{file}.tar"));
        let modified = |path: &Path| {
            fs::metadata(path)
                .and_then(|metadata| metadata.modified())
                .ok()
        };
        if modified(&archive) < modified(binary) {
            step(format_args!("Making the image {name}"));
            let unfinished = archive.with_extension(std::process::id().to_string());
            make()?.save(name, &unfinished)?;
            fs::rename(unfinished, archive)?;
        }
        Ok(())
    }

    fn tools_image(&self, sh: &Shell) -> Result<Image> {
        let found =
            |program| tools::find(sh, program).with_context(|| format!("{program} is missing"));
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
        signal_hook::flag::register(
            signal_hook::consts::SIGINT,
            Arc::new(AtomicBool::new(false)),
        )?;
        sh.set_var("INTERCEPTOR_CHECKOUT", sh.current_dir());
        let mut harness =
            Command::from(tools::as_root(sh, self.folder.join("harness"))?.args(args));
        let status = harness
            .current_dir(std::env::current_dir()?)
            .status()
            .context("starting the harness")?;
        match status.code().or(status.signal().map(|signal| 128 + signal)) {
            Some(0) => Ok(()),
            code => Err(Exit(code.unwrap_or(1) as u8).into()),
        }
    }
}
