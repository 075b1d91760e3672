//! The processors that Interceptor is built for.

use std::fmt;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    ebpf,
    tools::{self, Source, Tool, tool},
};

/// Named as images and Debian name them.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// This machine's.
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// Rust's name for it.
    pub fn target(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64-unknown-linux-gnu",
            Self::Arm64 => "aarch64-unknown-linux-gnu",
        }
    }

    /// Lets this shell's cargo build for it.
    pub fn prepare(self, sh: &Shell) -> Result<()> {
        if self == Self::NATIVE {
            return Ok(());
        }
        let target = self.target();
        provide_standard_library(sh, target)?;
        let linker = self.cross_compiler();
        tools::ensure(sh, &linker)?;
        let variable = format!(
            "CARGO_TARGET_{}_LINKER",
            target.to_uppercase().replace('-', "_")
        );
        sh.set_var(variable, linker.program);
        Ok(())
    }

    fn cross_compiler(self) -> Tool {
        let (program, packages): (_, &[_]) = match self {
            Self::Amd64 => (
                "x86_64-linux-gnu-gcc",
                &["gcc-x86-64-linux-gnu", "libc6-dev-amd64-cross"],
            ),
            Self::Arm64 => (
                "aarch64-linux-gnu-gcc",
                &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
            ),
        };
        tool(
            program,
            Source::Debian(packages),
            "that cross-compiler, with a static glibc",
        )
    }
}

/// Installs it for another `target`. Where rustup cannot, this shell's cargo builds it from source.
pub fn provide_standard_library(sh: &Shell, target: &str) -> Result<()> {
    let install = cmd!(sh, "rustup --quiet target add {target}");
    if install.quiet().ignore_stderr().run().is_err() {
        sh.set_var("RUSTC_BOOTSTRAP", "1");
        sh.set_var("CARGO_UNSTABLE_BUILD_STD", "std,panic_abort");
        sh.set_var("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::rust_library(sh)?);
    }
    Ok(())
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}
