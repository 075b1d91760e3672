//! Rules that are sound alone, and together give two tenants one role.

use std::collections::BTreeSet;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::policy::rules::{selector::Glob, template::RuleTemplate};

/// Each rule is `MATCH => TEMPLATE`, where a plain word is a namespace.
fn clash(rules: [&str; 2]) -> Option<String> {
    let written = |(name, rule): (&str, &str)| {
        let (matched, template) = rule.split_once(" => ").unwrap();
        let matched = if matched.contains(':') {
            matched.into()
        } else {
            format!("namespace: '{matched}'")
        };
        format!("- {{name: {name}, match: {{{matched}}}, allow: ['{template}']}}\n")
    };
    let text: String = ["first", "second"]
        .into_iter()
        .zip(rules)
        .map(written)
        .collect();
    AccessRules::parse(&text)
        .err()
        .map(|error| error.to_string())
}

#[test]
fn a_clash_names_both_rules_and_an_example() {
    for (rules, example) in [
        (
            [
                "web => web-{service-account}",
                "web-eu => web-eu-{service-account}",
            ],
            r#""web-eu-a" to the namespace web and to the namespace web-eu"#,
        ),
        (
            ["* => {namespace}", "* => {namespace}-reader"],
            r#""a-reader" to the namespace a-reader and to the namespace a"#,
        ),
        (
            ["* => pod-{namespace}", "shop => pod-shop-reader"],
            "to the namespace shop-reader",
        ),
        (
            ["shop => pod-{service-account}", "bank => pod-billing"],
            r#""pod-billing" to"#,
        ),
        (["web => web-*", "web-eu => Web-EU-*"], r#""web-eu-" to"#),
        (
            ["web => web-{service-account}", "web-eu => web-eu-admin"],
            r#""web-eu-admin" to"#,
        ),
        (
            ["a => app-{service-account}", "b => app-{service-account}"],
            r#""app-a" to the namespace a and to the namespace b"#,
        ),
        (
            ["* => {namespace}/*", "pr-* => preview/{namespace}"],
            "to the namespace preview and",
        ),
        (
            [
                "* => {namespace}",
                "* => arn:aws:iam::123456789012:role/{namespace}-b",
            ],
            r#""a-b" to"#,
        ),
        (
            ["* => {namespace}/*", "* => {namespace-label:team}/*"],
            "and to a namespace labelled team=",
        ),
    ] {
        let error = clash(rules).expect(rules[0]);
        for part in ["the rule first", "the rule second", example] {
            assert!(error.contains(part), "{rules:?}: {error}");
        }
    }
}

#[test]
fn roles_that_are_apart_or_shared_on_purpose_pass() {
    for rules in [
        [
            "web => web/{service-account}",
            "web-eu => web-eu/{service-account}",
        ],
        ["* => {namespace}/*", "* => {namespace}/reader"],
        ["* => {namespace}/*", "web => web/{service-account}"],
        ["* => {namespace}", "* => {namespace}@reader"],
        ["* => {namespace}-reader", "* => {namespace}-writer"],
        ["dev-* => {namespace}", "prod-* => {namespace}-reader"],
        ["* => {namespace}reader", "* => {namespace}-reader"],
        ["* => {namespace}/*", "ops => web/ops"],
        ["web => web-{service-account}", "ops => web-reader"],
        ["* => {namespace}", "ops => logs-reader"],
        ["* => {namespace}/*", "ops => *"],
        ["a => logs-*", "b => logs-reader"],
        [
            "* => {namespace-label:team}/*",
            "pr-* => preview/{namespace}",
        ],
        [
            "* => {namespace-label:team}/*",
            "namespaceLabels: {team: pay} => pay/{namespace}",
        ],
        [
            "a => arn:aws:iam::111111111111:role/x-{service-account}",
            "b => arn:aws:iam::222222222222:role/x-{service-account}",
        ],
    ] {
        assert_eq!(clash(rules), None, "{rules:?}");
    }
}

#[test]
fn thousands_of_tenants_pass_and_too_many_alike_are_refused() {
    let rules = |count: usize, rule: fn(usize) -> String| {
        let text: String = (0..count)
            .map(|index| format!("- {{name: r{index}, {}}}\n", rule(index)))
            .collect();
        AccessRules::parse(&text).map(drop)
    };
    rules(5000, |index| {
        format!("match: {{namespace: n{index}}}, allow: ['{{namespace}}/*']")
    })
    .unwrap();
    rules(2000, |index| {
        format!("match: {{namespace: 's*'}}, allow: ['{{namespace}}/{index}/*']")
    })
    .unwrap();
    let alike = rules(300, |index| {
        format!("match: {{namespace: '*'}}, allow: ['{{namespace-label:team}}/{index}/*']")
    });
    assert!(alike.unwrap_err().to_string().contains("too many to check"));
}

const NAMESPACES: [&str; 7] = ["a", "b", "a-a", "a-b", "aa", "ab", "a-a-a"];

/// With a field, so that its roles are a tenant's own.
fn rule() -> impl Strategy<Value = (&'static str, String)> {
    let piece = || {
        prop::sample::select(vec![
            "",
            "",
            "a",
            "-a",
            "a-",
            "/",
            "/*",
            "/{service-account}",
            "-b",
        ])
    };
    let field = prop::sample::select(vec!["{namespace}", "{namespace}", "a-{service-account}"]);
    let template = (piece(), field, piece(), piece())
        .prop_map(|(first, field, second, third)| [first, field, second, third].concat());
    (prop::sample::select(vec!["*", "a*", "a", "a-a"]), template)
}

/// Each pattern that the rule gives, with the namespace that gets it.
fn given((matched, template): &(&str, String)) -> Vec<(&'static str, String)> {
    let template = RuleTemplate::parse(template).unwrap();
    let namespaces = NAMESPACES
        .into_iter()
        .filter(|name| Glob::new(matched).matches(name));
    let fill = |(namespace, account): (&'static str, &str)| {
        let pod = Pod {
            namespace: namespace.into(),
            service_account: account.into(),
            ..Pod::default()
        };
        (
            namespace,
            template
                .fill(Facts::new(&pod, None))
                .unwrap()
                .trim_start_matches('/')
                .into(),
        )
    };
    namespaces
        .flat_map(|namespace| NAMESPACES.map(|account| (namespace, account)))
        .map(fill)
        .collect()
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..Config::default() })]

    /// Tenants whose names are made to collide try every account, and some texts for each `*`.
    #[test]
    fn no_accepted_pair_gives_two_tenants_the_same_role(first in rule(), second in rule()) {
        let [left, right] = [&first, &second].map(|(matched, template)| format!("{matched} => {template}"));
        if clash([&left, &right]).is_some() {
            return Ok(());
        }
        let patterns = BTreeSet::from_iter([given(&first), given(&second)].concat());
        let globs: Vec<_> = patterns.iter().map(|(tenant, pattern)| (tenant, Glob::new(pattern))).collect();
        for (owner, pattern) in &patterns {
            for role in BTreeSet::from(["a", "a-a", "a/a"].map(|text| pattern.replace('*', text))) {
                let intruder = globs.iter().find(|(tenant, glob)| *tenant != owner && glob.matches(&role));
                prop_assert!(intruder.is_none(), "{role} is of {owner} and of {:?}", intruder.map(|(tenant, _)| tenant));
            }
        }
    }
}
