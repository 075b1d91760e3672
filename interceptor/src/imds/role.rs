//! The routes about the pod's role: its name, its credentials, `iam/info` and their listing.

use std::sync::Arc;

use clap::ValueEnum;

use super::{
    documents,
    exchange::{Answer, Exchange},
};
use crate::{
    broker::{Denial, Entry, Role},
    formats::{Cause, Outcome, Route},
    policy::{MetadataPath, ROLES},
    settings::RoleListing,
};

impl Exchange<'_> {
    /// Names only what the pod can read.
    pub async fn iam_listing(&self, entry: Option<Arc<Entry>>) -> Answer {
        match self.visit.role(entry, self.deadline, |_| ()).await {
            Ok(()) => Answer::served("info\nsecurity-credentials/"),
            Err(_) => Answer::served("info"),
        }
    }

    /// It never fails for want of a role, and never shows the node's.
    pub async fn iam_info(&self, entry: Option<Arc<Entry>>) -> Result<Answer, Denial> {
        match self
            .visit
            .role(entry, self.deadline, |role| documents::iam_info(role.arn))
            .await
        {
            Err(denial)
                if matches!(
                    denial.outcome(),
                    Outcome::NoRole | Outcome::Refused | Outcome::StsDenied
                ) =>
            {
                let base = self.imds.broker.resolver.roster.policy.base();
                Ok(Answer::served(documents::iam_info_without_role(base)))
            }
            info => info.map(Answer::served),
        }
    }

    /// Answers with the role's name, or with its credentials.
    pub async fn role(
        &self,
        entry: Option<Arc<Entry>>,
        path: &MetadataPath,
    ) -> Result<Answer, Denial> {
        if self.route != Route::Credentials {
            let describe = |role: Role| spelling(&role, self.imds.role_listing).to_owned();
            return Ok(Answer::served(
                self.visit.role(entry, self.deadline, describe).await?,
            ));
        }
        let asked = &path.item[ROLES.len() + 1..];
        let session = self
            .visit
            .session(entry, self.deadline, |role| self.check_name(&role, asked))
            .await?;
        Ok(Answer::served(documents::credentials(&session)))
    }

    /// The name is only compared. It never chooses a role.
    fn check_name(&self, role: &Role, asked: &str) -> Result<(), Denial> {
        // An SDK may have had the name from the previous tool or an earlier agent, in their spelling.
        let is_spelling = |&form| asked == spelling(role, form).trim_start_matches('/');
        if role.arn.is_called(asked) || RoleListing::value_variants().iter().any(is_spelling) {
            return Ok(());
        }
        Err(Denial::new(
            Cause::OtherRole,
            format!(
                "the pod's role is {}",
                spelling(role, self.imds.role_listing)
            ),
        ))
    }
}

fn spelling<'a>(role: &Role<'a>, form: RoleListing) -> &'a str {
    let names_it = |annotation: &&str| {
        role.arn
            .as_str()
            .ends_with(annotation.trim_start_matches('/'))
    };
    match form {
        RoleListing::Name => role.arn.name(),
        RoleListing::Relative => role.arn.relative_to(role.base),
        RoleListing::Annotation => role.annotation.filter(names_it).unwrap_or(role.arn.name()),
    }
}
