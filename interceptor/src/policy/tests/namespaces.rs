//! What a namespace's rule allows.

use super::*;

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
    let unknown = policy(&[]).decide(Facts::new(&pod(&[("role", "app")]), None));
    assert_eq!(
        unknown,
        Decisions::Pod(Decision::Refused(Refusal::Pending(Pending::Namespace(
            "shop".into()
        ))))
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
