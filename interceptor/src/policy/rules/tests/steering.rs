//! Rules that a tenant could steer are refused, and the others hold whatever it writes.

use std::collections::HashMap;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::policy::rules::{selector::Glob, template::RuleTemplate};

#[test]
fn a_bad_rule_is_refused_by_name() {
    for (rule, why) in [
        ("match: {namespace: a}, rol: x", "unknown field `rol`"),
        (
            "match: {namespace: a, serviceaccount: b}, role: x",
            "unknown field `serviceaccount`",
        ),
        (
            "match: {namespace: a, serviceAccount: }, exempt: true",
            "\"serviceAccount\" has no value",
        ),
        (
            "match: {namespace: a, serviceAccount: ''}, exempt: true",
            "serviceAccount: \"\" is no name",
        ),
        (
            "match: {namespace: a, podLabels: {}}, exempt: true",
            "would mean all",
        ),
        (
            "match: {namespace: a, podLabels: {on: true}}, role: x",
            "match.podLabels.on: invalid type",
        ),
        ("match: {namespace: 'a,b'}, role: x", "is no name"),
        ("match: {namespace: a}, deny: false", "does nothing"),
        ("match: {namespace: a}, deny: true, role: x", "stand alone"),
        (
            "match: {serviceAccount: a}, role: x",
            "needs a namespace or namespaceLabels",
        ),
        (
            "match: {podLabels: {a: b}}, metadata: ['*']",
            "needs a namespace",
        ),
        (
            "match: {namespaceLabels: {a: b}}, deny: true",
            "needs a namespace,",
        ),
        ("match: {namespace: '*'}, deny: true", "name the namespaces"),
        (
            "match: {namespaceLabels: {kubernetes.io/metadata.name: '*'}}, exempt: true",
            "name the namespaces",
        ),
        (
            "match: {namespace: '**', serviceAccount: a}, exempt: true",
            "name the namespaces",
        ),
        (
            "match: {namespace: '*', serviceAccount: a}, role: admin",
            "any tenant could choose",
        ),
        (
            "match: {namespace: 'a*'}, role: '{service-account}'",
            "add {namespace}",
        ),
        (
            "match: {namespace: 'a*'}, role: '{namespace}-{service-account}'",
            "one tenant could reach",
        ),
        (
            "match: {namespace: 'a*'}, allow: ['{namespace}-*']",
            "one tenant could reach",
        ),
        (
            "match: {namespace: 'a*'}, allow: ['*{namespace}']",
            "one tenant could reach",
        ),
        (
            "match: {namespace: a}, role: '{service-account}'",
            "any role, such as admin",
        ),
        (
            "match: {namespace: a}, allow: ['arn:aws:iam::123456789012:role/*/{service-account}']",
            "any role, such as admin",
        ),
        (
            "match: {namespaceLabels: {team: '*'}, serviceAccount: cni}, exempt: true",
            "would have the node's role",
        ),
        (
            "match: {namespaceLabels: {team: '*'}, serviceAccount: ci}, role: admin",
            "any tenant could choose",
        ),
        ("match: {namespace: a}, role: '{pod}'", "is none of"),
        ("match: {namespace: a}, role: 'a*'", "holds no *"),
        ("match: {namespace: a}, role: 'a b'", "is not a role name"),
        (
            "match: {namespace: a}, metadata: [user-data]",
            "goes in nodeSecrets",
        ),
        (
            "match: {namespace: a}, nodeSecrets: [keys]",
            "is none of user-data",
        ),
        (
            "match: {namespace: a}, session: {duration: 5m}",
            "from 15m to 12h",
        ),
        (
            "match: {namespace: a}, session: {tags: {Kubernetes-Namespace: b}}",
            "that key is",
        ),
        (
            "match: {namespace: a}, session: {policy: {}}",
            "needs a Statement",
        ),
        (
            "match: {namespace: a, podLabels: {a: b}}, session: {policy: {Statement: {}}}",
            "could shed this policy",
        ),
    ] {
        let error = AccessRules::parse(&format!("- {{name: bad, {rule}}}"))
            .err()
            .expect(rule)
            .to_string();
        assert!(
            error.starts_with("rules[0] (\"bad\"): ") && error.contains(why),
            "{rule}: {error}"
        );
    }
    let twice = "- {name: a, match: {namespace: a}, role: x}\n";
    for (text, why) in [
        ("", "one list"),
        ("[]\n---\n[]", "`---`"),
        ("-\n- 7", "expected a rule"),
        ("image: {}", "no list under"),
        (&twice.repeat(2), "earlier rule"),
        (&twice.repeat(5001), "limit is 5000"),
    ] {
        assert!(
            AccessRules::parse(text)
                .err()
                .unwrap()
                .to_string()
                .contains(why),
            "{why}"
        );
    }
}

