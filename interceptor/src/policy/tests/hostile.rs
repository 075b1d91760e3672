//! Slips of the hand, and objects that are made to be costly.

use super::*;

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
            let mut typed = Texts::from_iter(pod.annotations);
            typed.insert(key.into(), "anything".into());
            pod.annotations = Few::from_iter(policy.interest().annotations(Few::from_iter(typed)));
            let refusal = Refusal::Misspelt {
                key: key.into(),
                meant: meant.into(),
            };
            assert_eq!(
                decide(&policy, &pod, ANYTHING),
                Decisions::Pod(Decision::Refused(refusal))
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
    assert!(!is_exempt(&policy(&["--profile=kiam"]), &on_host));
}

#[test]
fn what_is_kept_of_a_huge_object_is_small() {
    let interest = policy(&["--exempt=namespace=shop,label:app=cni"]).interest();
    let mut all: Texts = (0..8000)
        .map(|index| (format!("{ROLE}{index}"), "x".repeat(20)))
        .collect();
    all.insert(SESSION_POLICY.into(), "é".repeat(100_000));
    let kept = interest.annotations(Few::from_iter(all.clone()));
    assert_eq!(kept.len(), 2);
    assert!(
        (annotation::LONGEST_VALUE + 1..annotation::LONGEST_VALUE + 4)
            .contains(&kept[SESSION_POLICY].len())
    );
    all.insert("app".into(), "cni".into());
    assert_eq!(
        interest.pod_labels(all),
        [("app".into(), "cni".into())].into()
    );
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
