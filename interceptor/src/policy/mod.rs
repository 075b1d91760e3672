//! From a pod, its namespace and the settings to a role request, or a refusal with its reason.
//!
//! Everything here is a pure function.

mod arn;
mod exemption;
mod permission;
mod refusal;
mod request;
mod session;
#[cfg(test)]
mod tests;
mod typed;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use self::{
    arn::{Base, RoleArn},
    exemption::Exemption,
    permission::{AllowedRoles, Permissions, Permitted},
    refusal::Refusal,
    request::{AssumeRole, Delegation, Narrowing, Request, WebIdentity},
    session::{Sessions, Tag, Template},
    typed::quote,
};
use crate::cluster::{Keep, Namespace, Pod, ServiceAccount};

pub const ROLE: &str = "iam.amazonaws.com/role";
pub const EXTERNAL_ID: &str = "iam.amazonaws.com/external-id";
pub const ALLOWED_ROLES: &str = "iam.amazonaws.com/allowed-roles";
const PERMITTED: &str = "iam.amazonaws.com/permitted";
const SESSION_NAME: &str = "iam.amazonaws.com/session-name";
const SESSION_POLICY: &str = "iam.amazonaws.com/session-policy";
const POLICY_ARNS: &str = "iam.amazonaws.com/policy-arns";
const TARGET_ROLE: &str = "iam.amazonaws.com/target-role";
const CONTAINER_ROLES: &str = "iam.amazonaws.com/container-roles";
const IRSA_ROLE: &str = "eks.amazonaws.com/role-arn";
const IRSA_AUDIENCE: &str = "eks.amazonaws.com/audience";

/// In `container-roles`: this container gets no role.
const NONE: &str = "none";
const LONGEST_CHAINED_SESSION: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Policy {
    pub role_key: String,
    pub external_id_key: String,
    pub base: Option<Base>,
    pub default_role: Option<String>,
    pub permissions: Permissions,
    pub sessions: Sessions,
    pub exemptions: Vec<Exemption>,
    pub exempt_unannotated_host_network: bool,
    pub session_policies: bool,
    pub role_chaining: bool,
    pub container_roles: bool,
    pub web_identity: bool,
    /// Decide only exemptions, and leave roles to `interceptor server`.
    pub delegate: bool,
}

/// The objects that a decision rests on.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub pod: &'a Pod,
    pub namespace: Option<&'a Namespace>,
    pub service_account: Option<&'a ServiceAccount>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Granted(Arc<Request>),
    /// It reaches the real metadata service, by this rule.
    Exempt(String),
    NoRole,
    Refused(Refusal),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Ruling {
    Pod(Decision),
    /// One decision for each container, by name.
    Containers(BTreeMap<String, Decision>),
}

impl Policy {
    pub fn rule(&self, facts: Facts) -> Ruling {
        let pod = facts.pod;
        if let Some(rule) = self.exemption(pod) {
            return Ruling::Pod(Decision::Exempt(rule));
        }
        let decide = |container: Option<&str>| {
            let request = if self.delegate {
                self.delegation(facts, container)
            } else {
                self.request(facts, container)
            };
            match request {
                Ok(Some(request)) => Decision::Granted(Arc::new(request)),
                Ok(None) => Decision::NoRole,
                Err(refusal) => Decision::Refused(refusal),
            }
        };
        if pod.annotations.contains_key(CONTAINER_ROLES) {
            Ruling::Containers(pod.containers.keys().map(|name| (name.clone(), decide(Some(name)))).collect())
        } else {
            Ruling::Pod(decide(None))
        }
    }

    pub fn exemption(&self, pod: &Pod) -> Option<String> {
        let unannotated =
            !pod.annotations.contains_key(&self.role_key) && !pod.annotations.contains_key(CONTAINER_ROLES);
        let by_default = self.exempt_unannotated_host_network && pod.host_network && unannotated;
        let rule =
            self.exemptions.iter().find(|rule| rule.covers(pod)).map(|rule| format!("--exempt {rule}"));
        rule.or(by_default.then(|| "--exempt-unannotated-host-network".into()))
    }

