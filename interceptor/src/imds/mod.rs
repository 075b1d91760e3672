//! The metadata service as pods see it.

mod documents;
mod exchange;
mod role;
#[cfg(test)]
mod tests;
mod token;

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use hyper::{
    Request,
    header::{HeaderValue, SERVER},
    server::conn::http1,
};
use parking_lot::Mutex;
use tokio::{sync::broadcast, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, warn};

use self::exchange::Exchange;
pub use self::token::{Token, Tokens};
use crate::{
    aws::MetadataService,
    broker::{Call, CallHistory, PodResolver, Visitor, limits::UpstreamBudget},
    cluster::Events,
    compat::Dialect,
    identity::{Caller, PodCgroup},
    ingress::{Connection, Responder},
    model::Outcome,
    policy::{AllowList, MetadataPath},
    support::{clock, fair_share::FairShare, http, http::Reply, metrics},
};

pub const TOKEN_HEADER: &str = "x-aws-ec2-metadata-token";
pub const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";

/// For all pods together. A slow one costs about 20 KiB.
const CONNECTIONS: usize = 1024;

/// The time that a client has to send its request.
const SLOW_REQUEST: Duration = Duration::from_secs(5);
/// The life of a connection, however slowly its client reads.
const SLOW_CONNECTION: Duration = Duration::from_secs(20);

pub struct ImdsSettings {
    pub allow_list: AllowList,
    pub require_imdsv2: bool,
    /// Take the real service's tokens on trust, as the previous tool did.
    pub foreign_tokens: bool,
    /// Hand out the real service's tokens, which still work if the node returns to the previous tool.
    pub relay_tokens: bool,
    pub listing: Listing,
    pub requests_per_second: NonZeroU32,
    pub dialect: Dialect,
}

/// What `security-credentials/` calls the pod's role.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Listing {
    /// Its name, without a path
    Name,
    /// Its ARN without the base ARN
    Relative,
    /// The pod's annotation
    Annotation,
}

pub struct Imds {
    settings: ImdsSettings,
    resolver: Arc<PodResolver>,
    pub upstream: Arc<MetadataService>,
    tokens: Tokens,
    events: Events,
    /// By pod UID. Callers outside pods share the empty one.
    visitors: Mutex<HashMap<String, Arc<Visitor>>>,
    tail: broadcast::Sender<(Arc<Caller>, Call)>,
    server: http1::Builder,
    connections: TaskTracker,
    /// By the serial number of each visitor.
    places: FairShare<u64>,
    upstream_budget: UpstreamBudget,
}

impl Imds {
    pub fn new(
        settings: ImdsSettings,
        resolver: Arc<PodResolver>,
        upstream: Arc<MetadataService>,
        tokens: Tokens,
        events: Events,
    ) -> Self {
        let mut server = http::server(SLOW_REQUEST);
        // One request a connection, like the real service. No client then holds a connection that a
        // departing agent would have to close under it.
        server.keep_alive(false).half_close(true).title_case_headers(true);
        let (visitors, tail, connections) =
            (Mutex::default(), broadcast::Sender::new(256), TaskTracker::new());
        Self {
            settings,
            resolver,
            upstream,
            tokens,
            events,
            visitors,
            tail,
            server,
            connections,
            places: FairShare::new(CONNECTIONS, CONNECTIONS),
            upstream_budget: Default::default(),
        }
    }

    pub fn history(&self, uid: &str) -> Option<CallHistory> {
        self.visitors.lock().get(uid).map(|visitor| visitor.history.lock().clone())
    }

    /// Forgets the visitors whose cgroups are gone.
    pub fn retain_visitors(&self, exists: impl Fn(&str) -> bool) {
        self.visitors.lock().retain(|uid, _| uid.is_empty() || exists(uid));
    }

    pub fn tail(&self) -> broadcast::Receiver<(Arc<Caller>, Call)> {
        self.tail.subscribe()
    }

