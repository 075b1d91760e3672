//! `interceptor server`: the only caller of STS, so that workers need no right to assume roles.
//!
//! A replica keeps nothing that it cannot read again. It trusts an agent for one fact, the node in
//! its token, and decides everything else itself.

mod agents;
mod certificates;
mod client;
mod directory;
mod grants;

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hyper::{Request, StatusCode, body::Incoming};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, info};

pub use self::client::Client;
use self::{agents::Agents, certificates::Certificates, directory::Directory, grants::Grants};
use crate::{
    admin::{self, Command, RunDir, answer},
    cluster::{Namespace, Pod, Resource, ServiceAccount, Watch, WatchHealth},
    credentials::{Cache, Failure, FailureKind},
    http::{self, Reply},
    imds::Upstream,
    policy::Policy,
    readiness::{self, Outstanding, Readiness},
    report::Flushed,
    roster::{Fetch, Roster},
    settings::ServerFlags,
    telemetry::{Gauges, metrics},
};

const ROUTE: &str = "/v1/session";
const AGENTS_AT_ONCE: usize = 16_000;
/// So that one pod cannot take every connection. An agent needs four.
const PER_PEER: usize = 32;
const LARGEST_BODY: usize = 16 * 1024;
const HANDSHAKE: Duration = Duration::from_secs(5);
/// Longer than agents keep an idle connection, so that we never close one that is about to be used.
const IDLE: Duration = Duration::from_secs(30);

struct Server {
    agents: Agents,
    grants: Grants,
    peers: Mutex<HashMap<IpAddr, Arc<Semaphore>>>,
    watches: Vec<Arc<Watch>>,
    readiness: Readiness,
}

pub async fn run(flags: ServerFlags, stop: impl Future<Output = ()>) -> Result<()> {
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let (common, api) = (&flags.common, flags.common.api.connect().await?);
    let upstream = Upstream::new(common.aws.metadata_endpoint.clone(), [].into());
    let policy = Policy { web_identity: flags.web_identity, ..common.policy.discovered(&upstream).await? };
    let cache = Cache::new(common.sts(&policy, &upstream, api.clone()).await?);
    // Each replica fetches only what it is asked for, so more replicas do not mean more STS calls.
    let roster = Roster::new(policy, cache, Fetch::OnDemand);
    let (period, keep) = (common.api.watch_period, roster.policy.keep());
    let [pods, namespaces, accounts] = [(); 3].map(|()| roster.clone());
    let mut watches = vec![
        Watch::start(&api, Resource::all::<Pod>(), period, keep.clone(), move |it| pods.on_pods(it)),
        Watch::start(&api, Resource::all::<Namespace>(), period, keep.clone(), move |it| {
            namespaces.on_namespaces(it)
        }),
    ];
    if flags.web_identity {
        let all = Resource::all::<ServiceAccount>();
        watches.push(Watch::start(&api, all, period, keep, move |it| accounts.on_service_accounts(it)));
    }
    let server = Arc::new(Server {
        agents: Agents::new(api.clone(), &flags.agent_service_account),
        grants: Grants::new(api.clone(), roster.clone()),
        watches,
        peers: Mutex::default(),
        readiness: Readiness::default(),
    });
    server.readiness.wait_for(directory::LISTED, "the first lists come first");

    let certificates = Certificates::new(&flags)?;
    let listener = http::bind(flags.listen).with_context(|| format!("listening on {}", flags.listen))?;
    let address = (flags.advertise.context("set --advertise")?, listener.local_addr()?.port()).into();
    let (directory, instance) =
        (Directory::new(api, &flags.server_directory), flags.instance.context("set --instance")?);
    let tls = TlsAcceptor::from(certificates.config()?);
    let answering = server.clone();
    tokio::spawn(http::accept(listener, AGENTS_AT_ONCE, move |stream| {
        answering.clone().answer(tls.clone(), stream)
    }));
    server.serve_operators(RunDir(flags.run_dir), &instance, common.metrics_address)?;

    let listed = || server.health().iter().all(|watch| watch.listed);
    tokio::select! {
        () = directory.keep_listed(&instance, address, &certificates, &roster, &server.readiness, listed) => {}
        () = stop => {}
    }
    // Agents try another replica for whatever is cut short.
    directory.withdraw(&instance).await
}

