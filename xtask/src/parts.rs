//! Real programs that single long scenarios use, beside or in place of the usual ones.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{clients, step, tools};

/// It is installed in a folder of its name, and is never put on `PATH`.
pub struct Part {
    name: &'static str,
    source: Source,
    /// The scenarios that use it.
    pub used_by: &'static [&'static str],
}

enum Source {
    /// Packages for `go install`, and their version.
    Go(&'static [&'static str], &'static str),
    Conda(&'static [&'static str]),
}

/// Each is pinned, since the manual names its version.
pub const PARTS: &[Part] = &[
    Part {
        name: "containerd-2",
        source: Source::Go(
            &[
                "github.com/containerd/containerd/v2/cmd/containerd",
                "github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2",
            ],
            "v2.4.2",
        ),
        used_by: &["containerd-2", "gvisor-shim"],
    },
    Part {
        name: "crun",
        source: Source::Conda(&["crun=1.27"]),
        used_by: &["containerd-2"],
    },
    Part {
        name: "gvisor",
        source: Source::Go(
            &["gvisor.dev/gvisor/runsc", "gvisor.dev/gvisor/shim"],
            "v0.0.0-20260224225140-573d5e7127a8",
        ),
        used_by: &["gvisor-shim"],
    },
    Part {
        name: "irsa-webhook",
        source: Source::Go(
            &["github.com/aws/amazon-eks-pod-identity-webhook"],
            "v0.6.17",
        ),
        used_by: &["beside-irsa", "move-out"],
    },
    Part {
        name: "helm-3",
        source: Source::Conda(&["kubernetes-helm=3.19"]),
        used_by: &["helm-3"],
    },
    Part {
        name: "terraform",
        source: Source::Conda(&[
            "terraform=1.15",
            "terraform-provider-aws=6.46",
            "terraform-provider-kubernetes=3.1",
        ]),
        used_by: &["export-terraform"],
    },
];

impl Part {
    /// Installs it unless it is in the cache, and links it into `stage/parts`.
    pub fn provide(&self, sh: &Shell, stage: &Path) -> Result<()> {
        let folder = tools::cache()?.join(self.name);
        if !folder.join("bin").exists() {
            step(format_args!("Installing {}", self.name));
            match self.source {
                Source::Go(packages, version) => {
                    let packages = packages
                        .iter()
                        .map(|package| format!("{package}@{version}"));
                    tools::ensure(sh, &clients::GO)?;
                    let install = cmd!(sh, "go install {packages...}");
                    install
                        .env("GOBIN", folder.join("bin"))
                        .env("CGO_ENABLED", "0")
                        .run()?;
                }
                Source::Conda(packages) => tools::conda_create(sh, &folder, packages)?,
            }
        }
        let parts = sh.create_dir(stage.join("parts"))?;
        Ok(cmd!(sh, "ln -sf {folder} {parts}").quiet().run()?)
    }
}
