//! How the SDK reaches STS.

use anyhow::Result;
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{self, TlsContext, TrustStore, rustls_provider::CryptoMode},
};

/// It trusts the `ca_bundle`, or else the system's roots.
pub(super) fn http_client(
    proxy: ProxyConfig,
    ca_bundle: Option<Vec<u8>>,
) -> Result<aws_sdk_sts::config::SharedHttpClient> {
    let roots = ca_bundle.map_or_else(TrustStore::default, |pem| {
        TrustStore::empty().with_pem_certificate(pem)
    });
    let context = TlsContext::builder().with_trust_store(roots).build()?;
    Ok(
        aws_smithy_http_client::Builder::new().build_with_connector_fn(
            move |settings, components| {
                let mut connector = Connector::builder().proxy_config(proxy.clone());
                connector.set_connector_settings(settings.cloned());
                connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
                connector
                    .tls_provider(tls::Provider::Rustls(CryptoMode::Ring))
                    .tls_context(context.clone())
                    .build()
            },
        ),
    )
}
