//! Denials that stand alone, and versions that arrive in any order.

use super::{AccessRules, Case, RulesInForce, case};
use crate::policy::{RuleSource::Chart, SourceRules};

const GRANT: &str = "{name: grant, match: {namespace: shop}, role: app}";
const DENY: &str = "{name: stop, match: {namespace: shop}, deny: true}";
const INVALID: &str = "{name: slip, match: {namespace: shop}}";

fn edition(rules: &[&str], version: u64) -> RulesInForce {
    let text = format!("[{}]", rules.join(", "));
    match AccessRules::parse(&text) {
        Ok(usable) => RulesInForce::of(usable.into(), version),
        Err(_) => RulesInForce::of_one(Chart, SourceRules::denials_in(&Chart, &text, version)),
    }
}

fn shop_under(editions: impl IntoIterator<Item = RulesInForce>) -> Case {
    let mut rules = RulesInForce::default();
    editions.into_iter().for_each(|next| rules.merge(next));
    Case {
        rules,
        ..case("[]", "shop/app")
    }
}

#[test]
fn a_denial_applies_beside_any_mistake_in_another_rule() {
    let key_twice = "{name: twice, match: {namespace: shop}, role: a, role: b}";
    for mistake in [INVALID, key_twice, DENY, "7"] {
        let editions = [edition(&[GRANT], 1), edition(&[mistake, DENY], 2)];
        shop_under(editions).is_refused("the rule stop");
    }
}

#[test]
fn a_denial_beats_a_flags_exemption_whatever_is_unread() {
    let exempt = |case: Case| case.flags("--exempt=namespace=shop");
    exempt(shop_under([edition(&[INVALID, DENY], 1)])).is_refused("the rule stop");

    let by_label = "{name: teams, match: {namespaceLabels: {team: a}}, role: app}";
    let unknown_namespace = Case {
        namespace: None,
        ..exempt(shop_under([edition(&[by_label, DENY], 1)]))
    };
    unknown_namespace.is_refused("the rule stop");
}

#[test]
fn only_newer_usable_rules_lift_a_denial_in_whatever_order_they_arrive() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let mut editions = vec![
            edition(&[GRANT], 1),
            edition(&[GRANT, INVALID, DENY], 2),
            edition(&[GRANT, INVALID], 3),
        ];
        random.shuffle(&mut editions);
        shop_under(editions.clone()).is_refused("the rule stop");

        editions.push(edition(&[GRANT], 4));
        random.shuffle(&mut editions);
        assert_eq!(shop_under(editions).gets(), "app");
    }
}
