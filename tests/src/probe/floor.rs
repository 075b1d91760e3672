//! The least that a call can cost: a bare hyper server that repeats the agent's replies.

use std::{collections::HashMap, convert::Infallible, net::SocketAddr};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::{HeaderMap, Request, Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use interceptor_tests::client::Reply;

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
            let listener = tokio::net::TcpListener::bind(address).await?;
            loop {
                let stream = TokioIo::new(listener.accept().await?.0);
                tokio::spawn(
                    http1::Builder::new()
                        .keep_alive(false)
                        .serve_connection(stream, service_fn(respond)),
                );
            }
        })
}
