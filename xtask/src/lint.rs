//! Every check that runs nothing.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    clients, ebpf, step,
    tools::{self, Source, Tool, tool},
};

const MANIFESTS: &str = "deploy/interceptor.yaml";
const LINTERS: Source = Source::Conda("linters", &["cargo-deny", "actionlint", "shellcheck"]);
const TOOLS: &[Tool] = &[
    tools::HELM,
    tool(
        "promtool",
        Source::Unpacked("prometheus"),
        "promtool (prometheus.io/download)",
    ),
    tool(
        "cargo-deny",
        LINTERS,
        "cargo-deny (`cargo install --locked cargo-deny`)",
    ),
    tool("actionlint", LINTERS, "actionlint"),
    tool("shellcheck", LINTERS, "ShellCheck"),
];

/// Stops at the first that fails.
pub fn run(sh: &Shell) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    step("Linting");
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --quiet --locked --workspace --all-targets --features interceptor-fuzz/fuzzing -- -D warnings").run()?;
    ebpf::check(sh)?;
    cmd!(
        sh,
        "cargo deny --log-level error check --hide-inclusion-graph bans licenses sources"
    )
    .run()?;
    let workflows = sh.read_dir(".github/workflows")?;
    cmd!(sh, "actionlint {workflows...}").quiet().run()?;
    cmd!(sh, "shellcheck .ci/run").run()?;
    let everything = "rbac.reader=true,server.enabled=true,server.webIdentity=true,startupTaint=a,onUninstall=detach,acceptLoss={a},metrics.podMonitor=true,metrics.rules=true,metrics.dashboard=true";
    cmd!(
        sh,
        "helm lint --quiet --strict deploy/chart --set {everything}"
    )
    .run()?;
    cmd!(sh, "promtool check rules deploy/chart/files/alerts.yaml").run()?;
    cmd!(sh, "promtool test rules tests/alerts.yaml").run()?;
    // Helm's releases differ in their blank lines.
    let lines = |text: String| {
        text.lines()
            .filter(|line| !line.trim().is_empty())
            .map(String::from)
            .collect::<Vec<_>>()
    };
    ensure!(
        lines(manifests(sh)?) == lines(sh.read_file(MANIFESTS)?),
        "{MANIFESTS} is out of date: run `cargo xtask manifests`"
    );
    clients::lint(sh)
}

/// Apart from the lints, since its result can change with no change here.
pub fn advisories(sh: &Shell) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    Ok(cmd!(sh, "cargo deny check advisories").run()?)
}

/// Compiles the commands for macOS. Linking them would need Apple's SDK.
pub fn check_macos(sh: &Shell) -> Result<()> {
    const TARGET: &str = "aarch64-apple-darwin";
    // ring has C in it, and Zig has the system's headers.
    const ZIG: Tool = tool("zig", Source::Conda("zig", &["zig"]), "Zig (ziglang.org)");
    tools::ensure(sh, &ZIG)?;
    crate::architecture::provide_standard_library(sh, TARGET)?;
    cmd!(
        sh,
        "cargo check --quiet --locked --package interceptor --target {TARGET}"
    )
    .env("CC_aarch64_apple_darwin", "zig cc -target aarch64-macos")
    .env("AR_aarch64_apple_darwin", "zig ar")
    // Zig does not know Rust's name for the target.
    .env("CRATE_CC_NO_DEFAULTS", "1")
    .run()?;
    Ok(())
}

/// Replaces the committed manifests.
pub fn write_manifests(sh: &Shell) -> Result<()> {
    tools::ensure(sh, &tools::HELM)?;
    Ok(sh.write_file(MANIFESTS, manifests(sh)?)?)
}

fn manifests(sh: &Shell) -> Result<String> {
    let rendered = cmd!(
        sh,
        "helm template interceptor deploy/chart --namespace kube-system --skip-tests"
    )
    .read()?;
    let of_helm = |line: &&str| {
        line.starts_with("# Source:")
            || line.contains("helm.sh/")
            || line.ends_with("managed-by: Helm")
    };
    let plain: Vec<_> = rendered
        .lines()
        .filter(|line| !of_helm(line) && !line.trim().is_empty())
        .collect();
    Ok(format!(
        "# Made from the chart by `cargo xtask manifests`. Set the image before you apply it.\n{}\n",
        plain.join("\n")
    ))
}
