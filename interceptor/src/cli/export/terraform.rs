//! An export as Terraform. The roles exist already, so their trust policies are outputs.

use serde_json::Value;

use super::{Export, Move, Target, comment, trust};
use crate::policy::IRSA_ROLE;

/// The whole file.
pub fn of(export: &Export) -> String {
    let (name, given) = match export.to {
        Target::PodIdentity => ("cluster_name", &export.cluster_name),
        Target::Irsa => ("oidc_issuer", &export.issuer),
    };
    let default = given
        .as_ref()
        .map(|text| format!("  default = {}\n", literal(text)));
    let variable = format!(
        "variable \"{name}\" {{\n  type    = string\n{}}}\n",
        default.unwrap_or_default()
    );
    let resources = export.moves.iter().map(|one| resource(one, export.to));
    let parts = [export.preamble(), variable]
        .into_iter()
        .chain(resources)
        .chain([outputs(export)]);
    Vec::from_iter(parts).join("\n").trim_end().into()
}

fn resource(one: &Move, to: Target) -> String {
    // Neither name can hold an underscore, so no two accounts get one label.
    let label = format!(
        "sa_{}_{}",
        one.namespace.replace('.', "__"),
        one.service_account.replace('.', "__")
    );
    let [namespace, account, role] =
        [&one.namespace, &one.service_account, &one.role].map(|text| literal(text));
    let block = match to {
        Target::PodIdentity => format!(
            r#"resource "aws_eks_pod_identity_association" "{label}" {{
  cluster_name    = var.cluster_name
  namespace       = {namespace}
  service_account = {account}
  role_arn        = {role}
}}
"#
        ),
        Target::Irsa => format!(
            r#"resource "kubernetes_annotations" "{label}" {{
  api_version = "v1"
  kind        = "ServiceAccount"
  metadata {{
    namespace = {namespace}
    name      = {account}
  }}
  annotations = {{
    "{IRSA_ROLE}" = {role}
  }}
}}
"#
        ),
    };
    comment(&one.workloads.join(", ")) + &block
}

/// A policy holds only valid names and the role's account, so its only templates are these two.
fn outputs(export: &Export) -> String {
    let issuer = "${local.oidc_provider}";
    let policies = trust::policies(export, "${var.cluster_name}", issuer);
    let entry = |(role, policy): (&&str, &Value)| {
        let policy = format!("{policy:#}").replace('\n', "\n    ");
        format!("    {} = jsonencode({policy})\n", literal(role))
    };
    let locals = match export.to {
        Target::PodIdentity => "",
        Target::Irsa => {
            "locals {\n  oidc_provider = trimprefix(var.oidc_issuer, \"https://\")\n}\n\n"
        }
    };
    format!(
        "{locals}output \"trust_policies\" {{\n  value = {{\n{}  }}\n}}\n",
        String::from_iter(policies.iter().map(entry))
    )
}

/// A string that Terraform reads as this very text. A role's path can hold what begins a template.
fn literal(text: &str) -> String {
    Value::from(text)
        .to_string()
        .replace('$', r"\u0024")
        .replace('%', r"\u0025")
}
