//! Several ConfigMaps of rules, side by side.

use super::{Case, RulesInForce, case};
use crate::policy::{Edition, RuleSource, SourceRules};

const BY_NAME: &str = r#"[{name: all, match: {namespace: "*"}, role: "{namespace}"}]"#;
const READERS: &str = r#"[{name: all, match: {namespace: "*"}, allow: ["{namespace}-reader"]}]"#;
const DENY: &str = "[{name: stop, match: {namespace: shop}, deny: true}]";

/// The rules after a reading of these sources, and the names of those that were refused.
fn read<'a>(before: &RulesInForce, all: &[(&'a str, &str, u64)]) -> (RulesInForce, Vec<&'a str>) {
    let edition = |&(name, text, version): &(&str, _, u64)| Edition {
        source: if name == "chart" {
            RuleSource::Chart
        } else {
            RuleSource::Other(name.into())
        },
        text,
        version,
    };
    let editions: Vec<_> = all.iter().map(edition).collect();
    let (mut new, mut refused) = (RulesInForce::default(), Vec::new());
    for ((edition, verdict), (name, ..)) in editions.iter().zip(before.judge(&editions)).zip(all) {
        refused.extend(verdict.is_err().then_some(*name));
        let rules = verdict.map(|rules| SourceRules::of(rules, edition.version));
        new.sources
            .insert(edition.source.clone(), rules.unwrap_or_default());
        new.complete_at = new.complete_at.max(edition.version);
    }
    let mut after = before.clone();
    after.merge(new);
    (after, refused)
}

fn shop_under(rules: &RulesInForce) -> Case {
    Case {
        rules: rules.clone(),
        ..case("[]", "shop/app")
    }
}

#[test]
fn the_charts_rules_come_first_and_then_the_others_by_name() {
    let gives = |role| format!("[{{name: same, match: {{namespace: shop}}, role: {role}}}]");
    let [first, second, third] = ["first", "second", "third"].map(gives);
    let mut all = vec![("b", &*third, 1), ("a", &second, 2), ("chart", "[]", 3)];
    assert_eq!(
        shop_under(&read(&RulesInForce::default(), &all).0).gets(),
        "second"
    );
    all[2].1 = &first;
    assert_eq!(
        shop_under(&read(&RulesInForce::default(), &all).0).gets(),
        "first"
    );
}

#[test]
fn each_source_fails_alone_and_a_rule_is_named_with_its_source() {
    let all = [("chart", BY_NAME, 1), ("slip", "[7]", 2), ("team", DENY, 3)];
    let (rules, refused) = read(&RulesInForce::default(), &all);
    assert_eq!(refused, ["slip"]);
    shop_under(&rules).is_refused("the rule team/stop denies");
}

#[test]
fn of_two_sources_that_clash_the_later_edit_is_refused() {
    let none = RulesInForce::default();
    let all = [("chart", "[]", 1), ("a", READERS, 3), ("b", BY_NAME, 2)];
    let (rules, refused) = read(&none, &all);
    assert_eq!(refused, ["a"]);

    let edited = format!("# edited\n{BY_NAME}");
    let all = [("chart", "[]", 1), ("a", READERS, 3), ("b", &edited, 4)];
    assert_eq!(read(&rules, &all).1, ["a"], "an edit of the one in force");
    let all = [
        ("chart", "[]", 1),
        ("a", READERS, 3),
        ("b", "[]", 4),
        ("c", BY_NAME, 5),
    ];
    assert_eq!(read(&rules, &all).1, ["c"], "an edit that makes room");
    let all = [("chart", BY_NAME, 9), ("a", READERS, 3)];
    assert_eq!(read(&none, &all).1, ["a"], "on a new node");
}

#[test]
fn only_a_later_reading_removes_a_source_in_whatever_order_they_arrive() {
    let reading = |all: &[_]| read(&RulesInForce::default(), all).0;
    let with = reading(&[("chart", BY_NAME, 1), ("team", DENY, 5)]);
    for (version, stays) in [(4, true), (6, false)] {
        let without = reading(&[("chart", BY_NAME, version)]);
        for (mut first, second) in [(with.clone(), without.clone()), (without, with.clone())] {
            first.merge(second);
            assert_eq!(first.sources.len() == 2, stays, "at {version}");
        }
    }
}
