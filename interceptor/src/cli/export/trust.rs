//! The trust policies that let just the moved service accounts have their roles.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Export, Target};

/// What IRSA's webhook asks tokens for, unless it is told otherwise.
const AUDIENCE: &str = "sts.amazonaws.com";

/// One for each role. `cluster` and `issuer` go in as they are, so they may be a language's variables.
pub fn policies<'a>(export: &'a Export, cluster: &str, issuer: &str) -> BTreeMap<&'a str, Value> {
    let mut accounts = BTreeMap::<&str, BTreeMap<&str, Vec<&str>>>::new();
    for one in &export.moves {
        let of_role = accounts.entry(&one.role).or_default();
        of_role
            .entry(&one.namespace)
            .or_default()
            .push(&one.service_account);
    }
    let policy = |(role, by_namespace): (&'a str, BTreeMap<&str, Vec<&str>>)| {
        // In one statement, each namespace would be let in with every other's accounts.
        let statements = by_namespace
            .iter()
            .map(|(namespace, accounts)| match export.to {
                Target::PodIdentity => for_pod_identity(cluster, namespace, accounts),
                Target::Irsa => for_irsa(role, issuer, namespace, accounts),
            });
        (
            role,
            json!({"Version": "2012-10-17", "Statement": Value::from_iter(statements)}),
        )
    };
    accounts.into_iter().map(policy).collect()
}

fn for_pod_identity(cluster: &str, namespace: &str, accounts: &[&str]) -> Value {
    json!({
        "Effect": "Allow",
        "Principal": {"Service": "pods.eks.amazonaws.com"},
        "Action": ["sts:AssumeRole", "sts:TagSession"],
        "Condition": {"StringEquals": {
            "aws:RequestTag/eks-cluster-name": cluster,
            "aws:RequestTag/kubernetes-namespace": namespace,
            "aws:RequestTag/kubernetes-service-account": accounts,
        }},
    })
}

fn for_irsa(role: &str, issuer: &str, namespace: &str, accounts: &[&str]) -> Value {
    let (account, _) = role.split_once(":role/").unwrap_or_default();
    let subjects = accounts
        .iter()
        .map(|name| format!("system:serviceaccount:{namespace}:{name}"));
    json!({
        "Effect": "Allow",
        "Principal": {"Federated": format!("{account}:oidc-provider/{issuer}")},
        "Action": "sts:AssumeRoleWithWebIdentity",
        "Condition": {"StringEquals": {
            format!("{issuer}:aud"): AUDIENCE,
            format!("{issuer}:sub"): Value::from_iter(subjects),
        }},
    })
}
