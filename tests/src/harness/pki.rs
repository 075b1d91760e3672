//! A certificate authority for one run.

// Simulated agents must shake hands as real ones do.
#[path = "../../../interceptor/src/support/tls.rs"]
mod tls;

use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::TlsAcceptor;

pub use self::tls::crypto;

/// Its key lives only in memory.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

/// A new P-256 key.
pub fn key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

impl Authority {
    /// With a new key.
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "harness");
        Ok(Self(CertifiedIssuer::self_signed(params, key()?)?))
    }

    /// In PEM.
    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    /// A server's certificate for these names or addresses.
    pub fn issue(&self, names: &[&str]) -> Result<Pair> {
        let key = key()?;
        let names = names.iter().map(|&name| name.to_owned());
        let certificate =
            CertificateParams::new(names.collect::<Vec<_>>())?.signed_by(&key, &self.0)?;
        Ok(Pair {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        })
    }
}

impl Pair {
    /// Serves it.
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let config = rustls::ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())?;
        Ok(Arc::new(config.with_no_client_auth().with_single_cert(chain, key)?).into())
    }
}
