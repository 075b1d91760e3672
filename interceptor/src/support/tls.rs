//! What agents and servers share of their TLS.

use std::sync::Arc;

use rustls::crypto::{
    CryptoProvider,
    ring::kx_group::{SECP256R1, X25519},
};

/// ring, as for STS and the API server. rustls's other provider adds post-quantum key exchange, at
/// the price of a C toolchain in every build.
#[expect(deprecated, reason = "see above")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        // The default prefers P-384, whose handshakes would be most of a server's work.
        kx_groups: vec![X25519, SECP256R1],
        ..rustls::crypto::ring::default_provider()
    })
}
