//! From a pod, its namespace and the settings to a role request, or a refusal with its reason.
//!
//! Everything here is a pure function.

mod allow_list;
pub mod annotation;
mod exemption;
mod keys;
mod path;
mod pattern;
mod permission;
mod refusal;
mod session;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use self::{
    allow_list::{AllowList, NodeSecret, is_lasting},
    annotation::quote,
    exemption::Exemption,
    keys::Keys,
    path::MetadataPath,
    permission::{AllowedRoles, NamespaceRules, Permissions, Permitted},
    refusal::Refusal,
    session::{Sessions, Tag, Template},
};
use crate::{
    cluster::{Keep, Pod, ServiceAccount, Texts},
    model::{AssumeRole, Base, Delegation, Narrowing, Request, RoleArn, WebIdentity},
};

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
/// Each has a decision of its own, and far fewer are ever seen in a real pod.
const MOST_CONTAINERS: usize = 128;
const LONGEST_CHAINED_SESSION: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Policy {
    pub keys: Arc<Keys>,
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
    pub namespace: Option<&'a NamespaceRules>,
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

/// What a pod's annotations ask for, read once for all of its containers.
struct Asked {
    container_roles: Result<Texts, Refusal>,
    narrowing: Result<Narrowing, Refusal>,
}

impl From<Result<Option<Request>, Refusal>> for Decision {
    fn from(request: Result<Option<Request>, Refusal>) -> Self {
        match request {
            Ok(Some(request)) => Self::Granted(Arc::new(request)),
            Ok(None) => Self::NoRole,
            Err(refusal) => Self::Refused(refusal),
        }
    }
}

impl Policy {
    /// Decides what a pod gets. The work is linear in the size of its objects.
    pub fn rule(&self, facts: Facts) -> Ruling {
        let pod = facts.pod;
        if let Some(rule) = self.exemption(pod) {
            return Ruling::Pod(Decision::Exempt(rule));
        }
        if let Err(refusal) = self.check_form(pod) {
            return Ruling::Pod(Decision::Refused(refusal));
        }
        if self.delegate && pod.mirror_of.is_none() {
            let digest = self.digest(facts);
            return each_container(pod, |container| delegation(facts, container, &digest).into());
        }
        let asked = Asked { container_roles: self.container_roles(pod), narrowing: self.narrowing(pod) };
        each_container(pod, |container| match self.request(facts, &asked, container) {
            Ok(Some(_)) if self.delegate => Decision::Refused(Refusal::StaticPod),
            request => request.into(),
        })
    }

    /// The flag by which the pod reaches the real metadata service.
    pub fn exemption(&self, pod: &Pod) -> Option<String> {
        let by_default = self.exempt_unannotated_host_network && pod.host_network && !self.names_a_role(pod);
        let rule =
            self.exemptions.iter().find(|rule| rule.covers(pod)).map(|rule| format!("--exempt {rule}"));
        rule.or(by_default.then(|| "--exempt-unannotated-host-network".into()))
    }

    /// Whether the pod is exempt whatever its annotations are.
    pub fn is_exempt_by_rule(&self, pod: &Pod) -> bool {
        self.exemptions.iter().any(|rule| rule.covers(pod))
    }

    /// A warning, if the pod's annotations ask for something that its exemption makes void.
    pub fn overridden_role(&self, pod: &Pod) -> Option<String> {
        let exemption = self.exemption(pod)?;
        let asking = [&self.role_key, CONTAINER_ROLES, SESSION_POLICY, POLICY_ARNS, TARGET_ROLE];
        let key = asking.into_iter().find(|&key| pod.annotations.contains_key(key))?;
        Some(format!("{exemption} overrides the pod's own {key}, so it has the node's whole role"))
    }

    fn names_a_role(&self, pod: &Pod) -> bool {
        let is_container_roles = |key: &String| self.keys.misspelling(key).unwrap_or(key) == CONTAINER_ROLES;
        pod.annotations.contains_key(&self.role_key) || pod.annotations.keys().any(is_container_roles)
    }

    /// What refuses the whole pod, whoever would decide about its role.
    fn check_form(&self, pod: &Pod) -> Result<(), Refusal> {
        if let Some((key, meant)) = self.keys.misspelt_narrowing(&pod.annotations) {
            return Err(Refusal::Misspelt { key: key.into(), meant: meant.into() });
        }
        if pod.annotations.contains_key(CONTAINER_ROLES) && pod.containers.len() > MOST_CONTAINERS {
            return Err(Refusal::bad(
                CONTAINER_ROLES,
                format!("the pod has more than {MOST_CONTAINERS} containers"),
            ));
        }
        Ok(())
    }

    fn container_roles(&self, pod: &Pod) -> Result<Texts, Refusal> {
        let Some(roles) = self.opt_in(pod, CONTAINER_ROLES, self.container_roles, "--container-roles")?
        else {
            return Ok(Texts::new());
        };
        let roles = annotation::map(roles).map_err(|why| Refusal::bad(CONTAINER_ROLES, why))?;
        // A misspelt name would leave the real container with the pod's role.
        match roles.keys().find(|name| !pod.containers.contains_key(*name)) {
            Some(name) => {
                Err(Refusal::bad(CONTAINER_ROLES, format!("the pod has no container {}", quote(name))))
            }
            None => Ok(roles),
        }
    }

    /// The role that a pod or one of its containers asks for, before its namespace has a say.
    pub fn asked_role(&self, pod: &Pod, container: Option<&str>) -> Result<Option<RoleArn>, Refusal> {
        let roles = self.container_roles(pod)?;
        self.role_of(pod, container.and_then(|name| roles.get(name)))
    }

    fn role_of(&self, pod: &Pod, of_container: Option<&String>) -> Result<Option<RoleArn>, Refusal> {
        match of_container {
            Some(role) if role.trim() == NONE => Ok(None),
            Some(role) => self.resolve(CONTAINER_ROLES, role).map(Some),
            None => {
                let role = pod.annotations.get(&self.role_key).or(self.default_role.as_ref());
                role.map(|role| self.resolve(&self.role_key, role)).transpose()
            }
        }
    }

    /// Says which rule lets `role` be used in the pod's namespace.
    pub fn permit(&self, facts: Facts, role: &RoleArn) -> Result<String, Refusal> {
        if self.default_role.as_ref().is_some_and(|it| self.resolve(ROLE, it).as_ref() == Ok(role)) {
            return Ok("the default role is allowed everywhere".into());
        }
        self.permissions.check(&facts.pod.namespace, facts.namespace, role, self.base.as_ref())
    }

    fn request(
        &self,
        facts: Facts,
        asked: &Asked,
        container: Option<&str>,
    ) -> Result<Option<Request>, Refusal> {
        let pod = facts.pod;
        let container_roles = asked.container_roles.as_ref().map_err(Clone::clone)?;
        let of_container = container.and_then(|name| container_roles.get(name));
        let role = self.role_of(pod, of_container)?;
        let has_own_role = of_container.is_some() || pod.annotations.contains_key(&self.role_key);
        if !has_own_role && let Some(request) = self.web_identity(facts, asked)? {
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
            pod.annotations.get(&self.external_id_key).map(|id| annotation::external_id(id)).transpose();
        Ok(Some(Request::AssumeRole(AssumeRole {
            session_name: self.sessions.name(pod, &role),
            seconds: self.sessions.duration.min(longest).as_secs(),
            external_id: external_id.map_err(|why| Refusal::bad(&self.external_id_key, why))?.flatten(),
            tags: self.sessions.tags(pod),
            source_identity: self.sessions.source_identity(pod, &role),
            narrowing: asked.narrowing.clone()?,
            via,
            role,
        })))
    }

    /// The role's trust policy names the service account, so the namespace has nothing to add.
    fn web_identity(&self, facts: Facts, asked: &Asked) -> Result<Option<WebIdentity>, Refusal> {
        let pod = facts.pod;
        let account = facts.service_account.filter(|_| self.web_identity && pod.mirror_of.is_none());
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
            narrowing: asked.narrowing.clone()?,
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

    /// Changes whenever an annotation that the decision reads does.
    pub fn digest(&self, facts: Facts) -> String {
        let all = facts.pod.annotations.iter().chain(facts.namespace.iter().flat_map(|it| &it.annotations));
        let read: Vec<_> = all.filter(|(key, _)| self.keys.is_read(key)).collect();
        session::digest(
            &serde_json::to_vec(&(facts.pod.annotations.contains_key(CONTAINER_ROLES), read))
                .unwrap_or_default(),
        )
    }

    fn narrowing(&self, pod: &Pod) -> Result<Narrowing, Refusal> {
        let read = |key| self.opt_in(pod, key, self.session_policies, "--session-policies");
        let policy = read(SESSION_POLICY)?.map(annotation::policy_document).transpose();
        let arns = read(POLICY_ARNS)?.map(annotation::policy_arns).transpose();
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

    /// What must be kept of objects for this policy to decide about them.
    pub fn keep(&self) -> Keep {
        self.keys.clone()
    }
}

/// One decision for the pod, unless it has `container-roles`.
fn each_container(pod: &Pod, decide: impl Fn(Option<&str>) -> Decision) -> Ruling {
    if pod.annotations.contains_key(CONTAINER_ROLES) {
        Ruling::Containers(pod.containers.keys().map(|name| (name.clone(), decide(Some(name)))).collect())
    } else {
        Ruling::Pod(decide(None))
    }
}

fn delegation(facts: Facts, container: Option<&str>, digest: &str) -> Result<Option<Request>, Refusal> {
    let pod = facts.pod;
    facts.namespace.ok_or_else(|| Refusal::UnknownNamespace(pod.namespace.clone()))?;
    Ok(Some(Request::Delegated(Delegation {
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        pod_uid: pod.uid.clone(),
        container: container.map(Into::into),
        annotations: digest.into(),
    })))
}
