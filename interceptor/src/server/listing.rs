//! Keeps this replica in the directory, with the certificate that it serves.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use rustls::sign::CertifiedKey;
use tokio::time::sleep;
use tracing::warn;

use super::certificates::Certificates;
use crate::{broker::Roster, cluster::Directory, formats::server::Replica};

/// How soon a supplied certificate is reloaded, and a replica that has gone is withdrawn.
const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// This replica's entry.
pub struct Listing {
    pub directory: Directory,
    /// The UID of this replica's pod.
    pub instance: String,
    pub address: SocketAddr,
    pub certificates: Arc<Certificates>,
    pub roster: Arc<Roster>,
    /// Why it is not listed yet. A later outage of the API server does not stop it from serving.
    pub obstacle: Mutex<Option<String>>,
}

impl Listing {
    /// Lists this replica, rotates its certificate, and removes replicas that are gone. It never returns.
    pub async fn keep(&self) {
        loop {
            match self.update().await {
                Ok(()) => *self.obstacle.lock() = None,
                Err(error) => {
                    let error = format!("{error:#}");
                    warn!(error, "cannot update the directory");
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
        };
        if replicas.get(&self.instance) != Some(&wanted) {
            self.directory.set(&self.instance, Some(&wanted)).await?;
        }
        // Only now: an agent that meets the new certificate must find it when it reads again.
        if let Some(successor) = successor {
            self.certificates.serve(successor);
        }
        for uid in replicas.keys().filter(|uid| **uid != self.instance) {
            if self.roster.get(uid).is_none_or(|entry| entry.pod.finished) {
                self.directory.set(uid, None).await?;
            }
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
