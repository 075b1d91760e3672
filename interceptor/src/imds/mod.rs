//! The metadata service as pods see it. It only speaks the protocol, and asks the broker for the rest.
//!
//! May use: aws, broker, compat, identity, policy, settings.

mod admission;
mod documents;
mod exchange;
mod explain;
mod head;
mod imdsv2;
mod proxy;
mod role;
#[cfg(test)]
mod tests;
mod token;

use std::{sync::Arc, time::Duration};

use hyper::{
    Request,
    header::{HeaderValue, SERVER},
    server::conn::http1,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, join},
    time::{Instant, timeout},
};
use tokio_util::task::TaskTracker;
use tracing::debug;

use self::exchange::Exchange;
pub use self::{
    admission::{Admission, Habits},
    exchange::REASON_HEADER,
    token::{Token, Tokens},
};
use crate::{
    aws::MetadataService,
    broker::{Broker, Visit},
    compat::Dialect,
    formats::{Call, Route},
    identity::Caller,
    policy::MetadataPath,
    settings::{AgentFlags, RoleListing},
    support::{
        clock,
        http::{self, Reply},
        metrics,
    },
};

/// The time that a client has to send its request.
const SLOW_REQUEST: Duration = Duration::from_secs(5);
/// The life of a connection, however slowly its client reads.
const SLOW_CONNECTION: Duration = Duration::from_secs(20);

/// Answers the connections of every ingress.
pub struct Imds {
    broker: Arc<Broker>,
    metadata: Arc<MetadataService>,
    tokens: Tokens,
    admission: Arc<Admission>,
    pod_explain: bool,
    /// Accept the real service's tokens, which the previous tool handed out, on trust if need be.
    foreign_tokens: bool,
    /// Hand out the real service's tokens, which still work if the node returns to the previous tool.
    relay_tokens: bool,
    role_listing: RoleListing,
    dialect: Dialect,
    server: http1::Builder,
    connections: TaskTracker,
}

impl Imds {
    /// It answers nobody until an ingress is given it.
    pub fn new(
        flags: &AgentFlags,
        broker: Arc<Broker>,
        metadata: Arc<MetadataService>,
        tokens: Tokens,
        admission: Arc<Admission>,
    ) -> Arc<Self> {
        let mut server = http1::Builder::new();
        // One request a connection, like the real service. No client then holds a connection that a
        // departing agent would have to close under it.
        server
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(http::HEADER_BYTES)
            .title_case_headers(true);
        let is_migrating = flags.takeover_label.is_some();
        Arc::new(Self {
            broker,
            metadata,
            tokens,
            admission,
            pod_explain: flags.imds.pod_explain,
            foreign_tokens: flags.imds.foreign_tokens || is_migrating,
            relay_tokens: is_migrating,
            role_listing: flags.imds.role_listing,
            dialect: flags.common.dialect,
            server,
            connections: TaskTracker::new(),
        })
    }

    /// Takes over one connection, without waiting.
    pub fn answer<Stream>(self: &Arc<Self>, stream: Stream, caller: Arc<Caller>)
    where
        Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (imds, visit) = (self.clone(), self.broker.visit(caller));
        self.connections.spawn(async move {
            let serve = visit.while_welcome(imds.serve(&visit, stream));
            let _ = timeout(SLOW_CONNECTION, serve).await;
        });
    }

    async fn serve(&self, visit: &Visit, mut stream: impl AsyncRead + AsyncWrite + Unpin) {
        let mut note_size = visit.size_watcher();
        let Ok(Ok(head)) = timeout(SLOW_REQUEST, head::read(&mut stream, &mut note_size)).await
        else {
            return;
        };
        // hyper reads only the head, since no route wants a body, and writes to the socket.
        let stream = join(head.as_slice(), stream);
        // Boxed, so that a client that is slow holds no room for its answer.
        Box::pin(http::serve(&self.server, stream, |request| {
            self.respond(visit, request)
        }))
        .await;
    }

    /// Waits for the calls in progress.
    pub async fn drain(&self) {
        self.connections.close();
        self.connections.wait().await;
    }

    async fn respond<B>(&self, visit: &Visit, request: Request<B>) -> Reply {
        let began = Instant::now();
        let (request, _body) = request.into_parts();
        let path = MetadataPath::parse(request.uri.path());
        let exchange = Exchange::new(self, visit, &request, path.as_ref());
        let (outcome, mut reply, denial) = match exchange.run().await {
            Ok(answer) => (answer.outcome, answer.reply, None),
            Err(denial) => (denial.outcome(), exchange.reject(&denial), Some(denial)),
        };
        reply
            .headers_mut()
            .insert(SERVER, HeaderValue::from_static("EC2ws"));

        let route = exchange.route;
        let imdsv2 = exchange.is_imdsv2();
        metrics().call(
            route,
            outcome,
            imdsv2,
            &request.method,
            reply.status(),
            began.elapsed(),
        );
        let status = reply.status().as_u16();
        let reason = denial.as_ref().map(|denial| denial.finding.detail.clone());
        debug!(pod_uid = visit.caller.uid(), %route, %outcome, status, reason, "answered");
        // Asking why must not change the answer.
        if route == Route::Explain {
            return reply;
        }
        let call = Call {
            time: clock::now(),
            cgroup: visit.caller.cgroup,
            route,
            outcome,
            status,
            imdsv2,
            reason,
        };
        visit.record(call, denial.filter(|_| exchange.asks_for_something()));
        reply
    }
}
