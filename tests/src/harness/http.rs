//! Serves the mocks.

use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use crate::process::RUNTIME;

/// A response whose body is at hand.
pub type Reply = Response<Full<Bytes>>;

/// With no headers.
pub fn reply(status: u16, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or_default();
    reply
}

/// Binds in the calling thread's network namespace, and gives each connection a task.
pub fn listen<F>(
    address: SocketAddr,
    handle: impl Fn(TcpStream) -> F + Send + 'static,
) -> Result<()>
where
    F: Future<Output: Send> + Send + 'static,
{
    let _runtime = RUNTIME.enter();
    let socket = if address.is_ipv4() {
        tokio::net::TcpSocket::new_v4()
    } else {
        tokio::net::TcpSocket::new_v6()
    }?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    let listener = socket.listen(4096)?;
    RUNTIME.spawn(async move {
        loop {
            if let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(handle(stream));
            }
        }
    });
    Ok(())
}

/// `respond` returns `None` to drop the connection, as a service that is down does.
pub async fn serve<F: Future<Output = Option<Reply>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    respond: impl Fn(Request<Bytes>) -> F,
) {
    let service = service_fn(|request: Request<Incoming>| async {
        let (head, body) = request.into_parts();
        let body = body
            .collect()
            .await
            .map(|body| body.to_bytes())
            .unwrap_or_default();
        respond(Request::from_parts(head, body)).await.ok_or("down")
    });
    let _ = http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// `None` if it is missing, or is no text.
pub fn header<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}
