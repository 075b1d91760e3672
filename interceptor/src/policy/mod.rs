//! From a pod, its namespace and the settings to a role request, or a refusal with its reason.
//!
//! Everything here is a pure function. A new annotation needs:
//!
//! 1. its key in `keys`, and a place in `Keys::new`, or it is dropped as the object arrives;
//! 2. its parser in `annotation`, and its effect in `request`;
//! 3. if an administrator must enable it, a flag in `settings` and a field of [`Policy`];
//! 4. if STS is to see it, a field in `model::request` and in `formats::checkpoint`, and its use
//!    in `aws::sts`.
//!
//! May use: cluster.

mod advice;
mod allow_list;
mod annotation;
mod decision;
mod discovered;
mod exemption;
mod keys;
mod own_decision;
mod path;
mod pattern;
mod permission;
mod platform;
mod refusal;
mod request;
mod rules;
mod session;

#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::{
    advice::NOT_ON_THE_LIST,
    allow_list::{AllowList, NodeSecret, is_lasting, secret},
    decision::{Decision, Decisions},
    discovered::{Discovered, LastDiscovered},
    exemption::Exemption,
    keys::{ALLOWED_ROLES, CONTAINER_ROLES, EXTERNAL_ID, IRSA_ROLE, Keys, ROLE, SESSION_NAME},
    own_decision::OwnDecision,
    path::{MetadataPath, ROLES},
    permission::{AllowedRoles, NamespaceRules, Permissions, Permitted},
    platform::Platform,
    refusal::{Pending, Refusal},
    rules::{
        AccessRule, AccessRules, Edition, MetadataAccess, MissingLabels, RuleName, RuleSource,
        RulesConfigMap, RulesInForce, Selector, SessionTerms, SourceRules, Unfilled, Witness,
        widenings,
    },
    session::{Sessions, Tag, Template, digest},
};
use self::{annotation::InvalidValue, keys::NARROWING, rules::Matched};
use crate::{
    cluster::SharedInterest,
    model::{Base, Delegation, Pod, Request, ServiceAccount},
};

/// Each has a decision of its own, and far fewer are ever seen in a real pod.
const MOST_CONTAINERS: usize = 128;

/// The administrator's settings that a decision rests on.
#[derive(Clone)]
pub struct Policy {
    pub keys: Arc<Keys>,
    pub role_key: String,
    pub external_id_key: String,
    /// What flags put before a role's name. [`Self::base`] is the one in force.
    pub given_base: Option<Base>,
    /// Empty until the real metadata service has answered. No role is given before that.
    pub discovered: LastDiscovered,
    /// The exemptions, the default role and the metadata that flags give.
    pub flag_rules: Vec<Arc<AccessRule>>,
    /// Where the named rules are, if there are to be any.
    pub rules_config_map: Option<RulesConfigMap>,
    pub permissions: Permissions,
    pub sessions: Sessions,
    pub session_policies: bool,
    pub role_chaining: bool,
    pub container_roles: bool,
    pub web_identity: bool,
    /// For a service account that names none.
    pub token_audience: &'static str,
    /// Decide only denials and exemptions, and leave roles to `interceptor server`.
    pub delegate: bool,
}

/// The objects that a decision rests on.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub pod: &'a Pod,
    pub namespace: Option<&'a NamespaceRules>,
    pub service_account: Option<&'a ServiceAccount>,
    pub rules: &'a RulesInForce,
}

impl<'a> Facts<'a> {
    /// With no named rules, and no service account.
    pub fn new(pod: &'a Pod, namespace: Option<&'a NamespaceRules>) -> Self {
        Self {
            pod,
            namespace,
            service_account: None,
            rules: RulesInForce::none(),
        }
    }
}

impl Policy {
    /// What goes before a role's name.
    pub fn base(&self) -> Option<&Base> {
        let discovered = self.discovered.get().and_then(Discovered::base);
        discovered.or(self.given_base.as_ref())
    }

    /// Decides what a pod gets. The work is linear in the size of its objects.
    ///
    /// The order is: a denial, an exemption, the pod's annotation, web identity, the first rule with a
    /// role, a platform's preset, the default role. `request` has those that give a role.
    pub fn decide(&self, facts: Facts) -> Decisions {
        let matched = self.matched(facts);
        if let Some(decision) = self.without_a_role(facts.pod, &matched) {
            return Decisions::Pod(decision);
        }
        if self.delegate && facts.pod.mirror_of.is_none() {
            let ask = self.delegation(facts, &matched);
            let for_container = |container: Option<&str>| {
                let ask = ask.clone().map(|ask| Delegation {
                    container: container.map(Into::into),
                    ..ask
                });
                ask.map(|ask| Some(Request::Delegated(ask))).into()
            };
            return each_container(facts.pod, for_container);
        }
        self.decide_roles(facts, &matched, |request| match request {
            Ok(Some(_)) if self.delegate => Decision::Refused(Refusal::StaticPod),
            request => request.into(),
        })
    }

