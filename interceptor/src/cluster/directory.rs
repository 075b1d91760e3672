//! The ConfigMap in which each replica of the server lists its address and its certificates.
//!
//! Only servers may write it. Agents need neither a Service nor DNS, which may not work before they do.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Api, config_map};
use crate::{
    formats::server::{Replica, Replicas},
    model::Texts,
};

/// The server's directory.
pub struct Directory {
    api: Arc<Api>,
    namespace: String,
    name: String,
}

impl Directory {
    pub fn new(api: Arc<Api>, namespace: &str, name: &str) -> Self {
        Self {
            api,
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// Reads it once.
    pub async fn replicas(&self) -> Result<Replicas> {
        let read = self
            .api
            .call(async move |client| self.config_maps(client).get(&self.name).await);
        Ok(understood(
            read.await.context("reading the server directory")?.data,
        ))
    }

    /// Reports it now and whenever it changes.
    pub fn follow(&self, period: Duration, report: impl Fn(Replicas) + Send + Sync + 'static) {
        let wanted = config_map::named(&self.namespace, &self.name);
        let (_, mut readings) = config_map::follow(&self.api, wanted, period);
        tokio::spawn(async move {
            while readings.changed().await.is_ok() {
                let found = readings.borrow_and_update().found.values().next().cloned();
                // If it has been deleted, its servers may still be running.
                if let Some(found) = found {
                    report(understood(Some(found.object.data.clone())));
                }
            }
        });
    }

    /// Lists a replica, or with `None` withdraws it. Other entries are left as they are.
    pub async fn set(&self, uid: &str, replica: Option<&Replica>) -> Result<()> {
        let entry = replica.map(serde_json::to_string).transpose()?;
        let patch = Patch::Merge(json!({"data": {uid: entry}}));
        let write = async move |client| {
            self.config_maps(client)
                .patch(&self.name, &PatchParams::default(), &patch)
                .await
        };
        self.api
            .call(write)
            .await
            .map(drop)
            .context("writing the server directory")
    }

    fn config_maps(&self, client: kube::Client) -> kube::Api<ConfigMap> {
        kube::Api::namespaced(client, &self.namespace)
    }
}

/// An entry that is not understood is left out.
fn understood(data: Option<Texts>) -> Replicas {
    let replica = |(uid, entry): (String, String)| Some((uid, serde_json::from_str(&entry).ok()?));
    data.into_iter().flatten().filter_map(replica).collect()
}