    /// The role that a pod or one of its containers asks for, before its namespace has a say.
    pub fn asked_role(&self, pod: &Pod, container: Option<&str>) -> Result<Option<RoleArn>, Refusal> {
        if let Some(roles) = self.opt_in(pod, CONTAINER_ROLES, self.container_roles, "--container-roles")? {
            let roles = typed::map(roles).map_err(|why| Refusal::bad(CONTAINER_ROLES, why))?;
            // A misspelt name would leave the real container with the pod's role.
            if let Some(name) = roles.keys().find(|name| !pod.containers.contains_key(*name)) {
                return Err(Refusal::bad(
                    CONTAINER_ROLES,
                    format!("the pod has no container {}", typed::quote(name)),
                ));
            }
            match container.and_then(|name| roles.get(name)) {
                Some(role) if role.trim() == NONE => return Ok(None),
                Some(role) => return self.resolve(CONTAINER_ROLES, role).map(Some),
                None => {}
            }
        }
        let role = pod.annotations.get(&self.role_key).or(self.default_role.as_ref());
        role.map(|role| self.resolve(&self.role_key, role)).transpose()
    }

    /// Says which rule lets `role` be used in the pod's namespace.
    pub fn permit(&self, facts: Facts, role: &RoleArn) -> Result<String, Refusal> {
        if self.default_role.as_ref().is_some_and(|it| self.resolve(ROLE, it).as_ref() == Ok(role)) {
            return Ok("the default role is allowed everywhere".into());
        }
        self.permissions.check(&facts.pod.namespace, facts.namespace, role, self.base.as_ref())
    }

    fn request(&self, facts: Facts, container: Option<&str>) -> Result<Option<Request>, Refusal> {
        let pod = facts.pod;
        let role = self.asked_role(pod, container)?;
        if let Some(request) = self.web_identity(facts, container)? {
            return Ok(Some(Request::WebIdentity(request)));
        }
        let Some(first) = role else { return Ok(None) };
        self.permit(facts, &first)?;
        let (via, role) = match self.opt_in(pod, TARGET_ROLE, self.role_chaining, "--role-chaining")? {
            Some(target) => {
                let target = self.resolve(TARGET_ROLE, target)?;
                self.permit(facts, &target)?;
                (Some(first), target)
            }
            None => (None, first),
        };
        let longest = if via.is_some() { LONGEST_CHAINED_SESSION } else { Duration::MAX };
        let external_id =
            pod.annotations.get(&self.external_id_key).map(|id| typed::external_id(id)).transpose();
        Ok(Some(Request::AssumeRole(AssumeRole {
            session_name: self.sessions.name(pod, &role),
            seconds: self.sessions.duration.min(longest).as_secs(),
            external_id: external_id.map_err(|why| Refusal::bad(&self.external_id_key, why))?.flatten(),
            tags: self.sessions.tags(pod),
            source_identity: self.sessions.source_identity(pod, &role),
            narrowing: self.narrowing(pod)?,
            via,
            role,
        })))
    }

    /// The role's trust policy names the service account, so the namespace has nothing to add.
    fn web_identity(&self, facts: Facts, container: Option<&str>) -> Result<Option<WebIdentity>, Refusal> {
        let pod = facts.pod;
        let own_role = || {
            let roles = pod.annotations.get(CONTAINER_ROLES).and_then(|roles| typed::map(roles).ok());
            pod.annotations.contains_key(&self.role_key)
                || roles.zip(container).is_some_and(|(roles, name)| roles.contains_key(name))
        };
        let account =
            facts.service_account.filter(|_| self.web_identity && pod.mirror_of.is_none() && !own_role());
        let Some((account, role)) = account.and_then(|it| Some((it, it.annotations.get(IRSA_ROLE)?))) else {
            return Ok(None);
        };
        if pod.annotations.contains_key(TARGET_ROLE) {
            return Err(Refusal::bad(TARGET_ROLE, "a service account's role cannot be chained"));
        }
        let role = self.resolve(IRSA_ROLE, role)?;
        Ok(Some(WebIdentity {
            session_name: self.sessions.name(pod, &role),
            seconds: self.sessions.duration.as_secs(),
            narrowing: self.narrowing(pod)?,
            audience: account
                .annotations
                .get(IRSA_AUDIENCE)
                .map_or("sts.amazonaws.com", |it| it.trim())
                .into(),
            namespace: pod.namespace.clone(),
            service_account: account.name.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            role,
        }))
    }

