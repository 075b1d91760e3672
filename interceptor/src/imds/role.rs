//! The three routes about the pod's role: its name, its credentials and `iam/info`.

use std::sync::Arc;

use hyper::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::{
    Listing, documents,
    exchange::{Denial, Exchange, ROLES, Verdict, denial, served},
};
use crate::{
    broker::{Entry, Lease, audit},
    identity::PodCgroup,
    model::{Failure, FailureKind, Outcome, RoleArn, Route},
    policy::MetadataPath,
};

impl Exchange<'_> {
    pub async fn role(&self, entry: Option<Arc<Entry>>, path: &MetadataPath) -> Verdict {
        let resolver = &self.imds.resolver;
        let (Some(mut entry), Some(cgroup)) = (entry, &self.caller.pod) else {
            let trouble =
                resolver.pods.health().error.unwrap_or("the API server does not list it on this node".into());
            return Err(self.unknown(&format!("the pod is not known: {trouble}")));
        };
        // Whenever the answer must wait, the decision may change. The newest one counts.
        loop {
            let changed = async { Box::pin(resolver.until(cgroup, |now| !Arc::ptr_eq(now, &entry))).await };
            entry = tokio::select! {
                biased;
                verdict = self.answer(&entry, cgroup, path) => match resolver.find(cgroup) {
                    Some(now) if Arc::ptr_eq(&now, &entry) => return verdict,
                    now => now.ok_or_else(|| self.unknown("the pod has been deleted"))?,
                },
                now = changed => now,
            };
            if Instant::now() > self.deadline {
                return Err(self.failed(Failure::unavailable("the pod kept changing")));
            }
        }
    }

    async fn answer(&self, entry: &Entry, cgroup: &PodCgroup, path: &MetadataPath) -> Verdict {
        let lease = self.lease(entry, cgroup).await?;
        let patience = || self.deadline - Instant::now();
        let session = async || Box::pin(lease.wait(patience())).await.map_err(|failure| self.failed(failure));
        let (role, delegated) = match lease.request().role() {
            Some(role) => (role.clone(), None),
            None => session().await.map(|session| (session.role.clone(), Some(session)))?,
        };
        if self.route == Route::IamInfo {
            return served(documents::iam_info(&role));
        }
        let listed = self.listed_name(entry, &role);
        let Some(asked) = path.item.get(ROLES.len() + 1..) else { return served(listed.to_owned()) };
        // An SDK may have had the name from the previous tool, in that tool's spelling.
        if !role.is_called(asked) && asked != listed.trim_start_matches('/') {
            let status = self.imds.settings.dialect.statuses().other_role;
            return Err(denial(Outcome::OtherRole, status, format!("the pod's role is {listed}")));
        }
        let session = match delegated {
            Some(session) => session,
            None => session().await?,
        };
        if self.visitor.history.lock().is_unaudited(&session.access_key_id) {
            audit::gave(&entry.pod, &session);
        }
        served(documents::credentials(&session))
    }

    async fn lease<'a>(&self, entry: &'a Entry, cgroup: &PodCgroup) -> Result<&'a Lease, Denial> {
        let resolver = &self.imds.resolver;
        let Some(assignment) = entry.assignment_of(cgroup.container.as_deref()) else {
            // The kubelet reports a container's ID some time after starting it. Never guess.
            tokio::time::sleep_until(self.deadline).await;
            return Err(self.unknown(
                "the pod has a role for each container, and the API server does not list this one",
            ));
        };
        match entry.lease(assignment, &resolver.roster.cache, std::time::Duration::ZERO) {
            Ok(Some(lease)) => Ok(lease),
            Ok(None) => {
                let reason =
                    format!("the pod has no role here: annotate it with {}", resolver.roster.policy.role_key);
                Err(self.failed(Failure::new(FailureKind::NoRole, reason)))
            }
            Err(refusal) => {
                if refusal.rests_on_namespace() {
                    let reread = resolver.reread_namespace(&entry.pod.namespace, &self.visitor.search);
                    let _ = timeout_at(self.deadline, Box::pin(reread)).await;
                }
                Err(self.failed(Failure::new(FailureKind::Refused, refusal.to_string())))
            }
        }
    }

    fn failed(&self, failure: Failure) -> Denial {
        let statuses = self.imds.settings.dialect.statuses();
        let (outcome, status) = match failure.kind {
            FailureKind::NoRole => (Outcome::NoRole, StatusCode::NOT_FOUND),
            FailureKind::Refused => (Outcome::Refused, statuses.refused),
            FailureKind::Denied => (Outcome::StsDenied, statuses.denied),
            FailureKind::Unavailable => (Outcome::Unavailable, statuses.unavailable),
        };
        denial(outcome, status, failure.message)
    }

    fn listed_name<'a>(&self, entry: &'a Entry, role: &'a RoleArn) -> &'a str {
        let policy = &self.imds.resolver.roster.policy;
        let annotation = || entry.pod.annotations.get(&policy.role_key).map(|it| it.trim());
        match self.imds.settings.listing {
            Listing::Relative => Some(role.relative_to(policy.base.as_ref())),
            Listing::Annotation => {
                annotation().filter(|it| role.as_str().ends_with(it.trim_start_matches('/')))
            }
            Listing::Name => None,
        }
        .unwrap_or(role.name())
    }
}
