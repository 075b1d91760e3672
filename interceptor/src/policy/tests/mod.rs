//! Decisions about pods, from flags and annotations as people type them.

mod hostile;
mod namespaces;

use std::collections::BTreeMap;

use super::{
    keys::{CONTAINER_ROLES, POLICY_ARNS, SESSION_POLICY, TARGET_ROLE},
    *,
};
use crate::{
    model::{AssumeRole, Few, Pod, Request, Texts},
    settings::tests::{BASE, policy},
};

type Annotations<'a> = &'a [(&'a str, &'a str)];
const ANYTHING: Annotations = &[("allowed-roles", r#"["arn:*"]"#), ("permitted", ".*")];

fn annotations(short: Annotations) -> BTreeMap<String, String> {
    short
        .iter()
        .map(|(key, value)| (format!("iam.amazonaws.com/{key}"), value.to_string()))
        .collect()
}

fn pod(short: Annotations) -> Pod {
    let [uid, namespace, name, service_account] =
        ["u-1", "shop", "cart-1", "cart"].map(String::from);
    let containers = Few::from_iter([("app".into(), None), ("proxy".into(), None)]);
    Pod {
        uid,
        namespace,
        name,
        service_account,
        containers,
        annotations: Few::from_iter(annotations(short)),
        ..Pod::default()
    }
}

fn decide(policy: &Policy, pod: &Pod, namespace: Annotations) -> Decisions {
    let namespace = NamespaceRules::new(annotations(namespace), [].into());
    policy.decide(Facts::new(pod, Some(&namespace)))
}

fn is_exempt(policy: &Policy, pod: &Pod) -> bool {
    matches!(
        decide(policy, pod, &[]),
        Decisions::Pod(Decision::Exempt(_))
    )
}

fn outcome(decision: &Decision) -> Result<AssumeRole, String> {
    match decision {
        Decision::Granted(request) if let Request::AssumeRole(request) = &**request => {
            Ok(request.clone())
        }
        Decision::Refused(refusal) => Err(refusal.to_string()),
        other => Err(format!("{other:?}")),
    }
}

fn ask(flags: &[&str], on_pod: Annotations, namespace: Annotations) -> Result<AssumeRole, String> {
    let Decisions::Pod(decision) = decide(&policy(flags), &pod(on_pod), namespace) else {
        panic!("per container")
    };
    outcome(&decision)
}

#[track_caller]
fn refused(outcome: Result<AssumeRole, String>, expected: &str) {
    let why = outcome.unwrap_err();
    assert!(why.contains(expected) && !why.contains('\n'), "{why}");
}

#[test]
fn a_role_is_a_name_a_path_or_an_arn_as_people_type_them() {
    let role = |typed| {
        ask(&[], &[("role", typed)], ANYTHING)
            .unwrap()
            .role
            .to_string()
    };
    for typed in [
        "app",
        " app ",
        "app\n",
        "\tapp\r\n",
        "/app",
        "ARN:aws:iam::123456789012:role/app",
    ] {
        assert_eq!(role(typed), format!("{BASE}app"), "{typed:?}");
    }
    assert_eq!(role("/team/app"), format!("{BASE}team/app"));
    for partition in [
        "aws-cn",
        "aws-us-gov",
        "aws-eusc",
        "aws-iso",
        "aws-iso-b",
        "aws-iso-e",
        "aws-iso-f",
    ] {
        let arn = format!("arn:{partition}:iam::210987654321:role/app");
        assert_eq!(
            ask(&[], &[("role", &arn)], ANYTHING).unwrap().role.as_str(),
            arn
        );
    }
}

#[test]
fn a_bad_role_is_refused_with_its_cause() {
    for (typed, expected) in [
        ("", "it is empty"),
        (" \n", "it is empty"),
        (
            "arn:aws:iam::123456789012:instance-profile/app",
            "is an instance profile",
        ),
        ("arn:aws:iam::123456789012:user/app", "is not a role"),
        (
            "arn:aws:sts::123456789012:assumed-role/app/x",
            "is not an IAM ARN",
        ),
        ("arn:aws", "is not an IAM ARN"),
        ("app\nadmin", r#""app\nadmin" is not a role name"#),
        ("team/", "is not a role name"),
        (&"a".repeat(65), "1 to 64"),
        (&"a".repeat(100_000), "longer than 2048"),
    ] {
        refused(
            ask(&["--default-role=fallback"], &[("role", typed)], ANYTHING),
            expected,
        );
    }
}

#[test]
fn session_names_follow_the_profile_and_always_fit() {
    let name = |flags: &[&str], more: &str| {
        ask(
            flags,
            &[("role", "team/app"), ("session-name", more)],
            ANYTHING,
        )
        .unwrap()
        .session_name
    };
    assert_eq!(name(&[], "forged"), "shop@cart");
    assert_eq!(name(&["--profile=kiam"], ""), "kiam-kiam");
    assert_eq!(name(&["--profile=kiam"], "a b/c"), "kiam-a-b-c");
    assert_eq!(name(&["--profile=kiam"], &"x".repeat(70)).len(), 63);
    assert!(
        regex_lite::Regex::new("^[0-9a-f]{8}-app$")
            .unwrap()
            .is_match(&name(&["--profile=kube2iam"], ""))
    );
    let long = |end| name(&[&format!("--session-name={}{end}", "x".repeat(70))], "");
    assert!(long("a") != long("b") && long("a").len() == 64);
}

#[test]
fn identity_comes_from_the_cluster_alone() {
    let flags = [
        "--session-tags=cluster,namespace,service-account,pod-name,pod-uid",
        "--cluster-name=prod",
        "--source-identity={namespace}.{pod}",
    ];
    let request = ask(
        &flags,
        &[
            ("role", "app"),
            ("session-name", "admin"),
            ("session-tags", "a=b"),
        ],
        ANYTHING,
    )
    .unwrap();
    assert_eq!(request.source_identity.as_deref(), Some("shop.cart-1"));
    assert_eq!(
        request.tags.values().collect::<Vec<_>>(),
        ["prod", "shop", "cart-1", "u-1", "cart"]
    );
}

#[test]
fn an_invalid_or_disabled_narrowing_never_yields_the_whole_role() {
    let narrow = |flags, key, value| ask(flags, &[("role", "app"), (key, value)], ANYTHING);
    let on = &["--session-policies"][..];
    let document = r#"{ "Statement": [ {"Effect": "Allow"} ] }"#;
    assert_eq!(
        narrow(on, "session-policy", document)
            .unwrap()
            .narrowing
            .policy
            .unwrap(),
        document.replace(' ', "")
    );
    assert_eq!(
        narrow(on, "policy-arns", "arn:aws:iam::aws:policy/ReadOnlyAccess")
            .unwrap()
            .narrowing
            .arns
            .len(),
        1
    );
    refused(
        narrow(&[], "session-policy", document),
        "has not enabled it with --session-policies",
    );
    let large = format!(r#"{{"Statement": {{"Sid": "{}"}}}}"#, "x".repeat(2048));
    for (key, value, expected) in [
        ("session-policy", "", "it is empty"),
        ("session-policy", "{", "it is not JSON"),
        ("session-policy", "{}", "needs a Statement"),
        ("session-policy", &large, "STS takes 2048"),
        ("policy-arns", "[]", "it lists 0 policies"),
        ("policy-arns", "ReadOnlyAccess", "is not an IAM ARN"),
        ("external-id", "a b", "an external ID has"),
    ] {
        refused(narrow(on, key, value), expected);
    }
}

#[test]
fn a_chain_needs_both_roles_allowed_and_lasts_an_hour() {
    const TARGET: &str = "arn:aws:iam::210987654321:role/far";
    let chain = |allowed| {
        ask(
            &["--role-chaining", "--session-duration=4h"],
            &[("role", "app"), ("target-role", TARGET)],
            &[("allowed-roles", allowed)],
        )
    };
    let request = chain("[app, 'arn:*:role/far']").unwrap();
    assert_eq!(
        (
            request.via.unwrap().name(),
            request.role.as_str(),
            request.seconds
        ),
        ("app", TARGET, 3600)
    );
    refused(chain("[app]"), TARGET);
    refused(chain(TARGET), "role/app");
}

#[test]
fn each_container_can_have_a_role_or_none() {
    let roles = |flags, map| {
        let Decisions::Containers(all) = decide(
            &policy(flags),
            &pod(&[("role", "app"), ("container-roles", map)]),
            ANYTHING,
        ) else {
            panic!()
        };
        all.values()
            .map(|decision| {
                outcome(decision).map_or_else(|why| why, |request| request.role.name().into())
            })
            .collect::<Vec<_>>()
    };
    assert_eq!(
        roles(&["--container-roles"], "proxy: none"),
        ["app", "NoRole"]
    );
    assert_eq!(
        roles(&["--container-roles"], r#"{"proxy": "logs"}"#),
        ["app", "logs"]
    );
    assert!(
        roles(&["--container-roles"], "prxy: none")
            .iter()
            .all(|why| why.contains("has no container \"prxy\""))
    );
    assert!(
        roles(&[], "proxy: none")
            .iter()
            .all(|why| why.contains("--container-roles"))
    );
}

#[test]
fn only_an_administrators_rule_exempts() {
    let exempt = |flags, pod: &Pod| is_exempt(&policy(flags), pod);
    let labelled = Pod {
        labels: Few::from_iter([("app".into(), "cni".into())]),
        ..pod(&[("exempt", "true")])
    };
    assert!(exempt(
        &["--exempt=namespace=shop,service-account=cart,label:app=cni"],
        &labelled
    ));
    for rule in [
        "namespace=other,label:app=cni",
        "namespace=shop,service-account=other",
        "namespace=shop,label:app=csi",
        "static",
    ] {
        assert!(
            !is_exempt(&policy(&["--exempt", rule]), &labelled),
            "{rule}"
        );
    }
    let on_host = |annotations| Pod {
        host_network: true,
        ..pod(annotations)
    };
    assert!(exempt(&["--profile=kiam"], &on_host(&[])));
    assert!(!exempt(&["--profile=kiam"], &on_host(&[("role", "app")])));
    assert!(!exempt(&["--profile=kiam"], &pod(&[])) && !exempt(&[], &on_host(&[])));
}
