//! What a change of access rules does besides changing roles, and which rules do nothing.

use std::collections::{BTreeSet, HashMap};

use crate::{
    cli::objects::{Side, workloads::Workload},
    model::Pod,
    policy::{self, AccessRule, RuleName},
};

/// What changes in a pod's session and metadata.
pub fn changes(pod: &Pod, today: &Side, planned: &Side) -> Vec<String> {
    let before = today.policy.matched(today.facts(pod));
    let after = planned.policy.matched(planned.facts(pod));
    let mut changes = Vec::new();
    let has_session = || {
        planned
            .policy
            .own_decisions(planned.facts(pod))
            .iter()
            .any(|own| own.decision.role().is_some())
    };
    if let (Ok(then), Ok(now)) = (before.session_terms(), after.session_terms())
        && then != now
        && has_session()
    {
        let policy = |terms: &crate::policy::SessionTerms| {
            terms.narrowing.clone().map(|(_, narrowing)| narrowing)
        };
        let parts = [
            ("policy", policy(&then) != policy(&now)),
            ("duration", then.duration != now.duration),
            (
                "tags",
                then.tags != now.tags || then.transitive_tags != now.transitive_tags,
            ),
        ];
        changes.extend(
            parts
                .iter()
                .filter(|(_, differs)| *differs)
                .map(|(part, _)| format!("its session's {part} would change")),
        );
    }
    let then = before.metadata().items();
    let now = after.metadata().items();
    changes.extend(
        now.difference(&then)
            .map(|item| format!("it could read {item}")),
    );
    changes.extend(
        then.difference(&now)
            .map(|item| format!("it could no longer read {item}")),
    );
    changes
}

/// A warning for each rule that matches no workload, or that other rules override wherever it matches.
pub fn idle_rules(workloads: &[Workload], planned: &Side) -> Vec<String> {
    // For each rule that matches: what overrides it at each workload, if anything does.
    let mut shadows = HashMap::<&str, BTreeSet<Option<String>>>::new();
    for Workload { pod, .. } in workloads {
        let matched = planned.policy.matched(planned.facts(pod));
        for name in matched.names() {
            shadows
                .entry(name)
                .or_default()
                .insert(matched.shadow_over(name).map(RuleName::to_string));
        }
    }
    let warning = |name: &str| {
        let Some(shadows) = shadows.get(name) else {
            return Some(format!("the rule {name} matches no workload"));
        };
        let by: Vec<_> = shadows.iter().cloned().collect::<Option<_>>()?;
        Some(format!(
            "the rule {name} is shadowed by {}",
            by.join(" and ")
        ))
    };
    planned
        .rules
        .all()
        .filter_map(|rule| rule.name.named())
        .filter_map(warning)
        .collect()
}

/// What the planned rules, and the flags that are rules, give beyond today's.
pub fn widenings(today: &Side, planned: &Side) -> Vec<String> {
    fn all(side: &Side) -> Vec<&AccessRule> {
        let of_flags = side.policy.flag_rules.iter().map(AsRef::as_ref);
        side.rules.all().chain(of_flags).collect()
    }
    let mut widenings = policy::widenings(&all(today), &all(planned));
    // A platform has many rules of one name.
    widenings.dedup();
    widenings
}

/// A finding for each rule that leaves nothing to the others.
pub fn too_wide(planned: &Side) -> Vec<String> {
    let too_wide = planned
        .rules
        .all()
        .filter(|rule| rule.allows_any_role_everywhere());
    too_wide
        .map(|rule| format!("{} lets every namespace name any role", rule.name))
        .collect()
}
