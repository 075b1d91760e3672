//! The server as a credential source for an agent.

use std::{
    net::SocketAddr,
    ops::Range,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::Full;
use hyper::header::AUTHORIZATION;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, sleep_until, timeout},
};

use crate::{
    cluster::{Api, Directory},
    formats::{server as wire, server::ROUTE},
    model::{Delegation, Failure, FailureKind, Request, Session, Source},
    settings::{AgentFlags, Namespaced},
    support::{http, tls::crypto},
};

/// A replica is in the same cluster, so one that takes longer is gone.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// Longer than a server waits for STS.
const TIMEOUT: Duration = Duration::from_secs(8);
/// Shorter than a server keeps an idle connection.
const IDLE: Duration = Duration::from_secs(15);
/// Each request in flight takes a connection, and a fleet's worth of them adds up at the server.
const REQUESTS_AT_ONCE: usize = 4;
/// The least and the most time between two readings of the directory.
const READ_GAP: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(1800);

/// Asks the replicas in the directory, and reads that again when none of them answers.
pub struct ServerClient {
    directory: Directory,
    token_file: PathBuf,
    name: ServerName<'static>,
    ca_file: Option<PathBuf>,
    /// The last reading, and when one was last tried.
    replicas: Mutex<(Option<Arc<Replicas>>, Option<Instant>)>,
    at_once: Semaphore,
}

struct Replicas {
    addresses: Vec<SocketAddr>,
    /// Staying with one replica keeps each session in one replica's cache.
    preferred: AtomicUsize,
    http: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl ServerClient {
    /// Reads nothing yet.
    pub fn new(api: Arc<Api>, directory: &Namespaced, flags: &AgentFlags) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            directory: Directory::new(api, &directory.namespace, &directory.name),
            token_file: flags.server_token.clone(),
            name: flags
                .server_name
                .clone()
                .try_into()
                .context("reading --server-name")?,
            ca_file: flags.server_ca.clone(),
            replicas: Mutex::default(),
            at_once: Semaphore::new(REQUESTS_AT_ONCE),
        }))
    }

    async fn ask(&self, ask: &Delegation) -> Result<Result<Session, Failure>> {
        let _turn = self.at_once.acquire().await;
        let replicas = self.replicas(None).await?;
        match self.ask_each(&replicas, ask).await {
            // The replicas may have been replaced, or have rotated their certificates.
            Err(_) => {
                self.ask_each(&*self.replicas(Some(&replicas)).await?, ask)
                    .await
            }
            answer => answer,
        }
    }

    async fn ask_each(
        &self,
        replicas: &Replicas,
        ask: &Delegation,
    ) -> Result<Result<Session, Failure>> {
        let token = std::fs::read_to_string(&self.token_file);
        let token = token.with_context(|| {
            format!("reading the agent's token at {}", self.token_file.display())
        })?;
        let first = replicas.preferred.load(Relaxed);
        let count = replicas.addresses.len();
        let mut last = Err(anyhow::anyhow!("no server is listed in the directory"));
        for index in (first..first + count).map(|index| index % count) {
            let address = replicas.addresses[index];
            let exchange = async {
                let request = hyper::Request::post(format!("https://{address}{ROUTE}"));
                let request = request.header(AUTHORIZATION, format!("Bearer {}", token.trim()));
                let (head, body) =
                    replicas
                        .http
                        .request(request.body(
                            serde_json::to_vec(&wire::Delegation::from(ask.clone()))?.into(),
                        )?)
                        .await?
                        .into_parts();
                let body = http::read(body, 64 * 1024).await?;
                let parsed = if head.status.is_success() {
                    serde_json::from_slice::<wire::Session>(&body).map(|session| Ok(session.into()))
                } else {
                    serde_json::from_slice::<wire::Failure>(&body)
                        .map(|failure| Err(failure.into()))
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
            match answer.with_context(|| format!("cannot reach the server at {address}")) {
                Ok(Err(
                    failure @ Failure {
                        kind: FailureKind::Unavailable,
                        ..
                    },
                )) => last = Ok(Err(failure)),
                Ok(answer) => {
                    replicas.preferred.store(index, Relaxed);
                    return Ok(answer);
                }
                Err(error) => last = last.or(Err(error)),
            }
        }
        last
    }

    /// Reads the directory again if its last reading is old, or is the one that `failed`.
    async fn replicas(&self, failed: Option<&Arc<Replicas>>) -> Result<Arc<Replicas>> {
        let mut state = self.replicas.lock().await;
        let (known, tried) = &mut *state;
        let has_failed = known
            .as_ref()
            .is_none_or(|known| failed.is_some_and(|failed| Arc::ptr_eq(known, failed)));
        if has_failed || tried.is_some_and(|at| at.elapsed() > READ_GAP.end) {
            sleep_until(tried.map_or(Instant::now(), |at| at + READ_GAP.start)).await;
            *tried = Some(Instant::now());
            match self.read().await {
                Ok(replicas) => *known = Some(Arc::new(replicas)),
                Err(error) if has_failed => return Err(error),
                Err(_) => {}
            }
        }
        known.clone().context("the directory has not been read")
    }

    async fn read(&self) -> Result<Replicas> {
        let listed = self.directory.replicas().await?;
        let tls = ClientConfig::builder_with_provider(crypto())
            .with_protocol_versions(&[&rustls::version::TLS13])?;
        let tls = if let Some(file) = &self.ca_file {
            let mut roots = RootCertStore::empty();
            let certificates = CertificateDer::pem_file_iter(file)
                .with_context(|| format!("reading {}", file.display()))?;
            roots.add_parsable_certificates(certificates.flatten());
            tls.with_root_certificates(roots)
        } else {
            let certificates = listed
                .values()
                .flat_map(|replica| &replica.certificates)
                .filter_map(|encoded| STANDARD.decode(encoded).ok());
            let algorithms = crypto().signature_verification_algorithms;
            tls.dangerous()
                .with_custom_certificate_verifier(Arc::new(Listed(
                    certificates.collect(),
                    algorithms,
                )))
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.with_no_client_auth())
            .https_only();
        let connector =
            connector.with_server_name_resolver(FixedServerNameResolver::new(self.name.clone()));
        let mut http = legacy::Client::builder(TokioExecutor::new());
        http.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE);
        Ok(Replicas {
            addresses: listed.values().map(|replica| replica.address).collect(),
            preferred: fastrand::usize(..=listed.len().saturating_sub(1)).into(),
            http: http.build(connector.enable_http1().wrap_connector(tcp)),
        })
    }
}

impl Source for ServerClient {
    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        Box::pin(async move {
            let Request::Delegated(ask) = &*request else {
                return Err(Failure::new(
                    FailureKind::Refused,
                    "only the server may decide",
                ));
            };
            self.ask(ask)
                .await
                .unwrap_or_else(|error| Err(Failure::unavailable(format!("{error:#}"))))
        })
    }

    /// Just after the server has renewed it.
    fn renewal(&self) -> Range<f64> {
        0.51..0.57
    }
}

/// Accepts a server that holds the key of one of the directory's certificates.
#[derive(Debug)]
struct Listed(Vec<Vec<u8>>, WebPkiSupportedAlgorithms);

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Listed {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        let listed = self.0.iter().any(|listed| listed == presented.as_ref());
        listed
            .then(ServerCertVerified::assertion)
            .ok_or(CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        by: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        verify_tls12_signature(message, by, signed, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        by: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        verify_tls13_signature(message, by, signed, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}
