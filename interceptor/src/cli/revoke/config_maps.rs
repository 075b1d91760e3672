//! Reads, writes and deletes the ConfigMaps that revocations are.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::ConfigMap};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, PostParams},
};
use serde_json::json;

use super::Subject;
use crate::{
    cli::release::Release,
    cluster::describe,
    formats::revocation::Revocation,
    policy::{RulesConfigMap, digest},
};

/// Kubernetes' limit on a name.
const LONGEST_NAME: usize = 253;

/// The revocations of every release of one cluster.
pub struct Revocations {
    client: Client,
    releases: Vec<Release>,
}

impl Revocations {
    /// Fails if no agent runs there.
    pub async fn of(client: &Client) -> Result<Self> {
        let releases = Release::all_in(client).await?;
        ensure!(
            !releases.is_empty(),
            "no Interceptor agent runs in this cluster"
        );
        Ok(Self {
            client: client.clone(),
            releases,
        })
    }

    /// Those that are written, whether or not the daemons follow them.
    pub async fn written(&self) -> Result<Vec<Revocation>> {
        let mut all = Vec::new();
        for release in &self.releases {
            all.extend(self.written_for(release).await?);
        }
        Ok(all)
    }

    /// A subject that is revoked already keeps its time and its author.
    pub async fn write(&self, subject: &Subject, target: &str) -> Result<()> {
        let by = self.user().await;
        for release in &self.releases {
            let revocation = Revocation {
                config_map: name_for(release, subject),
                namespace: subject.namespace.clone(),
                service_account: subject.account.clone(),
                target: target.into(),
                since: None,
                by: by.clone(),
            };
            let rules = json!([subject.rule("revoked")]).to_string();
            let object = ConfigMap {
                // With the chart's other labels, a GitOps tool would take it for its own and prune it.
                metadata: ObjectMeta {
                    name: Some(revocation.config_map.clone()),
                    labels: Some(
                        [(RulesConfigMap::LABEL.into(), release.rules.release().into())].into(),
                    ),
                    annotations: Some(revocation.annotations()),
                    ..ObjectMeta::default()
                },
                data: Some([(RulesConfigMap::KEY.into(), rules)].into()),
                // What `status` says of it then stays true.
                immutable: Some(true),
                ..ConfigMap::default()
            };
            let written = self.written_for(release).await?;
            if written
                .iter()
                .all(|earlier| earlier.config_map != revocation.config_map)
            {
                let config_maps = self.config_maps(release);
                // One of that name that has lost its label revokes nothing. If this fails, so does the next.
                _ = config_maps
                    .delete(&revocation.config_map, &DeleteParams::default())
                    .await;
                let made = config_maps.create(&PostParams::default(), &object).await;
                made.map_err(describe).context("writing the revocation")?;
            }
        }
        Ok(())
    }

    /// Deletes that subject's.
    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        for release in &self.releases {
            for revocation in self.written_for(release).await? {
                if Subject::of(&revocation) == *subject {
                    let config_maps = self.config_maps(release);
                    let deleted = config_maps
                        .delete(&revocation.config_map, &DeleteParams::default())
                        .await;
                    deleted
                        .map_err(describe)
                        .context("deleting the revocation")?;
                }
            }
        }
        Ok(())
    }

    async fn written_for(&self, release: &Release) -> Result<Vec<Revocation>> {
        let wanted = ListParams::default().labels(&release.rules.selector());
        let listed = self.config_maps(release).list_metadata(&wanted).await;
        let listed = listed
            .map_err(describe)
            .context("reading the revocations")?;
        Ok(listed
            .iter()
            .filter_map(|one| Revocation::of(&one.name_any(), one.annotations(), None))
            .collect())
    }

    fn config_maps(&self, release: &Release) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &release.rules.namespace)
    }

    /// A cut-off must not fail for want of a name.
    async fn user(&self) -> String {
        let reviews = Api::<SelfSubjectReview>::all(self.client.clone());
        let review = reviews
            .create(&PostParams::default(), &SelfSubjectReview::default())
            .await;
        let name = review
            .ok()
            .and_then(|review| review.status?.user_info?.username);
        name.unwrap_or("an unknown user".into())
    }
}

fn name_for(release: &Release, subject: &Subject) -> String {
    let name = |end: &str| format!("{}-revoke.{end}", release.rules.release());
    Some(name(&subject.dotted()))
        .filter(|name| name.len() <= LONGEST_NAME)
        .unwrap_or_else(|| name(&digest(subject.dotted().as_bytes())))
}
