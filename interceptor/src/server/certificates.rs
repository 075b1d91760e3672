//! A replica's certificate: made here and rotated, or read from files and reloaded.
//!
//! The key of a certificate made here never leaves this process's memory. Agents trust it because
//! the directory lists it, so there is no CA to keep and nothing that can expire.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::time::Instant;
use tracing::info;

use super::endpoint::HTTP2;
use crate::{formats::server::SERVER_NAME, settings::ServerFlags, support::tls::crypto};

/// The certificate that is being served, and where the next comes from.
#[derive(Debug)]
pub struct Certificates {
    files: Option<(PathBuf, PathBuf)>,
    rotate_every: Duration,
    serving: Mutex<(Arc<CertifiedKey>, Instant)>,
    /// Made a whole period ahead, so that agents know it even if they hear nothing for that long.
    next: Mutex<Option<Arc<CertifiedKey>>>,
}

impl Certificates {
    /// Reads the first certificate from its files, or makes one.
    pub fn new(flags: &ServerFlags) -> Result<Arc<Self>> {
        let files = flags.tls_cert.clone().zip(flags.tls_key.clone());
        let first = files.as_ref().map_or_else(make, read)?;
        Ok(Arc::new(Self {
            files,
            rotate_every: flags.rotate_every,
            serving: Mutex::new((first, Instant::now())),
            next: Mutex::default(),
        }))
    }

    /// Each handshake gets the certificate of that moment.
    pub fn config(self: &Arc<Self>) -> Result<Arc<ServerConfig>> {
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(self.clone());
        // A fleet's tickets would push each other out of the session cache before they were used.
        config.send_tls13_tickets = 0;
        config.alpn_protocols = vec![HTTP2.into(), b"http/1.1".into()];
        Ok(Arc::new(config))
    }

    /// The certificate that new connections get.
    pub fn serving(&self) -> Arc<CertifiedKey> {
        self.serving.lock().0.clone()
    }

    /// The certificate that will be served next, if that is known.
    pub fn successor(&self) -> Result<Option<Arc<CertifiedKey>>> {
        if let Some(files) = &self.files {
            return Ok(Some(read(files)?).filter(|read| read.cert != self.serving().cert));
        }
        let mut next = self.next.lock();
        if next.is_none() {
            *next = Some(make()?);
        }
        Ok(next.clone())
    }

    /// Whether it is time for the successor. A supplied one always is.
    pub fn is_due(&self) -> bool {
        self.files.is_some() || self.serving.lock().1.elapsed() >= self.rotate_every
    }

    /// It must be in the directory already.
    pub fn serve(&self, certificate: Arc<CertifiedKey>) {
        *self.serving.lock() = (certificate, Instant::now());
        self.next.lock().take();
        info!("serving a new certificate");
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.serving())
    }
}

fn make() -> Result<Arc<CertifiedKey>> {
    // rcgen would choose P-384, whose handshakes a fleet's restart cannot afford.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&key)?;
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    Ok(Arc::new(CertifiedKey::from_der(
        vec![certificate.der().clone()],
        key,
        &crypto(),
    )?))
}

fn read((certificate, key): &(PathBuf, PathBuf)) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("reading {}", certificate.display()))?;
    // The parser's message can quote a line of the file.
    let key = PrivateKeyDer::from_pem_file(key)
        .ok()
        .with_context(|| format!("{} holds no PEM key", key.display()))?;
    let pair = CertifiedKey::from_der(chain, key, &crypto());
    Ok(Arc::new(
        pair.context("--tls-cert and --tls-key are not a pair")?,
    ))
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, NamedGroup, RootCertStore};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    #[tokio::test]
    async fn an_agent_gets_the_cheap_key_exchange() {
        let certificates = Arc::new(Certificates {
            files: None,
            rotate_every: Duration::MAX,
            serving: Mutex::new((make().unwrap(), Instant::now())),
            next: Mutex::default(),
        });
        let mut roots = RootCertStore::empty();
        roots.add(certificates.serving().cert[0].clone()).unwrap();
        let client = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let (near, far) = tokio::io::duplex(16 * 1024);
        let (connected, _accepted) = tokio::try_join!(
            TlsConnector::from(Arc::new(client)).connect(SERVER_NAME.try_into().unwrap(), near),
            TlsAcceptor::from(certificates.config().unwrap()).accept(far),
        )
        .unwrap();
        let (_, connection) = connected.get_ref();
        let exchange = connection.negotiated_key_exchange_group().unwrap();
        assert_eq!(exchange.name(), NamedGroup::X25519);
    }
}
