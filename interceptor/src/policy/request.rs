//! Reads a pod's annotations into the request for its session. Each `?` here refuses the pod.

use std::time::Duration;

use super::{
    Facts, Policy, Refusal, RuleName, SessionTerms,
    annotation::{self, InvalidValue},
    keys::{CONTAINER_ROLES, IRSA_AUDIENCE, IRSA_ROLE, POLICY_ARNS, SESSION_POLICY, TARGET_ROLE},
    rules::Matched,
};
use crate::model::{AssumeRole, Narrowing, Pod, Request, RoleArn, Texts, WebIdentity, quote};

/// In `container-roles`: this container gets no role.
const NONE: &str = "none";
/// STS's limit.
const LONGEST_CHAINED_SESSION: Duration = Duration::from_secs(3600);
/// How many of the rules' patterns a refusal shows.
const SHOWN_SHORTFALLS: usize = 8;

/// What a pod's annotations ask for and its rules set, read once for all of its containers.
pub(super) struct Asked {
    container_roles: Result<Texts, Refusal>,
    narrowing: Result<Narrowing, Refusal>,
    terms: Result<SessionTerms, Refusal>,
}

/// What a pod's own annotations say of a container's role.
enum Named {
    Role(RoleArn),
    NoRole,
    Nothing,
}

impl Policy {
    /// What all of a pod's containers share.
    pub(super) fn read_annotations(&self, pod: &Pod, matched: &Matched) -> Asked {
        let terms = matched.session_terms();
        let of_rule = terms
            .as_ref()
            .ok()
            .and_then(|terms| terms.narrowing.as_ref());
        Asked {
            container_roles: self.container_roles(pod),
            narrowing: of_rule.map_or_else(
                || self.narrowing(pod),
                |(rule, narrowing)| imposed(pod, rule, narrowing),
            ),
            terms,
        }
    }

