//! Terraform's own parser, and the providers' schemas, take what `export` prints.

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use crate::{
    process::{self, has},
    stage,
    world::{self, FILES, agent},
};

/// With each unknown name as a variable, and a role whose path would begin templates.
pub fn takes_exports() -> Result<()> {
    let workload = |account: &str, role: &str| {
        let metadata = json!({"name": account, "namespace": "9shop", "annotations": {"iam.amazonaws.com/role": role}});
        json!({"kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": account, "containers": [{"name": "app"}]}})
    };
    let namespace = json!({"kind": "Namespace", "metadata": {"name": "9shop", "annotations": {"iam.amazonaws.com/allowed-roles": r#"["*"]"#}}});
    let items = [
        namespace,
        workload("cart", "cart"),
        workload("cart.v2", "cart"),
        workload("odd", r#"${no.such}%{if}"/odd"#),
    ];
    let manifests = world::write("manifests.json", json!({"kind": "List", "items": items}))?;
    for (folder, words) in [
        ("variable", "pod-identity"),
        ("named", "pod-identity --cluster-name prod"),
        ("irsa", "irsa --issuer https://oidc.example.com/id/1"),
    ] {
        let export = format!(
            "export -f {manifests} --base-role-arn {} --to {words}",
            crate::aws::BASE
        );
        let printed = process::run(&mut agent::cli(&export))?;
        has(&printed, &["sa_9shop_odd", "sa_9shop_cart__v2"])?;
        world::write(&format!("{folder}/main.tf"), printed + "\n")?;
        let terraform = |words: &[&str]| {
            let mut command = Command::new(stage::part("terraform/bin/terraform"));
            process::run(
                command
                    .current_dir(format!("{FILES}/{folder}"))
                    .env("CHECKPOINT_DISABLE", "1")
                    .args(words),
            )
        };
        terraform(&[
            "init",
            &format!("-plugin-dir={}", stage::part("terraform/plugins").display()),
        ])?;
        has(
            terraform(&["validate", "-no-color"])?,
            &["The configuration is valid"],
        )?;
    }
    Ok(())
}