    /// Works out the request of the pod, or of each container, and has `conclude` decide on it.
    fn decide_roles(
        &self,
        facts: Facts,
        matched: &Matched,
        conclude: impl Fn(Result<Option<Request>, Refusal>) -> Decision,
    ) -> Decisions {
        let asked = self.read_annotations(facts.pod, matched);
        each_container(facts.pod, |container| {
            conclude(self.request(facts, matched, &asked, container))
        })
    }

    /// The decision for the whole pod, if it needs no look at a role.
    fn without_a_role(&self, pod: &Pod, matched: &Matched) -> Option<Decision> {
        if let Some(rule) = matched.denial() {
            return Some(Decision::Refused(Refusal::Denied(rule.clone())));
        }
        if let Some(rule) = matched.exemption() {
            return Some(Decision::Exempt(rule.clone()));
        }
        matched
            .undecided
            .clone()
            .or_else(|| self.check_form(pod).err())
            .map(Decision::Refused)
    }

    fn delegation(&self, facts: Facts, matched: &Matched) -> Result<Delegation, Refusal> {
        let pod = facts.pod;
        facts
            .namespace
            .ok_or_else(|| Refusal::Pending(Pending::Namespace(pod.namespace.clone())))?;
        Ok(Delegation {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            container: None,
            annotations: self.digest(facts),
            rules: matched.fingerprint(),
        })
    }

    /// A warning, if the pod's annotations ask for something that its `exemption` makes void.
    pub fn overridden_role(&self, pod: &Pod, exemption: &RuleName) -> Option<String> {
        let key = [self.role_key.as_str()]
            .into_iter()
            .chain(NARROWING)
            .find(|&key| pod.annotations.contains_key(key))?;
        Some(format!(
            "{exemption} overrides the pod's own {key}, so it has the node's whole role"
        ))
    }

    /// Whether the pod asks for a role by an annotation of its own.
    pub fn names_a_role(&self, pod: &Pod) -> bool {
        let is_container_roles =
            |key: &String| self.keys.misspelling(key).unwrap_or(key) == CONTAINER_ROLES;
        pod.annotations.contains_key(&self.role_key)
            || pod.annotations.keys().any(is_container_roles)
    }

    /// What refuses the whole pod, whoever would decide about its role.
    fn check_form(&self, pod: &Pod) -> Result<(), Refusal> {
        if let Some((key, meant)) = self.keys.misspelt_narrowing(pod) {
            return Err(Refusal::Misspelt {
                key: key.into(),
                meant: meant.into(),
            });
        }
        if pod.annotations.contains_key(CONTAINER_ROLES) && pod.containers.len() > MOST_CONTAINERS {
            return Err(Refusal::bad(
                CONTAINER_ROLES,
                InvalidValue::TooManyContainers(MOST_CONTAINERS),
            ));
        }
        Ok(())
    }

    /// Changes whenever an annotation that the decision reads does.
    pub fn digest(&self, facts: Facts) -> String {
        let all = facts.pod.annotations.iter().chain(
            facts
                .namespace
                .iter()
                .flat_map(|namespace| &namespace.annotations),
        );
        let read: Vec<_> = all.filter(|(key, _)| self.keys.is_read(key)).collect();
        session::digest(
            &serde_json::to_vec(&(facts.pod.annotations.contains_key(CONTAINER_ROLES), read))
                .unwrap_or_default(),
        )
    }

    /// What must be kept of objects for this policy to decide about them.
    pub fn interest(&self) -> SharedInterest {
        self.keys.clone()
    }
}

/// One decision for the pod, unless it has `container-roles`.
fn each_container(pod: &Pod, decide: impl Fn(Option<&str>) -> Decision) -> Decisions {
    if pod.annotations.contains_key(CONTAINER_ROLES) {
        Decisions::Containers(
            pod.containers
                .keys()
                .map(|name| (name.clone(), decide(Some(name))))
                .collect(),
        )
    } else {
        Decisions::Pod(decide(None))
    }
}
