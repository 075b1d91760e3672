//! Keeps this replica in the directory, with the certificate that it serves.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use rustls::sign::CertifiedKey;
use tokio::time::sleep;
use tracing::warn;

use super::{certificates::Certificates, succession::Succession};
use crate::{
    broker::Roster,
    cluster::Directory,
    formats::server::{Replica, Replicas},
    model::Base,
};

/// How soon a supplied certificate is reloaded, and a replica that has gone is withdrawn.
const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// Keeps this replica's entry in the server's directory.
pub struct Listing {
    pub directory: Directory,
    /// The UID of this replica's pod.
    pub instance: String,
    pub address: SocketAddr,
    /// Off EC2: that of its own credentials.
    pub account: Option<Base>,
    /// The role of its node, once every pod has been decided by it.
    pub default_role: Mutex<Option<String>>,
    pub certificates: Arc<Certificates>,
    pub roster: Arc<Roster>,
    pub succession: Succession,
    /// Why it is not listed yet. A later outage of the API server does not stop it from serving.
    pub obstacle: Mutex<Option<String>>,
}

impl Listing {
    /// Lists this replica, rotates its certificate, and removes replicas that are gone. It never returns.
    pub async fn maintain(&self) {
        loop {
            match self.update().await {
                Ok(()) => *self.obstacle.lock() = None,
                Err(error) => {
                    let error = format!("{error:#}");
                    warn!(error, "cannot join or update the directory");
                    self.obstacle
                        .lock()
                        .iter_mut()
                        .for_each(|obstacle| obstacle.clone_from(&error));
                }
            }
            sleep(CHECK_PERIOD).await;
        }
    }

    /// Takes this replica out of the directory.
    pub async fn withdraw(&self) -> Result<()> {
        self.directory.set(&self.instance, None).await
    }

    async fn update(&self) -> Result<()> {
        let replicas = self.directory.replicas().await?;
        let (alive, gone): (Replicas, Replicas) = replicas.into_iter().partition(|(uid, _)| {
            *uid == self.instance
                || self
                    .roster
                    .get(uid)
                    .is_some_and(|entry| !entry.pod.finished)
        });
        // One that is listed has passed the proof, perhaps before its container was restarted.
        let is_new = !alive.contains_key(&self.instance) && self.obstacle.lock().is_some();
        let withdrawn = match alive.get(&self.instance) {
            Some(listed) => listed.withdrawn.clone(),
            None if is_new => self.succession.prove(alive.clone()).await?,
            None => [].into(),
        };
        let successor = self.certificates.successor().unwrap_or_else(|error| {
            warn!(
                error = format!("{error:#}"),
                "the previous certificate stays in use"
            );
            None
        });
        let served = [Some(self.certificates.serving()), successor.clone()];
        let certificates = served
            .iter()
            .flatten()
            .map(|certificate| encoded(certificate))
            .collect();
        let wanted = Replica {
            address: self.address,
            certificates,
            withdrawn,
            account: self.account.as_ref().map(|base| base.as_str().into()),
            default_role: self.default_role.lock().clone(),
        };
        if alive.get(&self.instance) != Some(&wanted) {
            self.directory.set(&self.instance, Some(&wanted)).await?;
        } else if let Some(successor) = successor.filter(|_| self.certificates.is_due()) {
            // It has been listed for a round at least, so agents' watches have brought it.
            self.certificates.serve(successor);
        }
        for uid in gone.keys() {
            self.directory.set(uid, None).await?;
        }
        Ok(())
    }
}

fn encoded(certificate: &CertifiedKey) -> String {
    certificate
        .cert
        .first()
        .map(|leaf| STANDARD.encode(leaf))
        .unwrap_or_default()
}
