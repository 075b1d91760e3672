//! The ConfigMap in which each replica lists its address and its certificates.
//!
//! Only servers may write it. Agents read it at the start and when no replica answers, so they need
//! neither a Service nor DNS, which may not work before they do.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use super::certificates::Certificates;
use crate::{broker::Roster, cluster::Api, support::readiness::Readiness};

pub const LISTED: &str = "directory";
const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// Agents and servers of different releases read this.
#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub address: SocketAddr,
    /// In base64: the one being served, and during a rotation the next.
    pub certificates: Vec<String>,
}

pub struct Directory {
    api: Arc<Api>,
    path: String,
}

impl Directory {
    pub fn new(api: Arc<Api>, (namespace, name): &(String, String)) -> Self {
        Self { api, path: format!("/api/v1/namespaces/{namespace}/configmaps/{name}") }
    }

    /// By the UID of each replica's pod.
    pub async fn replicas(&self) -> Result<BTreeMap<String, Replica>> {
        #[derive(Deserialize)]
        struct ConfigMap {
            #[serde(default)]
            data: BTreeMap<String, String>,
        }
        let ConfigMap { data } = self.api.read(&self.path).await.context("reading the server directory")?;
        Ok(data
            .into_iter()
            .filter_map(|(uid, entry)| Some((uid, serde_json::from_str(&entry).ok()?)))
            .collect())
    }

    pub async fn withdraw(&self, instance: &str) -> Result<()> {
        self.set(instance, Value::Null).await
    }

    async fn set(&self, instance: &str, entry: Value) -> Result<()> {
        self.api
            .patch(&self.path, &json!({"data": {instance: entry}}))
            .await
            .context("writing the server directory")
    }

    /// Lists this replica once it can serve, rotates its certificate, and removes replicas that are gone.
    pub async fn keep_listed(
        &self,
        instance: &str,
        address: SocketAddr,
        certificates: &Certificates,
        roster: &Roster,
        readiness: &Readiness,
        can_serve: impl Fn() -> bool,
    ) {
        while !can_serve() {
            sleep(Duration::from_millis(50)).await;
        }
        loop {
            let update = async {
                let replicas = self.replicas().await?;
                let successor = certificates.successor().unwrap_or_else(|error| {
                    warn!(error = format!("{error:#}"), "the previous certificate stays in use");
                    None
                });
                let served = [Some(certificates.serving()), successor.clone()];
                let wanted = Replica {
                    address,
                    certificates: served.iter().flatten().map(|it| encoded(it)).collect(),
                };
                let covers = |it: &Replica| it.address == address && it.certificates == wanted.certificates;
                if !replicas.get(instance).is_some_and(covers) {
                    self.set(instance, serde_json::to_string(&wanted)?.into()).await?;
                }
                // Only now: an agent that meets the new certificate must find it when it reads again.
                successor.into_iter().for_each(|next| certificates.serve(next));
                let gone =
                    |uid: &&String| *uid != instance && roster.get(uid).is_none_or(|it| it.pod.finished);
                for uid in replicas.keys().filter(gone) {
                    self.withdraw(uid).await?;
                }
                Ok(())
            };
            match update.await {
                // An outage of the API server does not stop a listed replica from serving.
                Err(error) if !readiness.is_waiting_for(LISTED) => {
                    warn!(error = format!("{error:#}"), "cannot update")
                }
                outcome => drop(readiness.attempt(LISTED, outcome)),
            }
            sleep(CHECK_PERIOD).await;
        }
    }
}

fn encoded(certificate: &CertifiedKey) -> String {
    certificate.cert.first().map(|leaf| STANDARD.encode(leaf)).unwrap_or_default()
}