impl Server {
    fn health(&self) -> Vec<WatchHealth> {
        self.watches.iter().map(|watch| watch.health()).collect()
    }

    fn outstanding(&self) -> Outstanding {
        self.readiness.outstanding(&self.health())
    }

    async fn answer(self: Arc<Self>, tls: TlsAcceptor, stream: tokio::net::TcpStream) {
        let Ok(peer) = stream.peer_addr().map(|it| it.ip()) else { return };
        let places =
            self.peers.lock().entry(peer).or_insert_with(|| Arc::new(Semaphore::new(PER_PEER))).clone();
        if let Ok(_place) = places.try_acquire_owned()
            && stream.set_nodelay(true).is_ok()
            && let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(stream)).await
        {
            http::serve(&http::server(IDLE), stream, |request| self.respond(peer, request)).await;
        }
        if let Entry::Occupied(places) = self.peers.lock().entry(peer)
            && places.get().available_permits() == PER_PEER
        {
            places.remove();
        }
    }

    async fn respond(&self, peer: IpAddr, request: Request<Incoming>) -> Reply {
        let outcome = async {
            let bad = |why: String| (StatusCode::BAD_REQUEST, Failure::unavailable(why));
            if request.uri().path() != ROUTE {
                return Err(bad(format!("the only route is {ROUTE}")));
            }
            let node = self
                .agents
                .node_of(peer, request.headers())
                .await
                .map_err(|it| (StatusCode::UNAUTHORIZED, it))?;
            let body = timeout(HANDSHAKE, http::read(request.into_body(), LARGEST_BODY)).await;
            let ask = body
                .context("the body is late")
                .flatten()
                .and_then(|body| Ok(serde_json::from_slice(&body)?));
            let ask = ask.map_err(|error| bad(format!("the request is not understood: {error:#}")))?;
            self.grants.session(&node, &ask).await.map_err(|failure| match failure.kind {
                FailureKind::NoRole => (StatusCode::NOT_FOUND, failure),
                FailureKind::Refused | FailureKind::Denied => (StatusCode::FORBIDDEN, failure),
                FailureKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, failure),
            })
        };
        let reply = outcome.await.map_or_else(
            |(status, failure)| {
                debug!(%status, why = failure.message, "gave no session");
                http::json(status, &failure)
            },
            |session| http::json(StatusCode::OK, &session),
        );
        metrics().server_request(reply.status().as_str());
        reply
    }

    fn serve_operators(
        self: &Arc<Self>,
        run_dir: RunDir,
        instance: &str,
        address: Option<std::net::SocketAddr>,
    ) -> Result<()> {
        let server = self.clone();
        std::fs::create_dir_all(run_dir.0.join("instances"))?;
        admin::listen(&run_dir.socket_of(instance), move |command| match command {
            Command::Alive => answer(Ok(())),
            Command::Ready => answer(Ok(server.outstanding())),
            Command::Flush { role } => answer(Ok(Flushed {
                place: "server".into(),
                sessions: server.grants.roster.cache.flush(&role),
            })),
            _ => answer(Err::<(), _>(anyhow!("only an agent can answer that"))),
        })?;
        let server = self.clone();
        let respond = move |path: &str| match (path, server.outstanding()) {
            ("/metrics", outstanding) => {
                let mut gauges =
                    Gauges::new(outstanding.is_empty(), server.grants.roster.cache.leases().len());
                gauges.watches(&server.health());
                metrics().page(gauges)
            }
            ("/readyz", outstanding) if outstanding.is_empty() => http::text(StatusCode::OK, "ready"),
            ("/readyz", outstanding) => {
                http::text(StatusCode::INTERNAL_SERVER_ERROR, readiness::describe(&outstanding))
            }
            _ => http::text(StatusCode::NOT_FOUND, "try /metrics or /readyz"),
        };
        if let Some(address) = address {
            tokio::spawn(http::listen(address, respond));
        }
        run_dir.point_socket_at(instance)
    }
}

/// ring, as for STS and the API server. rustls's other provider adds post-quantum key exchange, at
/// the price of a C toolchain in every build.
#[expect(deprecated, reason = "see above")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
