//! `interceptor server`: the only caller of STS, so that workers need no right to assume roles.
//!
//! A replica keeps nothing that it cannot read again. It trusts an agent for one fact, the node in
//! its token, and decides everything else itself.

mod agents;
mod certificates;
pub mod directory;
mod grants;

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use hyper::{Request, StatusCode, body::Incoming};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use self::{agents::Agents, certificates::Certificates, directory::Directory, grants::Grants};
use crate::{
    aws::MetadataService,
    broker::{Cache, Fetch, Roster},
    cluster::{Namespace, Pod, Resource, ServiceAccount, Watch, WatchHealth},
    formats::report::Flushed,
    model::{Failure, FailureKind},
    policy::Policy,
    settings::ServerFlags,
    support::{
        admin,
        admin::{Command, RunDir, answer},
        fair_share::{FairShare, Place},
        http,
        http::Reply,
        metrics,
        metrics::Gauges,
        readiness,
        readiness::{Outstanding, Readiness},
    },
};

pub const ROUTE: &str = "/v1/session";
const AGENTS_AT_ONCE: usize = 16_000;
/// An agent needs four, and a node has two agents in an upgrade.
const PER_NODE: usize = 32;
/// Connections that have shown no token yet. An address proves nothing: a pod can have its node's.
const STRANGERS_AT_ONCE: usize = 2048;
const LARGEST_BODY: usize = 16 * 1024;
const HANDSHAKE: Duration = Duration::from_secs(5);
/// Longer than agents keep an idle connection, so that we never close one that is about to be used.
const IDLE: Duration = Duration::from_secs(30);

struct Server {
    agents: Agents,
    grants: Grants,
    strangers: FairShare<IpAddr>,
    nodes: FairShare<String>,
    watches: Vec<Arc<Watch>>,
    readiness: Readiness,
}

/// One connection, and the budget that it counts against.
struct Peer {
    address: IpAddr,
    evicted: CancellationToken,
    standing: Mutex<Standing>,
}

#[expect(dead_code, reason = "each place is held, not read")]
enum Standing {
    Stranger(Place<IpAddr>),
    Agent(Place<String>),
}

pub async fn run(flags: ServerFlags, stop: impl Future<Output = ()>) -> Result<()> {
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let (common, api) = (&flags.common, flags.common.api.connect().await?);
    let upstream = MetadataService::new(common.aws.metadata_endpoint.clone(), [].into());
    let policy = Policy { web_identity: flags.web_identity, ..common.policy.discovered(&upstream).await? };
    let cache = Cache::new(common.sts(&policy, &upstream, api.clone()).await?);
    // Each replica fetches only what it is asked for, so more replicas do not mean more STS calls.
    let roster = Roster::new(policy, cache, Fetch::OnDemand);
    let (period, keep) = (common.api.watch_period, roster.policy.keep());
    let [pods, namespaces, accounts] = [(); 3].map(|()| roster.clone());
    let objects = crate::support::background::thread("objects")?;
    let on_own_thread = objects.enter();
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
    drop(on_own_thread);
    let server = Arc::new(Server {
        agents: Agents::new(api.clone(), roster.clone(), &flags.agent_service_account),
        grants: Grants::new(api.clone(), roster.clone()),
        watches,
        strangers: FairShare::new(STRANGERS_AT_ONCE, STRANGERS_AT_ONCE),
        nodes: FairShare::new(AGENTS_AT_ONCE, PER_NODE),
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
    tokio::spawn(http::accept(listener, move |stream, address| {
        answering.clone().answer(tls.clone(), stream, address)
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

    async fn answer(self: Arc<Self>, tls: TlsAcceptor, stream: tokio::net::TcpStream, address: IpAddr) {
        let evicted = CancellationToken::new();
        let place = self.strangers.admit(address, evicted.clone());
        let peer = Peer { address, evicted, standing: Mutex::new(Standing::Stranger(place)) };
        let serve = async {
            if stream.set_nodelay(true).is_ok()
                && let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(stream)).await
            {
                http::serve(&http::server(IDLE), stream, |request| self.respond(&peer, request)).await;
            }
        };
        peer.evicted.run_until_cancelled(serve).await;
    }

    /// From here on, no stranger can crowd the connection out.
    fn recognise(&self, peer: &Peer, node: &str) {
        let mut standing = peer.standing.lock();
        if let Standing::Stranger(_) = *standing {
            *standing = Standing::Agent(self.nodes.admit(node.into(), peer.evicted.clone()));
        }
    }

    async fn respond(&self, peer: &Peer, request: Request<Incoming>) -> Reply {
        let outcome = async {
            let bad = |why: String| (StatusCode::BAD_REQUEST, Failure::unavailable(why));
            if request.uri().path() != ROUTE {
                return Err(bad(format!("the only route is {ROUTE}")));
            }
            let node = self
                .agents
                .node_of(peer.address, request.headers())
                .await
                .map_err(|failure| (StatusCode::UNAUTHORIZED, failure))?;
            self.recognise(peer, &node);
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
            crate::support::background::thread("reports")?.spawn(http::listen(address, respond));
        }
        run_dir.point_socket_at(instance)
    }
}

/// ring, as for STS and the API server. rustls's other provider adds post-quantum key exchange, at
/// the price of a C toolchain in every build.
#[expect(deprecated, reason = "see above")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
