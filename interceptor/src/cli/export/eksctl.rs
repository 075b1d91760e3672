//! An export as eksctl's config. That has no place for an existing role's trust policy, so those are comments.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Export, Move, Target, comment, trust};

/// The whole file. Fails if a name is missing, since eksctl has no variables.
pub fn of(export: &Export) -> Result<String> {
    let cluster = export
        .cluster_name
        .as_ref()
        .context("eksctl's config needs --cluster-name")?;
    let region = export
        .region
        .as_ref()
        .context("eksctl's config needs --region")?;
    let (issuer, list) = match export.to {
        Target::PodIdentity => ("", "  podIdentityAssociations:"),
        Target::Irsa => {
            let issuer = export.issuer.as_deref();
            (
                issuer.context("the trust policies need --issuer")?,
                "  withOIDC: true\n  serviceAccounts:",
            )
        }
    };
    // JSON is YAML too, and keeps any text on its line.
    let entry = |one: &Move| {
        format!(
            "    {}    - {}\n",
            comment(&one.workloads.join(", ")),
            fields(one, export.to)
        )
    };
    let entries = String::from_iter(export.moves.iter().map(entry));
    let policy = |(role, policy)| {
        comment(&format!("The trust policy of {role}:")) + &comment(&format!("  {policy}"))
    };
    let policies = String::from_iter(
        trust::policies(export, cluster, issuer)
            .into_iter()
            .map(policy),
    );
    let metadata = json!({"name": cluster, "region": region});
    let file = format!(
        "{}\napiVersion: eksctl.io/v1alpha5\nkind: ClusterConfig\nmetadata: {metadata}\niam:\n{list}\n{entries}\n{policies}",
        export.preamble()
    );
    Ok(file.trim_end().into())
}

fn fields(one: &Move, to: Target) -> Value {
    let Move {
        namespace,
        service_account,
        role,
        ..
    } = one;
    match to {
        Target::PodIdentity => {
            json!({"namespace": namespace, "serviceAccountName": service_account, "roleARN": role})
        }
        Target::Irsa => {
            json!({"metadata": {"namespace": namespace, "name": service_account}, "attachRoleARN": role})
        }
    }
}
