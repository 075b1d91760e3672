//! Several ConfigMaps of rules, side by side.

use super::{Case, RulesInForce, case};
use crate::{
    model::Texts,
    policy::{Edition, RuleSource, SourceRules},
};

const BY_NAME: &str = r#"[{name: all, match: {namespace: "*"}, role: "{namespace}"}]"#;
const READERS: &str = r#"[{name: all, match: {namespace: "*"}, allow: ["{namespace}-reader"]}]"#;
const DENY: &str = "[{name: stop, match: {namespace: shop}, deny: true}]";

fn data(all: &[(&str, &str)]) -> Texts {
    all.iter()
        .map(|&(key, text)| (key.into(), text.into()))
        .collect()
}

/// The rules after a reading of these sources, and the names of those that were refused.
fn read<'a>(before: &RulesInForce, all: &[(&'a str, &str, u64)]) -> (RulesInForce, Vec<&'a str>) {
    let data = Vec::from_iter(all.iter().map(|(_, text, _)| data(&[("rules.yaml", text)])));
    let editions = all
        .iter()
        .zip(&data)
        .map(|(&(name, _, version), data)| Edition {
            source: if name == "chart" {
                RuleSource::Chart
            } else {
                RuleSource::Other(name.into())
            },
            data,
            version,
        });
    let editions = Vec::from_iter(editions);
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

#[test]
fn rules_under_another_key_are_refused_and_their_denials_apply() {
    let judge = |all: &[_]| {
        let edition = Edition {
            source: RuleSource::Chart,
            data: &data(all),
            version: 1,
        };
        let denials = RulesInForce::of_one(RuleSource::Chart, edition.denials());
        let verdict = RulesInForce::default().judge(&[edition]).remove(0);
        (verdict.err().map(|why| why.to_string()), denials)
    };
    for all in [
        &[("deny.yaml", DENY), ("rules.yaml", "[]")][..],
        &[("deny.yaml", DENY)],
    ] {
        let (why, denials) = judge(all);
        assert!(why.unwrap().contains("under the key deny.yaml"));
        shop_under(&denials).is_refused("the rule stop denies");
    }
    let notes = ("README", "Ask us first:\n- by mail\n- by chat: #iam");
    assert_eq!(judge(&[notes, ("rules.yaml", "[]")]).0, None);
    assert_eq!(judge(&[notes]).0.unwrap(), "it has no key rules.yaml");
}