    /// `None` if the pod, or this container of it, is to have no role.
    pub(super) fn request(
        &self,
        facts: Facts,
        matched: &Matched,
        asked: &Asked,
        container: Option<&str>,
    ) -> Result<Option<Request>, Refusal> {
        let pod = facts.pod;
        let container_roles = asked.container_roles.as_ref().map_err(Clone::clone)?;
        let first = match self.named(pod, container.and_then(|name| container_roles.get(name)))? {
            Named::Role(role) => self.permit_by(facts, matched, &role).map(|_| role)?,
            Named::NoRole => return Ok(None),
            Named::Nothing => {
                if let Some(request) = self.web_identity(facts, asked)? {
                    return Ok(Some(Request::WebIdentity(request)));
                }
                let Some((role, _)) = matched.role()? else {
                    return Ok(None);
                };
                role
            }
        };
        let (via, role) =
            match self.opt_in(pod, TARGET_ROLE, self.role_chaining, "--role-chaining")? {
                Some(target) => {
                    let target = self.resolve(TARGET_ROLE, target)?;
                    self.permit_by(facts, matched, &target)?;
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
        let terms = asked.terms.as_ref().map_err(Clone::clone)?;
        let tags = self.sessions.tags(pod, &terms.tags);
        let is_intransitive = |key: &&String| {
            terms
                .transitive_tags
                .as_ref()
                .is_some_and(|chosen| !chosen.contains(*key))
        };
        Ok(Some(Request::AssumeRole(AssumeRole {
            session_name: self.sessions.name(pod, &role),
            seconds: self.duration(terms).min(longest).as_secs(),
            external_id: external_id
                .map_err(|why| Refusal::bad(&self.external_id_key, why))?
                .flatten(),
            intransitive_tags: tags.keys().filter(is_intransitive).cloned().collect(),
            tags,
            source_identity: self.sessions.source_identity(pod, &role),
            narrowing: asked.narrowing.clone()?,
            via,
            role,
        })))
    }

    fn duration(&self, terms: &SessionTerms) -> Duration {
        terms.duration.unwrap_or(self.sessions.duration)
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
            seconds: self
                .duration(asked.terms.as_ref().map_err(Clone::clone)?)
                .as_secs(),
            narrowing: asked.narrowing.clone()?,
            audience: account
                .annotations
                .get(IRSA_AUDIENCE)
                .map_or(self.token_audience, |audience| audience.trim())
                .into(),
            namespace: pod.namespace.clone(),
            service_account: account.name.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            role,
        }))
    }

    /// The role that a pod or one of its containers names, before anything has a say. If it names
    /// none, the one that a rule gives it, with that rule.
    pub fn asked_role(
        &self,
        facts: Facts,
        container: Option<&str>,
    ) -> Result<Option<(RoleArn, Option<RuleName>)>, Refusal> {
        let roles = self.container_roles(facts.pod)?;
        Ok(
            match self.named(facts.pod, container.and_then(|name| roles.get(name)))? {
                Named::Role(role) => Some((role, None)),
                Named::NoRole => None,
                Named::Nothing => self
                    .matched(facts)
                    .role()?
                    .map(|(role, rule)| (role, Some(rule.clone()))),
            },
        )
    }

    /// The containers that the pod's owner has given no role on purpose.
    pub fn containers_given_none(&self, pod: &Pod) -> Vec<String> {
        let roles = self.container_roles(pod).unwrap_or_default().into_iter();
        roles
            .filter(|(_, role)| role.trim() == NONE)
            .map(|(container, _)| container)
            .collect()
    }

    fn named(&self, pod: &Pod, of_container: Option<&String>) -> Result<Named, Refusal> {
        match (of_container, pod.annotations.get(&self.role_key)) {
            (Some(role), _) if role.trim() == NONE => Ok(Named::NoRole),
            (Some(role), _) => self.resolve(CONTAINER_ROLES, role).map(Named::Role),
            (None, Some(role)) => self.resolve(&self.role_key, role).map(Named::Role),
            (None, None) => Ok(Named::Nothing),
        }
    }

    /// Says which access rule, or which annotation of its namespace, lets the pod name `role`.
    pub fn permit(&self, facts: Facts, role: &RoleArn) -> Result<String, Refusal> {
        self.permit_by(facts, &self.matched(facts), role)
    }

    fn permit_by(
        &self,
        facts: Facts,
        matched: &Matched,
        role: &RoleArn,
    ) -> Result<String, Refusal> {
        let mut shortfalls = match matched.permission(role) {
            Ok((rule, how)) => return Ok(format!("{rule}: {how}")),
            Err(shortfalls) => shortfalls,
        };
        shortfalls.truncate(SHOWN_SHORTFALLS);
        let by_namespace =
            self.permissions
                .check(&facts.pod.namespace, facts.namespace, role, self.base());
        by_namespace.map_err(|refusal| match refusal {
            refusal if shortfalls.is_empty() => refusal,
            Refusal::NoRule { .. } | Refusal::NoAccessRule { .. } => Refusal::NoAccessRule {
                role: role.to_string(),
                why: shortfalls.join("; "),
            },
            Refusal::NotAllowed {
                namespace,
                role,
                why,
            } => Refusal::NotAllowed {
                namespace,
                role,
                why: format!("{}; {why}", shortfalls.join("; ")),
            },
            refusal => refusal,
        })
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
        RoleArn::resolve(role, self.base()).map_err(|why| Refusal::bad(key, why))
    }
}

/// A rule's policy. STS adds a session's policies together, so any of the pod's own would widen it.
fn imposed(pod: &Pod, rule: &str, narrowing: &Narrowing) -> Result<Narrowing, Refusal> {
    let own = [SESSION_POLICY, POLICY_ARNS]
        .into_iter()
        .find(|&key| pod.annotations.contains_key(key));
    match own {
        Some(key) => Err(Refusal::OwnPolicy {
            rule: rule.into(),
            key,
        }),
        None => Ok(narrowing.clone()),
    }
}
