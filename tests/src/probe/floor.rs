//! The least that a call can cost: a bare hyper server that repeats the agent's replies.
//!
//! It has the agent's two socket tricks, so that the difference is all in what the agent decides.

#[path = "../../../interceptor/src/ingress/connection.rs"]
mod connection;

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::{SocketAddr, TcpListener, TcpStream},
};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::{HeaderMap, Request, Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use interceptor_tests::client::Reply;
use socket2::SockRef;
use tokio::io::{Interest, unix::AsyncFd};

use self::connection::{Connection, tune_listener};

/// `replies` are by path.
pub fn serve(address: SocketAddr, replies: HashMap<String, Reply>) -> Result<()> {
    let mut prepared = HashMap::new();
    for (path, reply) in replies {
        let headers: HashMap<_, _> = reply.headers.into_iter().collect();
        prepared.insert(
            path,
            (HeaderMap::try_from(&headers)?, Bytes::from(reply.body)),
        );
    }
    let prepared = &*Box::leak(Box::new(prepared));
    let respond = move |request: Request<_>| {
        let (headers, body): (HeaderMap, _) = prepared
            .get(request.uri().path())
            .cloned()
            .unwrap_or_default();
        let mut reply = Response::new(Full::new(body));
        *reply.headers_mut() = headers;
        std::future::ready(Ok::<_, Infallible>(reply))
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?
        .block_on(async {
            let listener = tokio::net::TcpListener::bind(address).await?.into_std()?;
            tune_listener(&SockRef::from(&listener))?;
            #[expect(
                unsafe_code,
                reason = "tokio's own listener registers each socket that it accepts"
            )]
            // SAFETY: the descriptor is owned here, and is only ever lent out.
            let listener = unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }
                .map_err(io::Error::from)?;
            loop {
                let stream = TokioIo::new(Connection::Direct(accept(&listener).await?));
                tokio::spawn(
                    http1::Builder::new()
                        .keep_alive(false)
                        // Otherwise hyper reads again to see a hang-up, and the socket is registered.
                        .half_close(true)
                        .serve_connection(stream, service_fn(respond)),
                );
            }
        })
}

async fn accept(listener: &AsyncFd<TcpListener>) -> io::Result<TcpStream> {
    let accept = |listener: &TcpListener| SockRef::from(listener).accept4(libc::SOCK_NONBLOCK);
    Ok(listener
        .async_io(Interest::READABLE, accept)
        .await?
        .0
        .into())
}