    fn delegation(&self, facts: Facts, container: Option<&str>) -> Result<Option<Request>, Refusal> {
        let pod = facts.pod;
        facts.namespace.ok_or_else(|| Refusal::UnknownNamespace(pod.namespace.clone()))?;
        Ok(Some(Request::Delegated(Delegation {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            container: container.map(Into::into),
            annotations: self.digest(facts),
        })))
    }

    /// Changes whenever an annotation that the decision reads does.
    pub fn digest(&self, facts: Facts) -> String {
        let all = facts.pod.annotations.iter().chain(facts.namespace.iter().flat_map(|it| &it.annotations));
        let read: Vec<_> = all.filter(|(key, _)| self.keys().contains(&key.as_str())).collect();
        session::digest(
            &serde_json::to_vec(&(facts.pod.annotations.contains_key(CONTAINER_ROLES), read))
                .unwrap_or_default(),
        )
    }

    fn narrowing(&self, pod: &Pod) -> Result<Narrowing, Refusal> {
        let read = |key| self.opt_in(pod, key, self.session_policies, "--session-policies");
        let policy = read(SESSION_POLICY)?.map(typed::policy_document).transpose();
        let arns = read(POLICY_ARNS)?.map(typed::policy_arns).transpose();
        Narrowing::new(
            policy.map_err(|why| Refusal::bad(SESSION_POLICY, why))?,
            arns.map_err(|why| Refusal::bad(POLICY_ARNS, why))?.unwrap_or_default(),
        )
        .map_err(|why| Refusal::bad(SESSION_POLICY, why))
    }

    /// Ignoring one of these annotations would give the pod more than it asked for.
    fn opt_in<'a>(
        &self,
        pod: &'a Pod,
        key: &'static str,
        on: bool,
        flag: &'static str,
    ) -> Result<Option<&'a str>, Refusal> {
        match pod.annotations.get(key) {
            Some(_) if !on => Err(Refusal::NotEnabled { key, flag }),
            value => Ok(value.map(String::as_str)),
        }
    }

    fn resolve(&self, key: &str, role: &str) -> Result<RoleArn, Refusal> {
        RoleArn::resolve(role, self.base.as_ref()).map_err(|why| Refusal::bad(key, why))
    }

    fn keys(&self) -> [&str; 11] {
        [
            &self.role_key,
            &self.external_id_key,
            &self.permissions.allowed_roles_key,
            PERMITTED,
            SESSION_NAME,
            SESSION_POLICY,
            POLICY_ARNS,
            TARGET_ROLE,
            CONTAINER_ROLES,
            IRSA_ROLE,
            IRSA_AUDIENCE,
        ]
    }

    /// The key that `key` was probably meant to be.
    pub fn misspelling(&self, key: &str) -> Option<&str> {
        let (keys, lower) = (self.keys(), key.to_lowercase());
        let near = |known: &&str| {
            known.starts_with("eks") == lower.starts_with("eks")
                && known.len().abs_diff(key.len()) <= 4
                && strsim::osa_distance(known, &lower) <= 4
        };
        let nearest = keys.into_iter().filter(near).min_by_key(|known| strsim::osa_distance(known, &lower));
        nearest.filter(|_| !keys.contains(&key))
    }

    /// Keeps the annotations that are read, and their misspellings for `explain`.
    pub fn keep(&self) -> Keep {
        let policy = self.clone();
        Arc::new(move |key| policy.keys().contains(&key) || policy.misspelling(key).is_some())
    }
}
