//! TLS connections to the replicas of one reading of the directory.

use std::{fs, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::AUTHORIZATION;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use super::verifier::Listed;
use crate::{
    formats::server::{self as wire, Replicas},
    model::Failure,
    support::{http, tls::crypto},
};

/// A replica is in the same cluster, so one that takes longer is gone.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// Longer than a server waits for STS.
const TIMEOUT: Duration = Duration::from_secs(8);
/// Requests share a connection, so one that has gone silent under them must be found out.
const PING_AFTER: Duration = Duration::from_secs(3);
/// Shorter than a server keeps an idle connection.
const IDLE: Duration = Duration::from_secs(15);
/// The longest answer lists every served pod of a cluster, at about 130 bytes each.
const LARGEST_ANSWER: usize = 64 * 1024 * 1024;

/// How each side knows the other.
#[derive(Clone)]
pub struct Trust {
    /// Our own projected token. It is read for each request, since the kubelet renews it.
    pub token_file: PathBuf,
    pub name: ServerName<'static>,
    /// Without it, a replica must hold a certificate that the directory lists.
    pub ca_file: Option<PathBuf>,
}

/// One TLS connection to each listed replica that is asked. All requests share it, by HTTP/2.
pub struct Connections {
    pub replicas: Replicas,
    token_file: PathBuf,
    http: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl Connections {
    pub fn new(replicas: Replicas, trust: &Trust) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls(&replicas, trust)?)
            .https_only()
            .with_server_name_resolver(FixedServerNameResolver::new(trust.name.clone()))
            .enable_http1()
            .enable_http2()
            .wrap_connector(tcp);
        let http = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_AFTER)
            .http2_keep_alive_timeout(TIMEOUT - PING_AFTER)
            .build(connector);
        Ok(Self {
            replicas,
            token_file: trust.token_file.clone(),
            http,
        })
    }

    /// The outer error means that the replica gave no answer, and the inner is its answer.
    pub async fn post<T: DeserializeOwned>(
        &self,
        address: SocketAddr,
        route: &str,
        body: &impl Serialize,
    ) -> Result<Result<T, Failure>> {
        let token = fs::read_to_string(&self.token_file)
            .with_context(|| format!("reading our token at {}", self.token_file.display()))?;
        let request = hyper::Request::post(format!("https://{address}{route}"))
            .header(AUTHORIZATION, format!("Bearer {}", token.trim()))
            .body(serde_json::to_vec(body)?.into())?;
        let exchange = async {
            let (head, body) = self.http.request(request).await?.into_parts();
            let body = http::read(body, LARGEST_ANSWER).await?;
            let parsed = if head.status.is_success() {
                serde_json::from_slice(&body).map(Ok)
            } else {
                serde_json::from_slice::<wire::Failure>(&body).map(|failure| Err(failure.into()))
            };
            // serde's own message could quote a secret.
            parsed
                .ok()
                .with_context(|| format!("its answer ({}) is not understood", head.status))
        };
        let answer = timeout(TIMEOUT, exchange)
            .await
            .context("no answer came")
            .flatten();
        answer.with_context(|| format!("cannot reach the server at {address}"))
    }
}

fn tls(replicas: &Replicas, trust: &Trust) -> Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    let config = if let Some(file) = &trust.ca_file {
        let certificates = CertificateDer::pem_file_iter(file)
            .with_context(|| format!("reading {}", file.display()))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.flatten());
        config.with_root_certificates(roots)
    } else {
        let encoded = replicas.values().flat_map(|replica| &replica.certificates);
        let verifier = Listed {
            certificates: encoded
                .filter_map(|encoded| STANDARD.decode(encoded).ok())
                .collect(),
            algorithms: crypto().signature_verification_algorithms,
        };
        config
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
    };
    Ok(config.with_no_client_auth())
}