fn template() -> impl Strategy<Value = String> {
    let pieces = [
        "{namespace}",
        "{service-account}",
        "{namespace-label:team}",
        "*",
        "-",
        "a",
        "/",
        "_",
        ".",
        "-a/",
    ];
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 1..6)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Config::default() })]

    /// Each tenant tries every account, and every text for each `*`, from names that are made to collide.
    #[test]
    fn no_accepted_template_gives_two_tenants_the_same_role(typed in template()) {
        let Ok(template) = RuleTemplate::parse(&typed) else { return Ok(()) };
        let mut owners = HashMap::new();
        let mut patterns = Vec::new();
        for namespace in ["a", "a-a", "aa", "a-a-a"] {
            for team in ["a", "a-a", "a.a", "a_a", "aa"] {
                for account in ["a", "a-a", "a.a", "aa"] {
                    let pod = Pod { namespace: namespace.into(), service_account: account.into(), ..Pod::default() };
                    let labels = NamespaceRules::new(Texts::new(), texts(&format!("team={team}")));
                    let pattern = template.fill(Facts::new(&pod, Some(&labels))).unwrap();
                    let tenant = (typed.contains("{namespace}").then_some(namespace), typed.contains("team").then_some(team));
                    owners.extend(["", "a", "-a", "a/a"].map(|text| (pattern.replace('*', text), tenant)));
                    patterns.push((Glob::new(&pattern), tenant));
                }
            }
        }
        for (role, owner) in &owners {
            let intruder = patterns.iter().find(|(pattern, tenant)| tenant != owner && pattern.matches(role));
            prop_assert!(intruder.is_none(), "{role} is of {owner:?} and of {intruder:?}");
        }
    }

    #[test]
    fn nothing_that_a_tenant_writes_gets_it_past_its_namespaces_rules(
        account in "app|cni|in|interceptor|[a-c.-]{1,5}",
        labels in "(app=collector |team=root )*",
        role in prop::option::of("(pay|root|preview|\\*|\\.\\.)(/[a-c*]{1,2}|/preview-1)?|second"),
        key in prop::option::of("target-role|container-roles|session-policy|policy-arns"),
    ) {
        let mut case = case(RULES, &format!("shop/{account}")).labels("team=pay").flags("--role-chaining --container-roles --session-policies");
        case.pod.labels = texts(&labels);
        for (key, value) in [(Some("role"), role.as_deref()), (key.as_deref(), Some("root/admin"))] {
            if let Some((key, value)) = key.zip(value) {
                case = case.annotate(key, value);
            }
        }
        for own in case.policy.own_decisions(case.facts()) {
            prop_assert!(!matches!(own.decision, Decision::Exempt(_)));
            let role = own.decision.role().map(|role| role.as_str().replace(BASE, ""));
            prop_assert!(role.as_ref().is_none_or(|role| role.starts_with("pay/")), "{role:?}");
        }
        prop_assert!(!case.may_read("user-data") && !case.may_read("meta-data/tags/instance"));
    }
}
