//! What the rules that match one pod add up to.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{AccessRule, RuleName, Unfilled, selector::Glob};
use crate::{
    model::{Base, Narrowing, RoleArn, Texts, arn, quote},
    policy::{AllowList, Facts, MetadataPath, Pending, Policy, Refusal, digest, keys::IRSA_ROLE},
};

/// The named rules in their order, and then those of flags.
pub struct Matched<'a> {
    facts: Facts<'a>,
    base: Option<&'a Base>,
    rules: Vec<&'a Arc<AccessRule>>,
    /// What is not known yet. Until it is, the pod can be denied or exempt, and has no role.
    pub undecided: Option<Refusal>,
}

/// What rules set for a pod's sessions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SessionTerms {
    pub duration: Option<Duration>,
    pub tags: Texts,
    /// The keys of the tags that pass down a chain of roles. `None` means all.
    pub transitive_tags: Option<BTreeSet<String>>,
    /// With the name of its rule.
    pub narrowing: Option<(String, Narrowing)>,
}

/// Which of the node's metadata one pod may read.
#[derive(Clone, Default)]
pub struct MetadataAccess(Vec<Arc<AccessRule>>);

impl MetadataAccess {
    fn lists(&self) -> impl Iterator<Item = &AllowList> {
        self.0.iter().filter_map(|rule| rule.metadata.as_ref())
    }

    /// The path to ask the real service for, if the pod may read it.
    pub fn upstream_path(&self, path: &MetadataPath) -> Option<String> {
        self.lists().find_map(|list| list.upstream_path(path))
    }

    /// Each pattern and secret that it opens.
    pub fn items(&self) -> BTreeSet<String> {
        self.lists().flat_map(AllowList::items).collect()
    }
}

impl Policy {
    /// The rules that match this pod.
    pub fn matched<'a>(&'a self, facts: Facts<'a>) -> Matched<'a> {
        let pod = facts.pod;
        let fits_pod =
            |rule: &&Arc<AccessRule>| rule.selector.fits_pod(pod, || self.names_a_role(pod));
        let is_own = self
            .rules_config_map
            .as_ref()
            .is_some_and(|config_map| config_map.is_own(pod));
        let labels = facts.namespace.map(|namespace| &namespace.labels);
        let mut undecided = (!facts.rules.are_usable()).then_some(Refusal::Pending(Pending::Rules));
        let mut rules = Vec::new();
        for rule in facts.rules.for_namespace(&pod.namespace).filter(fits_pod) {
            match rule.selector.fits_namespace(labels) {
                // Denying the agents or the servers would cut every other pod off too.
                _ if rule.deny && is_own => {}
                Some(true) => rules.push(rule),
                Some(false) => {}
                None => {
                    undecided
                        .get_or_insert(Refusal::Pending(Pending::Namespace(pod.namespace.clone())));
                }
            }
        }
        if undecided.is_some() {
            rules.retain(|rule| rule.deny);
        }
        let discovered = self.discovered.get();
        let default_role = discovered.and_then(|found| found.default_role.as_ref());
        let of_flags = self.flag_rules.iter().chain(default_role).filter(fits_pod);

        let rule_gives_role = rules.iter().any(|rule| rule.role.is_some());
        rules.extend(of_flags);

        if rules.iter().any(|rule| rule.is_last_resort) {
            let has_other_source = rule_gives_role || self.has_own_source(facts);
            if !has_other_source && self.awaits_account(facts) {
                undecided.get_or_insert(Refusal::Pending(Pending::Account));
            }
            // The node's network, and with it the way to the API server, may rest on a hostNetwork add-on.
            let can_wait = undecided.is_some() && !pod.host_network;
            if has_other_source || can_wait {
                rules.retain(|rule| !rule.is_last_resort);
            }
        }
        Matched {
            facts,
            base: self.base(),
            rules,
            undecided: undecided.or(discovered
                .is_none()
                .then_some(Refusal::Pending(Pending::Discovery))),
        }
    }

    /// Whether a platform's add-ons are exempt.
    pub fn has_preset(&self) -> bool {
        self.flag_rules.iter().any(|rule| rule.is_last_resort)
    }

    /// Whether the pod has credentials by its annotations, its environment or its service account.
    fn has_own_source(&self, facts: Facts) -> bool {
        let account = facts.service_account.filter(|_| self.web_identity);
        self.names_a_role(facts.pod)
            || facts.pod.brings_credentials()
            || account.is_some_and(|account| account.annotations.contains_key(IRSA_ROLE))
    }

    fn awaits_account(&self, facts: Facts) -> bool {
        self.web_identity && facts.pod.mirror_of.is_none() && facts.service_account.is_none()
    }
}

