//! Stands between pods and the API server. The kubelet and the harness go around it.

use std::{
    future::{pending, ready},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{io, net::TcpStream, sync::Notify};
use tokio_rustls::TlsAcceptor;

use super::{NODE_IP, control_plane::PORT};
use crate::http;

/// How the API server seems to fail.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Every request gets this status.
    Answer(u16),
    /// Every request gets 429, and is told to wait this many seconds.
    Busy(u64),
    Hang,
    Down,
}

/// It forwards, until it is told otherwise.
pub struct FaultProxy {
    tls: TlsAcceptor,
    fault: Mutex<Option<Fault>>,
    cut: Notify,
    silence: Notify,
    connections: AtomicUsize,
    /// Each new connection waits this long before it is forwarded.
    pub delay: Mutex<Duration>,
}

impl FaultProxy {
    /// With `tls`, it can answer in the API server's name.
    pub(super) fn start(address: SocketAddr, tls: TlsAcceptor) -> Result<Arc<Self>> {
        let (cut, silence) = Default::default();
        let proxy = Arc::new(Self {
            tls,
            fault: None.into(),
            cut,
            silence,
            connections: 0.into(),
            delay: Mutex::default(),
        });
        let serving = proxy.clone();
        http::listen(address, move |stream| serving.clone().serve(stream))?;
        Ok(proxy)
    }

    /// Closes every connection, and treats new ones this way.
    pub fn set(&self, fault: Option<Fault>) {
        *self.fault.lock() = fault;
        self.cut.notify_waiters();
    }

    /// Open connections stay open and acknowledged, and carry nothing more. New ones work.
    pub fn silence(&self) {
        self.silence.notify_waiters();
    }

    /// How many it has accepted so far.
    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    async fn serve(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        self.connections.fetch_add(1, Relaxed);
        let cut = self.cut.notified();
        let fault = *self.fault.lock();
        let handle = async {
            match fault {
                None => self.forward(stream).await?,
                Some(Fault::Down) => {}
                Some(Fault::Hang) => {
                    http::serve(self.tls.accept(stream).await?, |_| pending()).await
                }
                Some(Fault::Busy(seconds)) => {
                    let mut reply = http::reply(429, "Too many requests, please try again later.");
                    reply.headers_mut().insert("retry-after", seconds.into());
                    http::serve(self.tls.accept(stream).await?, |_| {
                        ready(Some(reply.clone()))
                    })
                    .await;
                }
                Some(Fault::Answer(code)) => {
                    let status = json!({"kind": "Status", "status": "Failure", "code": code, "message": "a botched upgrade"});
                    http::serve(self.tls.accept(stream).await?, |_| {
                        ready(Some(http::reply(code, status.to_string())))
                    })
                    .await;
                }
            }
            Ok(())
        };
        tokio::select! {
            outcome = handle => outcome,
            () = cut => Ok(()),
        }
    }

    async fn forward(&self, mut client: TcpStream) -> Result<()> {
        let silence = self.silence.notified();
        let delay = *self.delay.lock();
        tokio::time::sleep(delay).await;
        let mut server = TcpStream::connect((NODE_IP, PORT)).await?;
        server.set_nodelay(true)?;
        tokio::select! {
            copied = io::copy_bidirectional(&mut client, &mut server) => copied.map(drop)?,
            () = silence => io::copy(&mut client, &mut io::sink()).await.map(drop)?,
        }
        Ok(())
    }
}
