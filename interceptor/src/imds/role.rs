//! The three routes about the pod's role: its name, its credentials and `iam/info`.

use std::sync::Arc;

use super::{
    documents,
    exchange::{Answer, Exchange},
};
use crate::{
    broker::{Denial, Entry, Role},
    formats::{Outcome, Route},
    policy::{MetadataPath, ROLES},
    settings::RoleListing,
};

impl Exchange<'_> {
    /// Answers one of the three.
    pub async fn role(
        &self,
        entry: Option<Arc<Entry>>,
        path: &MetadataPath,
    ) -> Result<Answer, Denial> {
        if self.route != Route::Credentials {
            let describe = |role: Role| match self.route {
                Route::IamInfo => documents::iam_info(role.arn),
                _ => self.listed_name(&role).into(),
            };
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
        let listed = self.listed_name(role);
        // An SDK may have had the name from the previous tool, in that tool's spelling.
        if role.arn.is_called(asked) || asked == listed.trim_start_matches('/') {
            return Ok(());
        }
        Err(Denial::new(
            Outcome::OtherRole,
            format!("the pod's role is {listed}"),
        ))
    }

    fn listed_name<'a>(&self, role: &Role<'a>) -> &'a str {
        let names_it = |annotation: &&str| {
            role.arn
                .as_str()
                .ends_with(annotation.trim_start_matches('/'))
        };
        match self.imds.role_listing {
            RoleListing::Name => role.arn.name(),
            RoleListing::Relative => role.arn.relative_to(role.base),
            RoleListing::Annotation => role.annotation.filter(names_it).unwrap_or(role.arn.name()),
        }
    }
}
