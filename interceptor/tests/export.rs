//! `interceptor export` on manifest files.

use std::{fs, process::Command};

use anyhow::Result;
use serde_json::{Value, json};

const VALUES: &str = r#"
baseRoleArn: arn:aws:iam::123456789012:role/
clusterName: prod
sts: {region: eu-west-1}
session: {policies: true}
roleChaining: true
containerRoles: true
rules:
  - {name: all, match: {namespace: batch}, role: batch}
  - {name: by-label, match: {namespace: closed, podLabels: {tier: web}}, role: web}
  - {name: narrow, match: {namespace: shop, serviceAccount: narrowed}, role: cart, session: {policyArns: ["arn:aws:iam::aws:policy/ReadOnlyAccess"]}}
  - {name: tagged, match: {namespace: shop, serviceAccount: tagged}, role: cart, session: {tags: {team: pay}}}
  - {name: never, match: {namespace: shop, serviceAccount: denied}, deny: true}
"#;
const POLICY: &str =
    r#"{"Statement": [{"Effect": "Allow", "Action": "s3:GetObject", "Resource": "*"}]}"#;

/// `title` is `NAMESPACE/NAME/ACCOUNT`. The annotations' keys are ours, without their domain.
fn pod(title: &str, annotations: &[(&str, &str)]) -> Value {
    let names: Vec<_> = title.split('/').collect();
    let annotations = annotations
        .iter()
        .map(|(key, value)| (format!("iam.amazonaws.com/{key}"), *value));
    json!({
        "kind": "Pod",
        "metadata": {"namespace": names[0], "name": names[1], "labels": {"tier": "web"}, "annotations": Value::from_iter(annotations)},
        "spec": {"serviceAccountName": names[2], "containers": [{"name": "app"}, {"name": "proxy"}]},
    })
}

/// Its exit status and its output.
fn export(words: &str, pods: &[Value]) -> Result<(i32, String)> {
    export_by(VALUES, words, pods)
}

