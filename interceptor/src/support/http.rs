//! What the three HTTP servers and the two clients share.

use std::{
    convert::Infallible,
    error::Error,
    future::ready,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
};
use tokio_util::sync::CancellationToken;

use super::fair_share::FairShare;

/// A response whose body is at hand.
pub type Reply = Response<Full<Bytes>>;

/// The most that a request's line and headers may take.
pub const HEADER_BYTES: usize = 16 * 1024;
/// Of one connection's bodies. It is the least that HTTP/2 has.
const UNREAD_BYTES: u32 = 65_535;
/// Real scrapes and health checks are a handful, and each ends within milliseconds.
const SCRAPERS_AT_ONCE: usize = 64;
/// Prometheus's own default.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(10);
/// Linux's default limit.
const BACKLOG: u32 = 4096;
/// For a port or a descriptor that may be free in a moment.
const RETRY: Duration = Duration::from_millis(100);

/// As `text/plain`.
pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

/// As `application/json`.
pub fn json(status: StatusCode, body: &impl serde::Serialize) -> Reply {
    let mut reply = text(status, serde_json::to_vec(body).unwrap_or_default());
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

/// Settings for a server whose clients have `patience` to send each request's headers.
pub fn server(patience: Duration) -> http1::Builder {
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(HEADER_BYTES);
    server
}

/// Answers the requests of one connection. A client that breaks it is no error of ours.
pub async fn serve<F: Future<Output = Reply>>(
    server: &http1::Builder,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    respond: impl Fn(Request<Incoming>) -> F,
) {
    let service = service_fn(|request| respond(request).map(Ok::<_, Infallible>));
    if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
        tracing::trace!(%error, "a connection ended early");
    }
}

/// The same by HTTP/2, with up to `at_once` requests in flight.
pub async fn serve_http2<F: Future<Output = Reply> + Send + 'static>(
    at_once: u32,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    respond: impl Fn(Request<Incoming>) -> F,
) {
    let mut server = http2::Builder::new(TokioExecutor::new());
    server
        .max_concurrent_streams(at_once)
        .max_header_list_size(HEADER_BYTES as u32)
        .initial_connection_window_size(UNREAD_BYTES);
    let service = service_fn(|request| respond(request).map(Ok::<_, Infallible>));
    if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
        tracing::trace!(%error, "a connection ended early");
    }
}

/// Fails past `limit` bytes.
pub async fn read(body: Incoming, limit: usize) -> anyhow::Result<Bytes> {
    Ok(Limited::new(body, limit)
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)?
        .to_bytes())
}

/// An error with its causes on one line, less those that a wrapper has already repeated.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in
        std::iter::successors(error.source(), |&error| error.source()).map(ToString::to_string)
    {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// Answers plain HTTP at `address`. While another process has the port, it waits for it.
pub async fn listen(
    address: SocketAddr,
    respond: impl Fn(&str) -> Reply + Clone + Send + Sync + 'static,
) {
    let mut attempt = bind(address);
    if let Err(error) = &attempt {
        tracing::warn!(%address, %error, "waiting for this port");
    }
    let listener = loop {
        match attempt {
            Ok(listener) => break listener,
            Err(_) => tokio::time::sleep(RETRY).await,
        }
        attempt = bind(address);
    };
    let connections = FairShare::new(SCRAPERS_AT_ONCE, SCRAPERS_AT_ONCE);
    accept(listener, move |stream, peer| {
        let respond = respond.clone();
        let evicted = CancellationToken::new();
        let place = connections.admit(peer, evicted.clone());
        async move {
            let mut server = server(SCRAPE_PATIENCE / 2);
            let serve = serve(server.keep_alive(false), stream, |request| {
                ready(respond(request.uri().path()))
            });
            let _ = tokio::time::timeout(SCRAPE_PATIENCE, evicted.run_until_cancelled(serve)).await;
            drop(place);
        }
    })
    .await;
}

/// `[::]` means every address, with or without IPv6.
pub fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let bind = |address: SocketAddr| {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind(address).or_else(|error| {
        match address.ip().is_unspecified() && error.kind() != ErrorKind::AddrInUse {
            true => bind((Ipv4Addr::UNSPECIFIED, address.port()).into()),
            false => Err(error),
        }
    })
}

/// Gives each connection a task. `handle` is told the peer's address, and must bound their number.
pub async fn accept<F>(listener: TcpListener, handle: impl Fn(TcpStream, IpAddr) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => drop(tokio::spawn(handle(stream, peer.ip()))),
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(RETRY).await,
        }
        // A request that has arrived is answered before later connections can crowd it out.
        tokio::task::yield_now().await;
    }
}
