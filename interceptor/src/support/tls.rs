//! What agents and servers share of their TLS.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// ring, as for STS and the API server. rustls's other provider adds post-quantum key exchange, at
/// the price of a C toolchain in every build.
#[expect(deprecated, reason = "see above")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