fn export_by(values: &str, words: &str, pods: &[Value]) -> Result<(i32, String)> {
    let folder = tempfile::tempdir()?;
    let open = |name| json!({"kind": "Namespace", "metadata": {"name": name, "annotations": {"iam.amazonaws.com/allowed-roles": r#"["*", "arn:aws:iam::210987654321:role/*"]"#}}});
    let items = [&[open("shop"), open("bank")], pods].concat();
    fs::write(
        folder.path().join("all.json"),
        json!({"kind": "List", "items": items}).to_string(),
    )?;
    fs::write(folder.path().join("values"), values)?;
    let ran = Command::new(env!("CARGO_BIN_EXE_interceptor"))
        .current_dir(&folder)
        .args(["export", "-f", "all.json", "--values", "values", "--to"])
        .args(words.split(' '))
        .output()?;
    Ok((
        ran.status.code().unwrap_or(-1),
        String::from_utf8([ran.stdout, ran.stderr].concat())?,
    ))
}

fn first_document(printed: &str) -> Result<Value> {
    let mut documents = serde_json::Deserializer::from_str(printed).into_iter();
    Ok(documents.next().transpose()?.unwrap_or_default())
}

#[test]
fn a_trust_policy_lets_in_just_the_accounts_that_have_the_role() -> Result<()> {
    let role = [("role", "cart")];
    let pods = [
        pod("shop/a/cart", &role),
        pod("shop/b/cart", &role),
        pod("bank/c/till", &role),
        pod("batch/d/default", &[]),
        pod("shop/e/idle", &[]),
    ];
    let (code, config) = export("pod-identity -o eksctl", &pods)?;
    assert_eq!(code, 0, "{config}");
    let parsed: Value = serde_saphyr::from_str(&config)?;
    let association = |namespace: &str, account: &str, role: &str| json!({"namespace": namespace, "serviceAccountName": account, "roleARN": format!("arn:aws:iam::123456789012:role/{role}")});
    let wanted = [
        association("bank", "till", "cart"),
        association("batch", "default", "batch"),
        association("shop", "cart", "cart"),
    ];
    assert_eq!(parsed["iam"]["podIdentityAssociations"], json!(wanted));

    let policy = first_document(
        config
            .lines()
            .last()
            .unwrap_or_default()
            .trim_start_matches('#'),
    )?;
    let let_in = |index: usize| {
        let tags = &policy["Statement"][index]["Condition"]["StringEquals"];
        let tag = |name: &str| &tags[format!("aws:RequestTag/{name}")];
        json!([
            tag("eks-cluster-name"),
            tag("kubernetes-namespace"),
            tag("kubernetes-service-account")
        ])
    };
    assert_eq!(
        [let_in(0), let_in(1)],
        [
            json!(["prod", "bank", ["till"]]),
            json!(["prod", "shop", ["cart"]])
        ]
    );
    Ok(())
}

#[test]
fn whatever_would_widen_is_named_and_left_out() -> Result<()> {
    let role = ("role", "cart");
    let other = |kind, spec: Value| json!({"kind": kind, "metadata": {"namespace": "shop", "name": "b"}, "spec": spec});
    let by_old_field = other("Pod", json!({"serviceAccount": "one", "containers": []}));
    let schedule = other("Schedule", json!({"job": {"serviceAccountName": "one"}}));
    let spark = other(
        "SparkApplication",
        json!({"driver": {"serviceAccount": "one"}}),
    );
    let cases = [
        (
            vec![pod("shop/a/one", &[role]), spark],
            "SparkApplication/b, which would gain the role",
        ),
        (
            vec![pod("shop/a/one", &[role]), by_old_field],
            "Pod/b, which would gain the role",
        ),
        (
            vec![pod("shop/a/one", &[role]), schedule],
            "Schedule/b, which would gain the role",
        ),
        (
            vec![
                pod("shop/a/one", &[role]),
                pod("shop/b/one", &[("role", "other")]),
            ],
            "has two roles",
        ),
        (
            vec![pod("shop/a/one", &[role]), pod("shop/b/one", &[])],
            "Pod/b, which would gain the role",
        ),
        (
            vec![pod("shop/a/default", &[role])],
            "the service account default",
        ),
        (
            vec![pod(
                "shop/a/one",
                &[role, ("container-roles", "proxy: none")],
            )],
            "its containers differ",
        ),
        (
            vec![pod("shop/a/one", &[role, ("session-policy", POLICY)])],
            "a session policy",
        ),
        (vec![pod("shop/a/narrowed", &[role])], "a session policy"),
        (
            vec![pod("shop/a/one", &[role, ("target-role", "far")])],
            "a chain",
        ),
        (
            vec![pod("shop/a/one", &[role, ("external-id", "SECRET-ID")])],
            "an external ID",
        ),
        (
            vec![pod("shop/a/tagged", &[role])],
            "tags that it would lose",
        ),
        (vec![pod("shop/a/denied", &[role])], "refused today"),
        (vec![pod("closed/a/one", &[])], "rests on its labels"),
        (
            vec![pod(
                "shop/a/one",
                &[("role", "arn:aws:iam::210987654321:role/far")],
            )],
            "in another account",
        ),
    ];
    for (pods, why) in cases {
        let (code, printed) = export("pod-identity -o json", &pods)?;
        let answer = first_document(&printed)?;
        assert_eq!((code, &answer["moves"]), (1, &json!([])), "{printed}");
        assert!(
            answer["cannotMove"][0]["why"].to_string().contains(why),
            "{why}: {printed}"
        );
        assert!(!printed.contains("SECRET-ID"));
    }
    Ok(())
}

#[test]
fn unknown_labels_of_a_namespace_are_not_taken_for_none() -> Result<()> {
    let rule =
        "  - {name: pci, match: {namespace: batch, namespaceLabels: {pci: in-scope}}, deny: true}";
    let (code, printed) = export_by(
        &format!("{VALUES}{rule}"),
        "pod-identity",
        &[pod("batch/a/one", &[])],
    )?;
    assert_eq!(code, 1, "{printed}");
    assert!(printed.contains("its Namespace is not among"), "{printed}");
    Ok(())
}

#[test]
fn names_stay_text() -> Result<()> {
    let pods = [
        pod(
            "shop/a\nresource \u{2028}x/one",
            &[("role", "${path}%{if}/cart")],
        ),
        pod("shop/b\r\nkind: Evil/default", &[("role", "cart")]),
    ];
    let (_, terraform) = export("irsa", &pods)?;
    assert_eq!(
        terraform
            .lines()
            .filter(|line| line.starts_with("resource"))
            .count(),
        1
    );
    assert!(
        terraform.contains(r"role/\u0024{path}\u0025{if}/cart") && terraform.is_ascii(),
        "{terraform}"
    );
    let (_, config) = export("irsa -o eksctl --issuer https://oidc.example.com", &pods)?;
    assert!(!config.contains("\nkind: Evil"), "{config}");
    Ok(())
}
