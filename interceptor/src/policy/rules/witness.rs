//! Makes up the pods that a tenant would run to come by a rule. The real decision then judges them.

use std::collections::BTreeSet;

use regex_lite::Regex;

use super::{AccessRule, RuleName, RuleTemplate, TextPattern};
use crate::{
    model::{Base, Pod, RoleArn, arn},
    policy::{Facts, Policy},
};

/// Stands in a template for the name that is being looked for.
const UNKNOWN: &str = "unknown0name";

/// The same for an account whose name does not matter.
const ANY_ACCOUNT: &str = "any0account";

/// A made-up pod, and what it has to be, in words.
pub struct Witness {
    pub pod: Pod,
    /// A name, or a pattern with `*`.
    pub account: String,
    /// What else the pod must have.
    pub needs: Vec<String>,
}

impl Witness {
    /// One that no rule was written for.
    pub fn any(namespace: &str) -> Self {
        let pod = Pod {
            namespace: namespace.into(),
            service_account: UNKNOWN.into(),
            ..Pod::default()
        };
        Self {
            pod,
            account: "*".into(),
            needs: Vec::new(),
        }
    }

    /// The same with this service account.
    #[must_use]
    pub fn with_account(mut self, name: &str) -> Self {
        self.pod.service_account = name.into();
        self.account = name.into();
        self
    }
}

impl Policy {
    /// For each rule that may fit the pod of `facts`, which is a [`Witness::any`]: pods that it matches, and that have `role` by it.
    pub fn witnesses(&self, facts: Facts, role: Option<&RoleArn>) -> Vec<Witness> {
        let rules = facts
            .rules
            .for_namespace(&facts.pod.namespace)
            .chain(&self.flag_rules);
        let mut witnesses = Vec::new();
        for rule in rules.filter(|rule| !rule.deny) {
            let witness = || rule.witness(&facts.pod.namespace);
            if !rule.selector.fits_pod(&witness().pod, || false) {
                continue;
            }
            witnesses.push(witness());
            let templates = rule
                .role
                .iter()
                .chain(&rule.allow)
                .filter(|template| template.names_account());
            let names = templates.flat_map(|template| solve(template, facts, self.base(), role));
            witnesses.extend(names.map(|name| witness().with_account(&name)));
        }
        witnesses
    }

    /// Names that a new namespace could take, to come by a rule and so by `role`. Each is with what it stands for.
    pub fn names_to_take(&self, facts: Facts, role: Option<&RoleArn>) -> Vec<(String, String)> {
        let mut names = Vec::new();
        for rule in facts
            .rules
            .all()
            .chain(self.flag_rules.iter().map(AsRef::as_ref))
        {
            let Some(pattern) = rule.selector.namespace.as_ref().filter(|_| !rule.deny) else {
                continue;
            };
            names.push((sample(pattern), pattern.text()));
            let pod = Witness::any(UNKNOWN).with_account(ANY_ACCOUNT).pod;
            let facts = Facts { pod: &pod, ..facts };
            let templates = rule.role.iter().chain(&rule.allow);
            let solved = templates.flat_map(|template| solve(template, facts, self.base(), role));
            names.extend(solved.map(|name| (name.clone(), name)));
        }
        names
    }

    /// The other ARNs under which the pod of `facts` may come by the role called `name`. IAM has one role of a name, whatever its path or case.
    pub fn spellings(&self, facts: Facts, name: &str) -> BTreeSet<RoleArn> {
        let rules = facts
            .rules
            .for_namespace(&facts.pod.namespace)
            .chain(&self.flag_rules);
        let templates = rules.flat_map(|rule| rule.role.iter().chain(&rule.allow));
        let of_rules = templates.filter_map(|template| template.fill(facts).ok());
        let annotations = facts
            .namespace
            .iter()
            .flat_map(|namespace| namespace.annotations.values());
        let of_namespace =
            annotations.flat_map(|text| text.split(|mark| "\"'[](),|^$ \n".contains(mark)));
        let spelt = |pattern: String| {
            let (path, last) = pattern.split_at(pattern.rfind('/').map_or(0, |slash| slash + 1));
            // A `*` can match a slash too.
            let is_open = last.len() > 1
                && last.ends_with('*')
                && !wildmatch::WildMatch::new(last).matches(name);
            let path = if is_open {
                format!("{pattern}/")
            } else {
                path.into()
            };
            let path = path
                .replace(".*", "*")
                .replace('*', "any0")
                .replace(UNKNOWN, "any0");
            let names = [last.into(), name.into(), name.to_lowercase()];
            let names = names
                .into_iter()
                .filter(|spelt: &String| spelt.eq_ignore_ascii_case(name));
            Vec::from_iter(
                names
                    .filter_map(|name| RoleArn::resolve(&(path.clone() + &name), self.base()).ok()),
            )
        };
        of_rules
            .chain(of_namespace.map(String::from))
            .flat_map(spelt)
            .collect()
    }

    /// The rule by which the pod has or may name `role`, or else what its objects say.
    pub fn basis(&self, facts: Facts, role: &RoleArn) -> Option<String> {
        if let Ok((rule, _)) = self.matched(facts).permission(role) {
            return Some(RuleName::to_string(rule));
        }
        let how = self.permit(facts, role).ok()?;
        Some(match how.split_once(": ") {
            Some((key, _)) => format!("the namespace's {key}"),
            None => how,
        })
    }
}

impl AccessRule {
    fn witness(&self, namespace: &str) -> Witness {
        let selector = &self.selector;
        let mut witness = Witness::any(namespace);
        if let Some(account) = &selector.service_account {
            witness.pod.service_account = sample(account);
            witness.account = account.text();
        }
        for (key, value) in &selector.pod_labels {
            witness.pod.labels.insert(key.clone(), sample(value));
            witness
                .needs
                .push(format!("the label {key}={}", value.text()));
        }
        witness.pod.host_network = selector.host_network;
        witness
            .needs
            .extend(selector.host_network.then(|| "hostNetwork".into()));
        witness.pod.mirror_of = selector.static_pods.then(String::new);
        witness
            .needs
            .extend(selector.static_pods.then(|| "a static pod".into()));
        witness
    }
}

fn sample(pattern: &TextPattern) -> String {
    pattern.text().replace('*', "any0")
}

/// A name that, in place of [`UNKNOWN`] among the `facts`, makes the template match `role`.
fn solve(
    template: &RuleTemplate,
    facts: Facts,
    base: Option<&Base>,
    role: Option<&RoleArn>,
) -> Option<String> {
    let pattern = regex_lite::escape(&arn::expand(&template.fill(facts).ok()?, base));
    let pattern = pattern
        .replace(r"\*", ".*")
        .replace(ANY_ACCOUNT, "[a-z0-9.-]+")
        .replace(UNKNOWN, "([a-z0-9](?:[a-z0-9.-]*[a-z0-9])?)");
    let found = Regex::new(&format!("^{pattern}$"))
        .ok()?
        .captures(role?.as_str())?;
    Some(found.get(1)?.as_str().into())
}
