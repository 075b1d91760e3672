//! Builds and lints the small programs that put real AWS SDKs in test pods.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    step, target,
    tools::{self, Source, Tool, tool},
};

const SOURCE: &str = "tests/clients";
/// Some of the real parts are built with it too.
pub const GO: Tool = tool("go", Source::Conda("go", &["go-nocgo"]), "Go 1.26 or later");
const TOOLS: &[Tool] = &[
    GO,
    tool(
        "mvn",
        Source::Debian(&["maven", "default-jdk-headless"]),
        "Maven and a JDK 17",
    ),
    tool(
        "npm",
        Source::Conda("nodejs", &["nodejs"]),
        "Node.js 20 or later",
    ),
    PYTHON,
];
const PYTHON: Tool = tool(
    "python3",
    Source::Debian(&["python3-venv"]),
    "Python 3.10 or later",
);

const PHPCS: Tool = tool(
    "phpcs",
    Source::Debian(&["php-codesniffer"]),
    "PHP_CodeSniffer",
);
const RUBOCOP: Tool = tool("rubocop", Source::Debian(&["rubocop"]), "RuboCop");
/// AWS's own mock of the metadata service.
const METADATA_MOCK: &str = "github.com/aws/amazon-ec2-metadata-mock/cmd/ec2-metadata-mock@v1.13.0";

/// The AWS CLI v2. Another `aws` on `PATH` may be version 1.
pub fn aws_cli(sh: &Shell) -> Result<PathBuf> {
    let is_v2 = |aws: &PathBuf| {
        cmd!(sh, "{aws} --version")
            .read()
            .is_ok_and(|version| version.starts_with("aws-cli/2"))
    };
    let prefix = tools::cache()?.join("awscli");
    if let Some(found) = [Some(prefix.join("bin/aws")), tools::find(sh, "aws")]
        .into_iter()
        .flatten()
        .find(is_v2)
    {
        return Ok(found);
    }
    step("Installing the AWS CLI v2");
    tools::conda_create(sh, &prefix, &["awscli>=2"])
        .map_err(|error| error.context("install the AWS CLI v2"))?;
    Ok(prefix.join("bin/aws"))
}

/// Each client goes in a folder of its own below `into`.
pub fn build(sh: &Shell, into: &Path) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    step("Building the SDK clients");
    python(sh, &into.join("python"), "requirements.txt")?;
    javascript(sh, &into.join("javascript"))?;
    cmd!(sh, "go build -C {SOURCE}/go -o {into}/go-client")
        .env("CGO_ENABLED", "0")
        .run()?;
    if cmd!(sh, "ruby -r aws-sdk-core -e exit")
        .quiet()
        .ignore_stderr()
        .run()
        .is_err()
    {
        tools::apt_install(sh, &["ruby", "ruby-aws-sdk-core", "ruby-rexml"])
            .context("install Ruby and the gem aws-sdk-core")?;
    }
    if !Path::new("/usr/share/php/AsyncAws/Core/autoload.php").exists() {
        tools::apt_install(
            sh,
            &["php-cli", "php-async-aws-core", "php-symfony-http-client"],
        )
        .context("install PHP and AsyncAws")?;
    }
    maven(sh, &into.join("java"), "dependency:copy-dependencies")
}

/// Puts a Python that has AWS's C runtime in `into/crt`.
pub fn c_runtime(sh: &Shell, into: &Path) -> Result<()> {
    tools::ensure(sh, &PYTHON)?;
    python(sh, &into.join("crt"), "crt-requirements.txt").map(drop)
}

/// Puts AWS's mock of the metadata service in `into`.
pub fn metadata_mock(sh: &Shell, into: &Path) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    Ok(cmd!(sh, "go install {METADATA_MOCK}")
        .env("GOBIN", into)
        .env("CGO_ENABLED", "0")
        .run()?)
}

/// Each with its language's usual linter.
pub fn lint(sh: &Shell) -> Result<()> {
    tools::ensure_all(sh, TOOLS)?;
    let into = target(sh).join("lint");
    let python = python(sh, &into.join("python"), "lint-requirements.txt")?;
    cmd!(sh, "{python} -m ruff check --no-cache {SOURCE}/python").run()?;
    cmd!(
        sh,
        "{python} -m ruff format --no-cache --check {SOURCE}/python"
    )
    .run()?;
    cmd!(
        sh,
        "{python} -m mypy --strict --cache-dir={into}/mypy {SOURCE}/python"
    )
    .run()?;
    let javascript = javascript(sh, &into.join("javascript"))?;
    cmd!(sh, "npm run --silent --prefix {javascript} lint").run()?;
    let unformatted = cmd!(sh, "gofmt -l {SOURCE}/go").read()?;
    ensure!(unformatted.is_empty(), "run gofmt on {unformatted}");
    cmd!(sh, "go vet -C {SOURCE}/go")
        .env("CGO_ENABLED", "0")
        .run()?;
    tools::ensure(sh, &RUBOCOP)?;
    cmd!(
        sh,
        "rubocop --cache false --enable-pending-cops --format quiet {SOURCE}/ruby"
    )
    .run()?;
    tools::ensure(sh, &PHPCS)?;
    cmd!(sh, "phpcs -q --standard=PSR12 {SOURCE}/php").run()?;
    maven(sh, &into.join("java"), "checkstyle:check")
}

fn python(sh: &Shell, environment: &Path, requirements: &str) -> Result<PathBuf> {
    let python = environment.join("bin/python");
    if !python.exists() {
        cmd!(sh, "python3 -m venv {environment}").quiet().run()?;
    }
    cmd!(sh, "{python} -m pip install --quiet --disable-pip-version-check -r {SOURCE}/python/{requirements}")
        .quiet()
        .run()?;
    Ok(python)
}

fn javascript(sh: &Shell, into: &Path) -> Result<PathBuf> {
    let into = sh.create_dir(into)?;
    sh.read_dir(format!("{SOURCE}/javascript"))?
        .iter()
        .try_for_each(|file| sh.copy_file(file, &into))?;
    cmd!(
        sh,
        "npm install --silent --no-audit --no-fund --ignore-scripts --prefix {into}"
    )
    .quiet()
    .run()?;
    Ok(into)
}

fn maven(sh: &Shell, into: &Path, goal: &str) -> Result<()> {
    Ok(cmd!(
        sh,
        "mvn --quiet --batch-mode --file {SOURCE}/java -Dinto={into} compile {goal}"
    )
    .run()?)
}
