//! Reads a pod's annotations into the request for its session. Each `?` here refuses the pod.

use std::time::Duration;

use super::{
    Facts, Policy, Refusal,
    annotation::{self, InvalidValue},
    keys::{
        CONTAINER_ROLES, IRSA_AUDIENCE, IRSA_ROLE, POLICY_ARNS, ROLE, SESSION_POLICY, TARGET_ROLE,
    },
};
use crate::model::{AssumeRole, Narrowing, Pod, Request, RoleArn, Texts, WebIdentity, quote};

/// In `container-roles`: this container gets no role.
const NONE: &str = "none";
/// STS's limit.
const LONGEST_CHAINED_SESSION: Duration = Duration::from_secs(3600);
/// What a pod's annotations ask for, read once for all of its containers.
pub(super) struct Asked {
    container_roles: Result<Texts, Refusal>,
    narrowing: Result<Narrowing, Refusal>,
}

impl Policy {
    /// What all of a pod's containers share.
    pub(super) fn read_annotations(&self, pod: &Pod) -> Asked {
        Asked {
            container_roles: self.container_roles(pod),
            narrowing: self.narrowing(pod),
        }
    }

    /// `None` if the pod, or this container of it, asks for no role.
    pub(super) fn request(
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
        let (via, role) =
            match self.opt_in(pod, TARGET_ROLE, self.role_chaining, "--role-chaining")? {
                Some(target) => {
                    let target = self.resolve(TARGET_ROLE, target)?;
                    self.permit(facts, &target)?;
                    (Some(first), target)
                }
                None => (None, first),
            };
        let longest = if via.is_some() {
            LONGEST_CHAINED_SESSION
        } else {
            Duration::MAX
        };
        let external_id = pod
            .annotations
            .get(&self.external_id_key)
            .map(|id| annotation::external_id(id))
            .transpose();
        Ok(Some(Request::AssumeRole(AssumeRole {
            session_name: self.sessions.name(pod, &role),
            seconds: self.sessions.duration.min(longest).as_secs(),
            external_id: external_id
                .map_err(|why| Refusal::bad(&self.external_id_key, why))?
                .flatten(),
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
        let account = facts
            .service_account
            .filter(|_| self.web_identity && pod.mirror_of.is_none());
        let Some((account, role)) =
            account.and_then(|account| Some((account, account.annotations.get(IRSA_ROLE)?)))
        else {
            return Ok(None);
        };
        if pod.annotations.contains_key(TARGET_ROLE) {
            return Err(Refusal::bad(
                TARGET_ROLE,
                InvalidValue::ChainFromWebIdentity,
            ));
        }
        let role = self.resolve(IRSA_ROLE, role)?;
        Ok(Some(WebIdentity {
            session_name: self.sessions.name(pod, &role),
            seconds: self.sessions.duration.as_secs(),
            narrowing: asked.narrowing.clone()?,
            audience: account
                .annotations
                .get(IRSA_AUDIENCE)
                .map_or("sts.amazonaws.com", |audience| audience.trim())
                .into(),
            namespace: pod.namespace.clone(),
            service_account: account.name.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            role,
        }))
    }

    /// The role that a pod or one of its containers asks for, before its namespace has a say.
    pub fn asked_role(
        &self,
        pod: &Pod,
        container: Option<&str>,
    ) -> Result<Option<RoleArn>, Refusal> {
        let roles = self.container_roles(pod)?;
        self.role_of(pod, container.and_then(|name| roles.get(name)))
    }

    fn role_of(
        &self,
        pod: &Pod,
        of_container: Option<&String>,
    ) -> Result<Option<RoleArn>, Refusal> {
        match of_container {
            Some(role) if role.trim() == NONE => Ok(None),
            Some(role) => self.resolve(CONTAINER_ROLES, role).map(Some),
            None => {
                let role = pod
                    .annotations
                    .get(&self.role_key)
                    .or(self.default_role.as_ref());
                role.map(|role| self.resolve(&self.role_key, role))
                    .transpose()
            }
        }
    }

    /// Says which rule lets `role` be used in the pod's namespace.
    pub fn permit(&self, facts: Facts, role: &RoleArn) -> Result<String, Refusal> {
        if self
            .default_role
            .as_ref()
            .is_some_and(|default| self.resolve(ROLE, default).as_ref() == Ok(role))
        {
            return Ok("the default role is allowed everywhere".into());
        }
        self.permissions.check(
            &facts.pod.namespace,
            facts.namespace,
            role,
            self.base.as_ref(),
        )
    }

    fn container_roles(&self, pod: &Pod) -> Result<Texts, Refusal> {
        let Some(roles) = self.opt_in(
            pod,
            CONTAINER_ROLES,
            self.container_roles,
            "--container-roles",
        )?
        else {
            return Ok(Texts::new());
        };
        let roles = annotation::map(roles).map_err(|why| Refusal::bad(CONTAINER_ROLES, why))?;
        // A misspelt name would leave the real container with the pod's role.
        match roles
            .keys()
            .find(|name| !pod.containers.contains_key(*name))
        {
            Some(name) => Err(Refusal::bad(
                CONTAINER_ROLES,
                InvalidValue::NoSuchContainer(quote(name)),
            )),
            None => Ok(roles),
        }
    }

    fn narrowing(&self, pod: &Pod) -> Result<Narrowing, Refusal> {
        let read = |key| self.opt_in(pod, key, self.session_policies, "--session-policies");
        let policy = read(SESSION_POLICY)?
            .map(annotation::policy_document)
            .transpose();
        let arns = read(POLICY_ARNS)?.map(annotation::policy_arns).transpose();
        annotation::narrowing(
            policy.map_err(|why| Refusal::bad(SESSION_POLICY, why))?,
            arns.map_err(|why| Refusal::bad(POLICY_ARNS, why))?
                .unwrap_or_default(),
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
}