impl<'a> Matched<'a> {
    fn first(&self, does: impl Fn(&AccessRule) -> bool) -> Option<&'a AccessRule> {
        self.rules
            .iter()
            .map(|&rule| rule.as_ref())
            .find(|rule| does(rule))
    }

    /// The names of those that have one.
    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.rules.iter().filter_map(|rule| rule.name.named())
    }

    /// The rule that cuts the pod off.
    pub fn denial(&self) -> Option<&'a RuleName> {
        self.first(|rule| rule.deny).map(|rule| &rule.name)
    }

    /// The rule by which the pod reaches the real metadata service.
    pub fn exemption(&self) -> Option<&'a RuleName> {
        let exempting = self
            .first(|rule| rule.exempt)
            .filter(|_| self.denial().is_none());
        exempting.map(|rule| &rule.name)
    }

    /// Whether the pod is exempt whatever its annotations are.
    pub fn is_exempt_in_any_case(&self) -> bool {
        self.first(|rule| rule.exempt && !rule.is_last_resort && !rule.selector.names_no_role)
            .is_some()
    }

    /// The earlier or stronger rule that leaves this named one nothing to say about the pod.
    pub fn shadow_over(&self, name: &str) -> Option<&'a RuleName> {
        let rule = self.first(|rule| rule.name.named() == Some(name))?;
        let session = &rule.session;
        let gives_only_role = rule.allow.is_empty()
            && rule.metadata.is_none()
            && session.duration.is_none()
            && session.tags.is_empty()
            && session.transitive_tags.is_none()
            && session.narrowing.is_none();
        let first_role = self
            .first(|rule| rule.role.is_some())
            .filter(|_| gives_only_role);
        let strongest = self
            .denial()
            .or(self.exemption())
            .or(first_role.map(|rule| &rule.name));
        strongest.filter(|strongest| **strongest != rule.name)
    }

    /// The role of a pod that names none, and the rule that gives it.
    pub fn role(&self) -> Result<Option<(RoleArn, &'a RuleName)>, Refusal> {
        let Some(rule) = self.first(|rule| rule.role.is_some()) else {
            return Ok(None);
        };
        Ok(self.role_by(rule)?.map(|role| (role, &rule.name)))
    }

    fn role_by(&self, rule: &AccessRule) -> Result<Option<RoleArn>, Refusal> {
        let Some(template) = &rule.role else {
            return Ok(None);
        };
        let role = template
            .fill(self.facts)
            .map_err(|why| self.unfilled(rule, why))?;
        let role = RoleArn::resolve(&role, self.base).map_err(|why| Refusal::BadRole {
            rule: rule.name.clone(),
            why,
        })?;
        Ok(Some(role))
    }

    fn unfilled(&self, rule: &AccessRule, why: Unfilled) -> Refusal {
        match self.facts.namespace {
            None => Refusal::Pending(Pending::Namespace(self.facts.pod.namespace.clone())),
            Some(_) => Refusal::Unfilled {
                rule: rule.name.clone(),
                why,
            },
        }
    }

    /// The rule that lets the pod name this role, and how. Otherwise, how each `allow` falls short.
    pub fn permission(&self, role: &RoleArn) -> Result<(&'a RuleName, String), Vec<String>> {
        let mut shortfalls = Vec::new();
        for rule in &self.rules {
            if self
                .role_by(rule)
                .is_ok_and(|given| given.as_ref() == Some(role))
            {
                return Ok((&rule.name, "it gives this role".into()));
            }
            for template in &rule.allow {
                let shortfall = match template
                    .fill(self.facts)
                    .map(|pattern| arn::expand(&pattern, self.base))
                {
                    Ok(pattern) if Glob::new(&pattern).matches(role.as_str()) => {
                        return Ok((
                            &rule.name,
                            format!("{} matches {}", quote(&pattern), quote(role.as_str())),
                        ));
                    }
                    Ok(pattern) => format!("{} does not match", quote(&pattern)),
                    Err(why) => why.to_string(),
                };
                shortfalls.push(format!("{}: {shortfall}", rule.name));
            }
        }
        Err(shortfalls)
    }

    /// Of each setting, and of each tag, the first counts.
    pub fn session_terms(&self) -> Result<SessionTerms, Refusal> {
        let mut terms = SessionTerms::default();
        for rule in &self.rules {
            let session = &rule.session;
            terms.duration = terms.duration.or(session.duration);
            if terms.transitive_tags.is_none() {
                terms.transitive_tags = session.transitive_tags.clone().map(BTreeSet::from_iter);
            }
            for (key, value) in &session.tags {
                // To STS, a key's case makes no difference.
                if !terms
                    .tags
                    .keys()
                    .any(|known| known.eq_ignore_ascii_case(key))
                {
                    let value = value
                        .fill(self.facts)
                        .map_err(|why| self.unfilled(rule, why))?;
                    terms.tags.insert(key.clone(), value);
                }
            }
            let Some(narrowing) = &session.narrowing else {
                continue;
            };
            let name = rule.name.named().unwrap_or_default();
            let (first, in_force) = terms
                .narrowing
                .get_or_insert_with(|| (name.into(), narrowing.clone()));
            if in_force != narrowing {
                return Err(Refusal::TwoPolicies {
                    first: first.clone(),
                    second: rule.name.clone(),
                });
            }
        }
        Ok(terms)
    }

    /// A pod that is denied may read nothing.
    pub fn metadata(&self) -> MetadataAccess {
        let opening = self
            .rules
            .iter()
            .filter(|rule| rule.metadata.is_some() && self.denial().is_none());
        MetadataAccess(opening.map(|&rule| rule.clone()).collect())
    }

    /// Changes whenever named rules change what the server would give the pod. It is empty if none bears on that.
    pub fn fingerprint(&self) -> String {
        let named = self.rules.iter().filter(|rule| rule.name.named().is_some());
        let filled = |template: &super::RuleTemplate| template.fill(self.facts).ok();
        let roles: Vec<_> = named
            .clone()
            .flat_map(|rule| &rule.role)
            .map(filled)
            .collect();
        let allowed: BTreeSet<_> = named.flat_map(|rule| &rule.allow).map(filled).collect();
        let terms = self.session_terms().ok();
        if roles.is_empty() && allowed.is_empty() && terms == Some(SessionTerms::default()) {
            return String::new();
        }
        // Agents and servers of all releases must agree on this form.
        let terms = terms.map(|terms| {
            let narrowing = terms
                .narrowing
                .map(|(_, narrowing)| (narrowing.policy, narrowing.arns));
            (
                terms.duration.map(|duration| duration.as_secs()),
                terms.tags,
                terms.transitive_tags,
                narrowing,
            )
        });
        digest(&serde_json::to_vec(&(roles, allowed, terms)).unwrap_or_default())
    }
}
