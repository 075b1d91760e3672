//! From a values file, through the chart, to the settings that each daemon runs with.

use anyhow::Result;

use crate::{
    process::{self, command, has},
    stage,
    world::{self, agent},
};

const VALUES: &str = "
server: {enabled: true}
session: {tags: [namespace, pod-uid]}
extraArgs:
  sts-rate: 1000000
  host-cgroup: [/one, /two]
  namespace-restrictions: false
  role-chaining:
";

/// Lists, numbers and switches in `extraArgs` arrive as they were meant.
pub fn values() -> Result<()> {
    let values = world::write("values.yaml", VALUES)?;
    let settings = |daemon: &str| {
        let mut helm = command(&format!(
            "helm template --values {values} --show-only templates/{daemon}.yaml"
        ));
        let rendered = process::run(helm.arg(stage::checkout("deploy/chart")))?;
        let items = rendered
            .lines()
            .filter_map(|line| line.trim().strip_prefix("- "));
        let flags = items
            .map(|item| item.trim_matches('"'))
            .filter(|item| item.starts_with("--"));
        process::run(agent::cli(&format!("{daemon} --check-config")).args(flags))
    };
    let shared = [
        "sts-rate: 1000000",
        "pod-uid",
        "namespace-restrictions: false",
        "role-chaining: true",
    ];
    has(settings("server")?, &shared)?;
    has(
        settings("agent")?,
        &[&shared[..], &["- /one", "- /two"]].concat(),
    )
}

/// An empty value would mean "every account", "every label" or "every namespace".
pub fn empty_exemptions() -> Result<()> {
    for entry in [
        r#"{namespace: x, serviceAccount: ""}"#,
        "{namespace: x, serviceAccount: null}",
        "{namespace: x, labels: {}}",
        r#"{static: true, namespace: ""}"#,
        "{static: false}",
        r#"{namespace: "a,b"}"#,
    ] {
        let values = world::write("values.yaml", format!("exempt: [{entry}]"))?;
        for flags in ["", "--skip-schema-validation"] {
            let mut helm = command(&format!("helm template {flags} --values {values}"));
            process::fails(
                process::run(helm.arg(stage::checkout("deploy/chart"))),
                &["exempt"],
            )?;
        }
    }
    Ok(())
}
