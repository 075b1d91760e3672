//! The server's side of an agent's connection.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use hyper::{Request, StatusCode, body::Incoming};
use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::Notify, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{agents::Agents, grants::Grants};
use crate::{
    formats::server::SERVING_ROUTE,
    formats::server::{self as wire, ROUTE},
    gate::Gate,
    model::{Failure, FailureKind, Session},
    support::{
        fair_share::{FairShare, Place},
        http::{self, Reply},
        metrics,
    },
};

/// Its name in a TLS handshake. An agent of 0.2.0 does not offer it, and opens a connection for each request in flight.
pub const HTTP2: &[u8] = b"h2";
/// Room for 5,000 nodes in an upgrade.
const AGENTS_AT_ONCE: usize = 16_000;
/// An agent of 0.2.0 needs four connections, and a node has two agents in an upgrade.
const PER_NODE: usize = 32;
/// On one connection.
const REQUESTS_AT_ONCE: u32 = 32;
/// Connections that have shown no token yet. An address proves nothing: a pod can have its node's.
const STRANGERS_AT_ONCE: usize = 2048;
/// A request is a few names.
const LARGEST_BODY: usize = 16 * 1024;
/// For a handshake, and for a request's body.
const PATIENCE: Duration = Duration::from_secs(5);
/// Longer than agents keep an idle connection, so that we never close one that is about to be used.
const IDLE: Duration = Duration::from_secs(30);

/// Answers agents.
pub struct Endpoint {
    tls: TlsAcceptor,
    agents: Agents,
    grants: Grants,
    gate: Arc<Gate>,
    /// The UID of this replica's pod.
    instance: String,
    strangers: FairShare<IpAddr>,
    nodes: FairShare<String>,
}

/// One connection, and the budget that it counts against.
struct Peer {
    address: IpAddr,
    evicted: CancellationToken,
    standing: Mutex<Standing>,
    /// Signals each request.
    asks: Notify,
}

impl Peer {
    async fn falls_idle(&self) {
        while timeout(IDLE, self.asks.notified()).await.is_ok() {}
    }
}

#[expect(dead_code, reason = "each place is held, not read")]
enum Standing {
    Stranger(Place<IpAddr>),
    Agent(Place<String>),
}

impl Endpoint {
    pub fn new(
        tls: TlsAcceptor,
        agents: Agents,
        grants: Grants,
        gate: Arc<Gate>,
        instance: String,
    ) -> Arc<Self> {
        let strangers = FairShare::new(STRANGERS_AT_ONCE, STRANGERS_AT_ONCE);
        let nodes = FairShare::new(AGENTS_AT_ONCE, PER_NODE);
        Arc::new(Self {
            tls,
            agents,
            grants,
            gate,
            instance,
            strangers,
            nodes,
        })
    }

    /// Serves one connection to its end.
    pub async fn answer(self: Arc<Self>, stream: TcpStream, address: IpAddr) {
        let evicted = CancellationToken::new();
        let place = self.strangers.admit(address, evicted.clone());
        let peer = Arc::new(Peer {
            address,
            evicted,
            standing: Mutex::new(Standing::Stranger(place)),
            asks: Notify::new(),
        });
        tokio::select! {
            () = self.serve(stream, &peer) => {}
            () = peer.evicted.cancelled() => {}
            () = peer.falls_idle() => {}
        }
    }

    async fn serve(self: &Arc<Self>, stream: TcpStream, peer: &Arc<Peer>) {
        let _ = stream.set_nodelay(true);
        // Boxed, here and below, so that a connection holds room only for the step that it is in.
        let Ok(Ok(stream)) = timeout(PATIENCE, Box::pin(self.tls.accept(stream))).await else {
            return;
        };
        let respond = |request| {
            let (endpoint, peer) = (self.clone(), peer.clone());
            peer.asks.notify_one();
            async move { endpoint.respond(&peer, request).await }
        };
        if stream.get_ref().1.alpn_protocol() == Some(HTTP2) {
            Box::pin(http::serve_http2(REQUESTS_AT_ONCE, stream, respond)).await;
        } else {
            Box::pin(http::serve(&http::server(IDLE), stream, respond)).await;
        }
    }

    async fn respond(&self, peer: &Peer, request: Request<Incoming>) -> Reply {
        if request.uri().path() == SERVING_ROUTE {
            return self.serving(peer, request.headers()).await;
        }
        let reply = match self.session(peer, request).await {
            Ok(session) => http::json(
                StatusCode::OK,
                &wire::Session::from(Session::clone(&session)),
            ),
            Err((status, failure)) => {
                debug!(%status, why = failure.message, "gave no session");
                http::json(status, &wire::Failure::from(failure))
            }
        };
        metrics().server_request(reply.status().as_str());
        reply
    }

    /// Only another replica may learn of every pod.
    async fn serving(&self, peer: &Peer, headers: &hyper::HeaderMap) -> Reply {
        if let Err(failure) = self
            .agents
            .check_replica(peer.address, headers, &self.instance)
            .await
        {
            return http::json(StatusCode::UNAUTHORIZED, &wire::Failure::from(failure));
        }
        let mut serving = self
            .gate
            .serving(|pod, _| self.grants.served.has(pod))
            .await;
        // Exemptions are the agents' business.
        serving.pods.retain(|pod| !pod.exempt);
        http::json(StatusCode::OK, &serving)
    }

    async fn session(
        &self,
        peer: &Peer,
        request: Request<Incoming>,
    ) -> Result<Arc<Session>, (StatusCode, Failure)> {
        let bad_request = |why: String| (StatusCode::BAD_REQUEST, Failure::unavailable(why));
        if request.uri().path() != ROUTE {
            return Err(bad_request(format!("the only route is {ROUTE}")));
        }
        let node = self.agents.node_of(peer.address, request.headers()).await;
        let node = node.map_err(|failure| (StatusCode::UNAUTHORIZED, failure))?;
        self.recognise(peer, &node);
        let ask = read(request.into_body()).await;
        let ask =
            ask.map_err(|error| bad_request(format!("the request is not understood: {error:#}")))?;
        self.grants
            .session(&node, &ask.delegation.into())
            .await
            .map_err(|failure| match failure.kind {
                FailureKind::NoRole => (StatusCode::NOT_FOUND, failure),
                FailureKind::Refused | FailureKind::Denied => (StatusCode::FORBIDDEN, failure),
                FailureKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, failure),
            })
    }

    /// From here on, no stranger can crowd the connection out.
    fn recognise(&self, peer: &Peer, node: &str) {
        let mut standing = peer.standing.lock();
        if let Standing::Stranger(_) = *standing {
            *standing = Standing::Agent(self.nodes.admit(node.into(), peer.evicted.clone()));
        }
    }
}

async fn read(body: Incoming) -> Result<wire::Ask> {
    let body = timeout(PATIENCE, http::read(body, LARGEST_BODY))
        .await
        .context("the body is late")??;
    Ok(serde_json::from_slice(&body)?)
}
