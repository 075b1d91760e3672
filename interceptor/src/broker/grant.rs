//! Gives a caller its role and its session, or the reason why not.
//!
//! A "no" begins as the policy's `Refusal`, or as a `Failure` to get a session. Here either becomes
//! a [`Denial`], which `imds` turns into a reply.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Assignment, Denial, Entry, Lease, Visit, audit, diagnosis::asking_for_role};
use crate::{
    formats::{Cause, Finding, report::SessionName},
    identity::PodCgroup,
    model::{Base, RoleArn, Session},
};

/// The role that a caller has been granted.
pub struct Role<'a> {
    pub arn: &'a RoleArn,
    /// What goes before a role's name.
    pub base: Option<&'a Base>,
    /// How the pod wrote it, if it did.
    pub annotation: Option<&'a str>,
}

/// A role, and the session too if that was wanted.
struct Granted<T> {
    entry: Arc<Entry>,
    description: T,
    session: Option<Arc<Session>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Role,
    Session,
}

impl Visit {
    /// Describes the caller's role. `entry` is what [`Self::entry`] gave.
    pub async fn role<T>(
        &self,
        entry: Option<Arc<Entry>>,
        deadline: Instant,
        describe: impl Fn(Role) -> T,
    ) -> Result<T, Denial> {
        let granted = self
            .grant(entry, deadline, Wanted::Role, |role| Ok(describe(role)))
            .await?;
        Ok(granted.description)
    }

    /// The caller's session, if its role passes `check`. Each new access key is audited.
    pub async fn session(
        &self,
        entry: Option<Arc<Entry>>,
        deadline: Instant,
        check: impl Fn(Role) -> Result<(), Denial>,
    ) -> Result<Arc<Session>, Denial> {
        let granted = self.grant(entry, deadline, Wanted::Session, check).await?;
        let session = granted.session.expect("a session was wanted");
        if self.record.is_unaudited(&session.access_key_id) {
            self.record
                .history
                .lock()
                .gave(SessionName::from(&*session));
            let given = audit::gave(&granted.entry.pod, &session);
            let _ = self.broker.given.send(given.into());
        }
        Ok(session)
    }

    /// Whenever the answer must wait, the decision may change. The newest one counts.
    async fn grant<T>(
        &self,
        entry: Option<Arc<Entry>>,
        deadline: Instant,
        wanted: Wanted,
        describe: impl Fn(Role) -> Result<T, Denial>,
    ) -> Result<Granted<T>, Denial> {
        let resolver = &self.broker.resolver;
        let (Some(mut entry), Some(cgroup)) = (entry, &self.caller.pod) else {
            let trouble = resolver
                .pods
                .health()
                .error
                .unwrap_or("the API server does not list it on this node".into());
            let detail = format!("the pod is not known: {trouble}");
            return Err(Denial {
                // The API server's words are not for a pod.
                reason: "the pod is not known".into(),
                ..Denial::new(Cause::PodUnknown, detail)
            });
        };
        loop {
            let changed =
                async { Box::pin(resolver.until(cgroup, |now| !Arc::ptr_eq(now, &entry))).await };
            entry = tokio::select! {
                biased;
                granted = self.grant_by(&entry, cgroup, deadline, wanted, &describe) => match resolver.find(cgroup) {
                    Some(now) if Arc::ptr_eq(&now, &entry) => return granted,
                    Some(now) => now,
                    None => return Err(Denial::new(Cause::PodUnknown, "the pod has been deleted")),
                },
                now = changed => now,
            };
            if Instant::now() > deadline {
                return Err(Denial::new(Cause::NoSession, "the pod kept changing"));
            }
        }
    }

    async fn grant_by<T>(
        &self,
        entry: &Arc<Entry>,
        cgroup: &PodCgroup,
        deadline: Instant,
        wanted: Wanted,
        describe: impl Fn(Role) -> Result<T, Denial>,
    ) -> Result<Granted<T>, Denial> {
        let (assignment, lease) = self.lease(entry, cgroup, deadline).await?;
        let wait = async || {
            let session = Box::pin(lease.wait(deadline - Instant::now())).await;
            session.map_err(|failure| entry.finding_of(assignment, failure))
        };
        let mut session = None;
        let arn = match lease.request().role() {
            Some(arn) => arn,
            // Only the server's session says which role it is.
            None => &session.insert(wait().await?).role,
        };
        let policy = &self.broker.resolver.roster.policy;
        let annotation = entry
            .pod
            .annotations
            .get(&policy.role_key)
            .map(|role| role.trim());
        let description = describe(Role {
            arn,
            base: policy.base(),
            annotation,
        })?;
        if wanted == Wanted::Session && session.is_none() {
            session = Some(wait().await?);
        }
        Ok(Granted {
            entry: entry.clone(),
            description,
            session,
        })
    }

    /// That of the caller's container. `None` if that matters, and nobody can name it.
    pub async fn assignment<'a>(
        &self,
        entry: &'a Entry,
        cgroup: &PodCgroup,
    ) -> Option<&'a Assignment> {
        if let Some(assignment) = entry.assignment_of(cgroup.container.as_deref()) {
            return Some(assignment);
        }
        let name = Box::pin(self.broker.containers.of(cgroup, &self.record.containers)).await?;
        entry.assignment_named(&name)
    }

    async fn lease<'a>(
        &self,
        entry: &'a Entry,
        cgroup: &PodCgroup,
        deadline: Instant,
    ) -> Result<(&'a Assignment, &'a Lease), Denial> {
        let resolver = &self.broker.resolver;
        if let Some(refusal) = self.refusal_on_wire(entry) {
            return Err(Denial::refusing(&entry.pod, refusal));
        }
        let Some(assignment) = self.assignment(entry, cgroup).await else {
            // The kubelet reports a container's ID some time after starting it. Never guess.
            sleep_until(deadline).await;
            let reason = "the pod has a role for each container, and neither the runtime nor the API server names this one";
            return Err(Denial::new(Cause::ContainerUnknown, reason));
        };
        match entry.lease(assignment, &resolver.roster.cache, Duration::ZERO) {
            Ok(Some(lease)) => Ok((assignment, lease)),
            Ok(None) if assignment.is_given_none => {
                Err(Finding::from(Cause::NoRoleByChoice).into())
            }
            Ok(None) => {
                let policy = &resolver.roster.policy;
                let reason = format!(
                    "the pod has no role here: annotate it with {}",
                    policy.role_key
                );
                Err(Finding::new(Cause::NoRole, reason)
                    .fixed_by(asking_for_role(policy, &entry.pod))
                    .into())
            }
            Err(refusal) => {
                if refusal.rests_on_namespace() {
                    let reread =
                        resolver.reread_namespace(&entry.pod.namespace, &self.record.search);
                    let _ = timeout_at(deadline, Box::pin(reread)).await;
                }
                Err(Denial::refusing(&entry.pod, &refusal))
            }
        }
    }
}
