//! Builds the committed eBPF objects, byte for byte the same on every machine.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    step, target,
    tools::{self, Source, Tool, tool},
};

/// The product's programs.
pub const OBJECT: &str = "interceptor-ebpf/programs.o";
/// Each binary of the eBPF crate, and where its object is committed.
const OBJECTS: [(&str, &str); 2] = [("programs", OBJECT), ("routing-cni", "tests/routing-cni.o")];

/// The object's bytes depend on these three, and the linker's LLVM must match the compiler's.
const RUST: &str = "1.95.0";
const LINKER: &str = "0.13.0";
const LLVM_STRIP: Tool = tool(
    "llvm-strip-22",
    Source::Conda("llvm", &["llvmdev=22.1"]),
    "LLVM 22 with its development files",
);

/// Builds them, and replaces the committed ones.
pub fn write(sh: &Shell) -> Result<()> {
    build(sh)?;
    OBJECTS
        .iter()
        .try_for_each(|(binary, object)| Ok(sh.write_file(object, stripped(sh, binary)?)?))
}

/// Fails if the committed ones differ from their source, or clippy objects.
pub fn check(sh: &Shell) -> Result<()> {
    build(sh)?;
    for (binary, object) in OBJECTS {
        ensure!(
            stripped(sh, binary)? == sh.read_binary_file(object)?,
            "{object} differs from its source: run `cargo xtask build-ebpf` and commit the result"
        );
    }
    cargo(sh, "clippy", &["--", "-D", "warnings"])
}

fn build(sh: &Shell) -> Result<()> {
    step("Building the eBPF objects");
    let strip = tools::ensure(sh, &LLVM_STRIP)?;
    install_linker(
        sh,
        strip
            .canonicalize()?
            .ancestors()
            .nth(2)
            .context("LLVM has no folder")?,
    )?;
    cargo(sh, "build", &[])
}

fn stripped(sh: &Shell, binary: &str) -> Result<Vec<u8>> {
    let strip = tools::ensure(sh, &LLVM_STRIP)?;
    let built = target(sh).join("bpf/bpfel-unknown-none/ebpf").join(binary);
    let stripped = built.with_extension("o");
    // DWARF goes; BTF, which the loader needs, stays.
    cmd!(sh, "{strip} --strip-debug {built} -o {stripped}")
        .quiet()
        .run()?;
    Ok(sh.read_binary_file(stripped)?)
}

fn cargo(sh: &Shell, command: &str, last: &[&str]) -> Result<()> {
    let _toolchain = toolchain(sh)?.map(|name| sh.push_env("RUSTUP_TOOLCHAIN", name));
    let library = rust_library(sh)?;
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|home| home.join(".cargo")));
    let registries = sh.read_dir(cargo_home.context("HOME is not set")?.join("registry/src"))?;
    let remap = |from: &Path, to: &str| format!("--remap-path-prefix={}={to}", from.display());
    let mut flags = vec![
        "-Clink-arg=--btf".into(),
        r#"--cfg=bpf_target_arch="x86_64""#.into(),
    ];
    flags.push(remap(&sh.current_dir(), "/src"));
    flags.push(remap(&library, "/rust"));
    flags.extend(registries.iter().map(|registry| remap(registry, "/crates")));
    let target = target(sh).join("bpf");
    cmd!(
        sh,
        "cargo {command} --quiet --locked --package interceptor-ebpf --bins --features programs
            --profile ebpf --target bpfel-unknown-none --target-dir {target} -Zbuild-std=core {last...}"
    )
    .env("RUSTC_BOOTSTRAP", "1")
    .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    .quiet()
    .run()?;
    Ok(())
}

/// The toolchain to switch to, unless the current one is right.
fn toolchain(sh: &Shell) -> Result<Option<&'static str>> {
    if cmd!(sh, "rustc --version")
        .read()?
        .starts_with(&format!("rustc {RUST} "))
    {
        return Ok(None);
    }
    cmd!(
        sh,
        "rustup toolchain install {RUST} --profile minimal --component clippy,rust-src"
    )
    .run()
    .with_context(|| {
        format!("the eBPF object is built with Rust {RUST}: install that toolchain")
    })?;
    Ok(Some(RUST))
}

/// The source of the standard library.
pub fn rust_library(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let in_sysroot = Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    let prefix = tools::cache()?.join("rust-src");
    if in_sysroot.exists() {
        return Ok(in_sysroot);
    }
    if !prefix.join(LIBRARY).exists() {
        step("Installing the source of Rust's core library");
        if tools::find(sh, "micromamba").is_none() {
            cmd!(sh, "rustup component add rust-src").run()?;
            return Ok(in_sysroot);
        }
        tools::conda_create(sh, &prefix, &["--no-deps", &format!("rust-src={RUST}")])?;
    }
    Ok(prefix.join(LIBRARY))
}

/// Puts the linker on the shell's `PATH`, built against `llvm`.
fn install_linker(sh: &Shell, llvm: &Path) -> Result<()> {
    let root = tools::cache()?.join("bpf-linker");
    let path = sh.var("PATH")?;
    sh.set_var("PATH", format!("{}/bin:{path}", root.display()));
    if !root.join("bin/bpf-linker").exists() {
        step(format_args!("Installing bpf-linker {LINKER}"));
        cmd!(
            sh,
            "cargo install --quiet --locked bpf-linker@{LINKER} --no-default-features --features llvm-22 --root {root}"
        )
        .env("PATH", format!("{}/bin:{path}", llvm.display()))
        .env("CARGO_ENCODED_RUSTFLAGS", format!("-Clink-arg=-Wl,-rpath,{}/lib", llvm.display()))
        .run()?;
    }
    Ok(())
}
