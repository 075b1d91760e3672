use super::{
    keys::{CONTAINER_ROLES, POLICY_ARNS, SESSION_POLICY, TARGET_ROLE},
    *,
};
use crate::{
    model::{AssumeRole, Pod, Request, Texts},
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
    let containers = [("app".into(), None), ("proxy".into(), None)].into();
    Pod {
        uid,
        namespace,
        name,
        service_account,
        containers,
        annotations: annotations(short),
        ..Pod::default()
    }
}

fn rule(policy: &Policy, pod: &Pod, namespace: Annotations) -> Ruling {
    let namespace = NamespaceRules::new(annotations(namespace));
    policy.rule(Facts {
        pod,
        namespace: Some(&namespace),
        service_account: None,
    })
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
    let Ruling::Pod(decision) = rule(&policy(flags), &pod(on_pod), namespace) else {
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
fn a_namespace_without_a_rule_says_what_to_add() {
    refused(
        ask(&[], &[("role", "app")], &[]),
        r#"kubectl annotate namespace shop 'iam.amazonaws.com/allowed-roles=["app"]'"#,
    );
    refused(
        ask(&["--profile=kiam"], &[("role", "app")], &[]),
        &format!("iam.amazonaws.com/permitted={BASE}app"),
    );
    let unknown = policy(&[]).rule(Facts {
        pod: &pod(&[("role", "app")]),
        namespace: None,
        service_account: None,
    });
    assert_eq!(
        unknown,
        Ruling::Pod(Decision::Refused(Refusal::UnknownNamespace("shop".into())))
    );
}

#[test]
fn a_list_may_be_typed_in_any_form_except_under_a_profile() {
    let kube2iam = ["--profile=kube2iam", "--namespace-restrictions"];
    for list in [
        "- web\n- app-*\n",
        "['web', 'app-*']",
        "web, app-*",
        "[web, *-1]",
        "- *-1",
        "app-*",
        "web\r\napp-1\r\n",
    ] {
        let allows = |flags, role| ask(flags, &[("role", role)], &[("allowed-roles", list)]);
        assert!(allows(&[], "app-1").is_ok(), "{list:?}");
        refused(allows(&[], "admin"), "matches none of");
        refused(allows(&kube2iam, "app-1"), "is not a JSON list");
    }
    assert!(
        ask(
            &kube2iam,
            &[("role", "app")],
            &[("allowed-roles", " [\"app\"]\n")]
        )
        .is_ok()
    );
    refused(
        ask(
            &kube2iam,
            &[("role", "app")],
            &[("allowed-roles", r#"[" app"]"#)],
        ),
        "matches none of",
    );
    for (list, expected) in [
        ("[\"app\"", "is not a list"),
        ("", "it is empty"),
        (&"a,".repeat(9000), "longer than 16384"),
    ] {
        refused(
            ask(&[], &[("role", "app")], &[("allowed-roles", list)]),
            expected,
        );
    }
}

#[test]
fn each_dialect_matches_as_its_tool_does() {
    const OTHER: &str = "arn:aws:iam::210987654321:role/b";
    let glob = "--profile=kube2iam --namespace-restrictions";
    let regexp = "--namespace-restriction-format=regexp";
    let regexp = &format!("{glob} {regexp}");
    for (flags, key, value, role, allowed) in [
        (glob, "allowed-roles", r#"["*"]"#, "team/app", true),
        (glob, "allowed-roles", r#"["*"]"#, OTHER, false),
        (glob, "allowed-roles", r#"["ap?"]"#, "app", false),
        (glob, "allowed-roles", r#"["App"]"#, "app", false),
        (glob, "permitted", ".*", "app", false),
        ("--profile=kube2iam", "allowed-roles", "[]", "app", true),
        (regexp, "allowed-roles", r#"["app"]"#, "app-admin", true),
        (regexp, "allowed-roles", r#"["^app"]"#, "app", false),
        (regexp, "allowed-roles", r#"[""]"#, "app", false),
        (regexp, "allowed-roles", r#"["(", "a|b"]"#, OTHER, true),
        ("--profile=kiam", "permitted", "app", "app", false),
        ("--profile=kiam", "permitted", ".*/app", "app", true),
        ("--profile=kiam", "permitted", "x|b", OTHER, true),
        ("--profile=kiam", "permitted", ".*\n", "app", false),
        (
            "--profile=kiam",
            "allowed-roles",
            r#"["app"]"#,
            "app",
            false,
        ),
        (
            "--profile=kiam --disable-strict-namespace-regexp",
            "permitted",
            "app",
            "app-admin",
            true,
        ),
        (
            "--profile=kiam --permitted-format=kiam-v3",
            "permitted",
            "^app",
            "app-admin",
            true,
        ),
        ("", "permitted", "app-.*\n", "app-1", true),
        ("", "permitted", "app", "app-admin", false),
        ("", "permitted", "x|b", OTHER, false),
        ("", "permitted", "x)|(b", OTHER, false),
    ] {
        let outcome = ask(
            &flags.split_whitespace().collect::<Vec<_>>(),
            &[("role", role)],
            &[(key, value)],
        );
        assert_eq!(
            outcome.is_ok(),
            allowed,
            "{flags} {value:?} {role}: {outcome:?}"
        );
    }
    refused(
        ask(&[], &[("role", "app")], &[("permitted", "app(")]),
        "is a broken regular expression",
    );
    refused(
        ask(
            &[],
            &[("role", "app")],
            &[("permitted", "((a{1000}){1000}){1000}")],
        ),
        "is a broken regular expression",
    );
    refused(
        ask(
            &["--profile=kiam"],
            &[("role", "app")],
            &[("permitted", ".*\n")],
        ),
        "white space around it counts",
    );
}

#[test]
fn the_default_role_needs_no_permission() {
    assert_eq!(
        ask(&["--default-role=low"], &[], &[]).unwrap().role.name(),
        "low"
    );
    assert_eq!(
        ask(&["--default-role=low"], &[("role", "low")], &[])
            .unwrap()
            .role
            .name(),
        "low"
    );
    refused(ask(&[], &[], ANYTHING), "NoRole");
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
        let Ruling::Containers(all) = rule(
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
    let exempt = |flags, pod: &Pod| policy(flags).exemption(pod).is_some();
    let labelled = Pod {
        labels: [("app".into(), "cni".into())].into(),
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
            policy(&["--exempt", rule]).exemption(&labelled).is_none(),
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

#[test]
fn near_misses_of_a_key_are_recognised() {
    let policy = policy(&[]);
    for key in [
        "iam.amazonaws.com/roles",
        "iam.amazon.com/role",
        "IAM.amazonaws.com/Role",
        "iam.amazonaws.com/role-arn",
    ] {
        assert_eq!(policy.keys.misspelling(key), Some(ROLE), "{key}");
    }
    assert_eq!(
        [ROLE, "prometheus.io/scrape"].map(|key| policy.keys.misspelling(key)),
        [None, None]
    );
}

#[test]
fn a_near_miss_of_a_key_that_narrows_refuses_the_pod() {
    for delegate in [false, true] {
        let policy = Policy {
            delegate,
            ..policy(&["--session-policies", "--role-chaining", "--container-roles"])
        };
        for (key, meant) in [
            ("iam.amazonaws.com/session-polcy", SESSION_POLICY),
            ("iam.amazonaws.com/sessionPolicy", SESSION_POLICY),
            ("eks.amazonaws.com/session-policy", SESSION_POLICY),
            ("iam.amazonaws.com/policy-arn", POLICY_ARNS),
            ("iam.amazon.com/target-role", TARGET_ROLE),
            ("iam.amazonaws.com/container-role", CONTAINER_ROLES),
        ] {
            let mut pod = pod(&[("role", "app")]);
            pod.annotations.insert(key.into(), "anything".into());
            pod.annotations = policy.interest().annotations(pod.annotations);
            let refusal = Refusal::Misspelt {
                key: key.into(),
                meant: meant.into(),
            };
            assert_eq!(
                rule(&policy, &pod, ANYTHING),
                Ruling::Pod(Decision::Refused(refusal))
            );
        }
    }
    assert!(
        ask(
            &[],
            &[
                ("role", "app"),
                ("session-tags", "a=b"),
                ("external_id", "x")
            ],
            ANYTHING
        )
        .is_ok()
    );
    let on_host = Pod {
        host_network: true,
        ..pod(&[("container-role", "app: reader")])
    };
    assert_eq!(policy(&["--profile=kiam"]).exemption(&on_host), None);
}

#[test]
fn what_is_kept_of_a_huge_object_is_small() {
    let interest = policy(&["--exempt=namespace=shop,label:app=cni"]).interest();
    let mut all: Texts = (0..8000)
        .map(|index| (format!("{ROLE}{index}"), "x".repeat(20)))
        .collect();
    all.insert(SESSION_POLICY.into(), "é".repeat(100_000));
    let kept = interest.annotations(all.clone());
    assert_eq!(kept.len(), 2);
    assert!(
        (annotation::LONGEST_VALUE + 1..annotation::LONGEST_VALUE + 4)
            .contains(&kept[SESSION_POLICY].len())
    );
    all.insert("app".into(), "cni".into());
    assert_eq!(interest.labels(all), [("app".into(), "cni".into())].into());
}

#[test]
fn no_yaml_anchor_is_read() {
    for text in [
        "{app: &a x, proxy: *a}",
        "app:\r &a x\rproxy: *a",
        r#"{"app":&a x, "proxy": *a}"#,
    ] {
        assert!(annotation::map(text).is_err(), "{text:?}");
    }
    assert_eq!(annotation::map("app: r&d").unwrap()["app"], "r&d");
}

#[test]
fn a_list_of_expressions_shares_one_allowance() {
    let flags = [
        "--profile=kube2iam",
        "--namespace-restrictions",
        "--namespace-restriction-format=regexp",
    ];
    let allows = |pattern: &str, count: usize| {
        let list = serde_json::json!(vec![pattern; count]).to_string();
        ask(&flags, &[("role", "app")], &[("allowed-roles", &list)])
    };
    assert!(
        allows("[a-z]{1,64}", 100).is_ok()
            && allows("a.*", 1024).is_ok()
            && allows("(.?){900}", 1).is_ok()
    );
    refused(allows("(.?){900}", 100), "is a broken regular expression");
    refused(allows("a", 1025), "more than 1024 expressions");
}
