//! Finds every way to a role, by putting made-up pods before the agent's own decision.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::{
    cli::objects::Side,
    model::{Pod, Request, RoleArn},
    policy::{Decision, Witness},
};

/// What is being looked for.
pub enum Goal {
    Role(RoleArn),
    /// The role of this one's name, under any path.
    Name(RoleArn),
    /// An exemption.
    NodeRole,
}

/// How some pods of one namespace can come by it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Way {
    /// These two are names, or patterns with `*`.
    pub namespace: String,
    pub service_account: String,
    /// What else a pod must have.
    pub needs: Vec<String>,
    /// The rule, flag or annotation.
    pub by: String,
    /// The role's path and name, where the pod must spell it otherwise than it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spelling: Option<String>,
    /// False if the namespace would have to be made first.
    pub namespace_exists: bool,
}

impl Way {
    /// One that a setting opens to every pod.
    pub fn for_all(by: impl Into<String>) -> Self {
        Self {
            namespace: "*".into(),
            service_account: "*".into(),
            needs: Vec::new(),
            by: by.into(),
            spelling: None,
            namespace_exists: true,
        }
    }
}

impl Goal {
    /// In each namespace of the `side`, and in those that could be made.
    pub fn ways(&self, side: &Side) -> BTreeSet<Way> {
        let nobody = Witness::any("");
        let to_make = |goal: &Self| {
            side.policy
                .names_to_take(side.facts(&nobody.pod), goal.role())
        };
        let mut namespaces = BTreeMap::from_iter(to_make(self));
        // Paths that rules give to the namespaces that they match, and to any.
        let samples = Vec::from_iter(namespaces.keys().cloned());
        let paths: BTreeSet<_> = samples
            .iter()
            .flat_map(|name| self.spellings(side, name))
            .collect();
        namespaces.extend(
            paths
                .into_iter()
                .flat_map(|role| to_make(&Self::Role(role))),
        );
        let any = Witness::any("any0");
        namespaces.insert(any.pod.namespace, "*".into());
        namespaces.extend(
            side.namespaces
                .keys()
                .map(|name| (name.clone(), name.clone())),
        );
        let ways = namespaces
            .iter()
            .flat_map(|(name, shown)| self.ways_by_any_spelling(side, name, shown));
        let mut ways: BTreeSet<_> = ways.collect();
        // What any new namespace could do need not be said of each.
        let in_any = |way: &Way| Way {
            namespace: "*".into(),
            spelling: None,
            ..way.clone()
        };
        let of_any: Vec<_> = ways
            .iter()
            .filter(|way| way.namespace == "*")
            .map(in_any)
            .collect();
        ways.retain(|way| {
            way.namespace_exists || way.namespace == "*" || !of_any.contains(&in_any(way))
        });
        ways
    }

    fn role(&self) -> Option<&RoleArn> {
        match self {
            Self::Role(role) | Self::Name(role) => Some(role),
            Self::NodeRole => None,
        }
    }

    fn spellings(&self, side: &Side, namespace: &str) -> BTreeSet<RoleArn> {
        let Self::Name(role) = self else {
            return BTreeSet::new();
        };
        side.with_bare_facts(&Witness::any(namespace).pod, |facts| {
            side.policy.spellings(facts, role.name())
        })
    }

    fn ways_by_any_spelling(&self, side: &Side, namespace: &str, shown: &str) -> Vec<Way> {
        let plain = self.ways_in(side, namespace, shown);
        let mut all = plain.clone();
        for role in self.spellings(side, namespace) {
            let spelt = role.relative_to(side.policy.base()).replace("any0", "*");
            let ways = Self::Role(role).ways_in(side, namespace, shown).into_iter();
            let new = ways.filter(|way| !plain.contains(way));
            all.extend(new.map(|way| Way {
                spelling: Some(spelt.clone()),
                ..way
            }));
        }
        all
    }

    fn ways_in(&self, side: &Side, namespace: &str, shown: &str) -> Vec<Way> {
        let any = || Witness::any(namespace);
        let mut witnesses = vec![any()];
        witnesses.extend(side.policy.witnesses(side.facts(&any().pod), self.role()));
        let accounts = side.accounts.range((namespace.into(), String::new())..);
        let accounts = accounts.take_while(|((theirs, _), _)| theirs == namespace);
        witnesses.extend(accounts.map(|((_, name), _)| any().with_account(name)));

        let mut ways = Vec::<Way>::new();
        for Witness {
            pod,
            account,
            needs,
        } in witnesses
        {
            for by in self.bases(side, pod) {
                let is_said = |way: &Way| {
                    way.by == by
                        && (way.needs.is_empty() || way.needs == needs)
                        && wildmatch::WildMatch::new(&way.service_account).matches(&account)
                };
                if !ways.iter().any(is_said) {
                    ways.push(Way {
                        namespace: shown.into(),
                        service_account: account.clone(),
                        needs: needs.clone(),
                        by,
                        spelling: None,
                        namespace_exists: side.namespaces.contains_key(namespace),
                    });
                }
            }
        }
        ways
    }

    /// By what the pod reaches the goal: as it is, and when it names the role.
    fn bases(&self, side: &Side, pod: Pod) -> Vec<String> {
        let naming = self.role().map(|role| {
            let mut pod = pod.clone();
            pod.annotations
                .insert(side.policy.role_key.clone(), role.to_string());
            pod
        });
        let basis = |pod: Pod| {
            side.with_bare_facts(&pod, |facts| {
                match (self, side.policy.own_decisions(facts).pop()?.decision) {
                    (Self::NodeRole, Decision::Exempt(rule)) => Some(rule.to_string()),
                    (Self::Role(role) | Self::Name(role), Decision::Granted(request))
                        if request.role() == Some(role) =>
                    {
                        match *request {
                            Request::WebIdentity(_) => {
                                Some("the service account's role-arn".into())
                            }
                            _ => side.policy.basis(facts, role),
                        }
                    }
                    _ => None,
                }
            })
        };
        [pod].into_iter().chain(naming).filter_map(basis).collect()
    }
}