    /// Waits for the calls in progress.
    pub async fn drain(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    fn visitor(&self, uid: &str) -> Arc<Visitor> {
        let mut visitors = self.visitors.lock();
        visitors.get(uid).cloned().unwrap_or_else(|| {
            let visitor = Arc::new(Visitor::new(self.settings.requests_per_second));
            visitors.insert(uid.into(), visitor.clone());
            visitor
        })
    }

    async fn respond<B>(&self, caller: &Arc<Caller>, visitor: &Visitor, request: Request<B>) -> Reply {
        let (began, (request, _)) = (Instant::now(), request.into_parts());
        let path = MetadataPath::parse(request.uri.path());
        let exchange = Exchange::new(self, caller, visitor, &request, path.as_ref());
        let (outcome, mut reply, reason) = match exchange.run().await {
            Ok((outcome, reply)) => (outcome, reply, None),
            Err(denial) => (denial.outcome, exchange.deny(&denial), Some(denial.reason)),
        };
        reply.headers_mut().insert(SERVER, HeaderValue::from_static("EC2ws"));

        let (route, imdsv2, status) = (exchange.route, exchange.is_imdsv2(), reply.status());
        metrics().call(route, outcome, imdsv2, &request.method, status, began.elapsed());
        debug!(pod_uid = caller.uid(), %route, %outcome, status = status.as_u16(), reason, "answered");
        let call = Call {
            time: clock::now(),
            cgroup: caller.cgroup,
            route,
            outcome,
            status: status.as_u16(),
            imdsv2,
            reason,
        };
        if let Some(pod) = &caller.pod {
            self.warn(pod, visitor, outcome, call.reason.as_deref().unwrap_or_default());
        }
        if self.tail.receiver_count() > 0 {
            let _ = self.tail.send((caller.clone(), call.clone()));
        }
        visitor.history.lock().record(call);
        reply
    }

    /// Tells the log and the pod's Events, unless they have just been told.
    fn warn(&self, cgroup: &PodCgroup, visitor: &Visitor, outcome: Outcome, why: &str) {
        let reason = match outcome {
            Outcome::Refused | Outcome::Limited => self.settings.dialect.reasons().refused,
            Outcome::StsDenied | Outcome::Unavailable | Outcome::UnknownCaller => {
                self.settings.dialect.reasons().no_credentials
            }
            _ => return,
        };
        if visitor.history.lock().may_warn(outcome) {
            let entry = self.resolver.find(cgroup);
            warn!(pod = entry.as_ref().map(|it| it.pod.title()), pod_uid = cgroup.uid, %outcome, why, "a call failed");
            entry.inspect(|entry| self.events.warn(&entry.pod, reason, why));
        }
    }
}

impl Responder for Imds {
    fn answer(self: Arc<Self>, stream: Connection, caller: Arc<Caller>) {
        let visitor = self.visitor(caller.uid());
        let evicted = CancellationToken::new();
        let place = self.places.admit(visitor.serial, evicted.clone());
        self.connections.clone().spawn(async move {
            let serve = http::serve(&self.server, stream, |request| self.respond(&caller, &visitor, request));
            if let Ok(None) = tokio::time::timeout(SLOW_CONNECTION, evicted.run_until_cancelled(serve)).await
            {
                metrics().dropped_connection();
            }
            drop(place);
        });
    }

    fn expects(&self, pod: &PodCgroup) -> bool {
        let entry = self.resolver.find(pod).filter(|entry| !entry.pod.host_network);
        entry.is_some_and(|entry| {
            entry.assignments().any(|(_, assignment)| assignment.leased().is_some_and(|it| !it.has_no_role()))
        })
    }

    fn cannot_listen(&self, pod: &PodCgroup, why: String) {
        let visitor = self.visitor(&pod.uid);
        self.warn(pod, &visitor, Outcome::Unavailable, &why);
        visitor.history.lock().cannot_listen = Some(why);
    }
}
