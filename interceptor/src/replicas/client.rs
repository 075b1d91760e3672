//! The server as a credential source for an agent.

use std::{net::SocketAddr, ops::Range, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{Connections, Trust};
use crate::{
    cluster::Directory,
    formats::server::{self as wire, ROUTE, Replicas},
    model::{Delegation, Failure, FailureKind, Request, Session, Source},
    settings::AgentFlags,
};

/// A fleet's worth of requests in flight adds up at the server.
const REQUESTS_AT_ONCE: usize = 4;
/// Before the next replica is asked too. Longer than a call to STS, and well within an SDK's second.
const HEAD_START: Duration = Duration::from_millis(300);
/// The least time between two readings of the directory.
const READ_GAP: Duration = Duration::from_millis(500);

/// The directory as it was last heard of: from its watch, a reading or the checkpoint.
pub type KnownReplicas = watch::Sender<Replicas>;

/// Asks the replicas that are known, and reads the directory again when none of them answers.
pub struct ServerClient {
    directory: Directory,
    known: KnownReplicas,
    trust: Trust,
    connections: Mutex<Option<Arc<Connections>>>,
    last_read: tokio::sync::Mutex<Option<Instant>>,
    /// The last to answer first. Staying with it also keeps each session in one replica's cache.
    preferred: Mutex<Option<SocketAddr>>,
}

impl ServerClient {
    pub fn new(
        directory: Directory,
        known: KnownReplicas,
        flags: &AgentFlags,
    ) -> Result<Arc<Self>> {
        let trust = Trust {
            token_file: flags.server_token.clone(),
            name: flags
                .server_name
                .clone()
                .try_into()
                .context("reading --server-name")?,
            ca_file: flags.server_ca.clone(),
        };
        Ok(Arc::new(Self {
            directory,
            known,
            trust,
            connections: Mutex::default(),
            last_read: None.into(),
            preferred: Mutex::default(),
        }))
    }

    async fn ask(&self, ask: &Delegation) -> Result<Session, Failure> {
        let began = Instant::now();
        if let Ok(answer) = self.ask_each(ask).await {
            return answer;
        }
        // The watch may be behind, or forbidden.
        self.read_unless_since(began).await.map_err(unavailable)?;
        self.ask_each(ask).await.map_err(unavailable)?
    }

    /// Adds one replica whenever another has failed or is late. The first real answer counts.
    async fn ask_each(&self, ask: &Delegation) -> Result<Result<Session, Failure>> {
        let connections = self.connections()?;
        let body = wire::Ask {
            delegation: ask.clone().into(),
            knows_rules: true,
        };
        let ask_one = async |address| {
            (
                address,
                connections
                    .post::<wire::Session>(address, ROUTE, &body)
                    .await,
            )
        };
        let mut unasked = self.in_order(&connections.replicas).into_iter();
        let mut asked = FuturesUnordered::new();
        let mut outcome = Err(anyhow!(
            "no server is listed as ready: see the pods of its Deployment"
        ));
        loop {
            asked.extend(unasked.next().map(&ask_one));
            let Ok(answered) = timeout(HEAD_START, asked.next()).await else {
                continue;
            };
            match answered {
                None => return outcome,
                Some((_, Err(silence))) => outcome = outcome.or(Err(silence)),
                Some((_, Ok(Err(failure)))) if failure.kind == FailureKind::Unavailable => {
                    outcome = Ok(Err(failure))
                }
                Some((address, Ok(answer))) => {
                    *self.preferred.lock() = Some(address);
                    return Ok(answer.map(Into::into));
                }
            }
        }
    }

    fn in_order(&self, replicas: &Replicas) -> Vec<SocketAddr> {
        let preferred = *self.preferred.lock();
        let mut addresses: Vec<_> = replicas.values().map(|replica| replica.address).collect();
        fastrand::shuffle(&mut addresses);
        addresses.sort_by_key(|&address| Some(address) != preferred);
        addresses
    }

    fn connections(&self) -> Result<Arc<Connections>> {
        let known = self.known.borrow();
        let mut current = self.connections.lock();
        if let Some(connections) = current
            .as_ref()
            .filter(|connections| connections.replicas == *known)
        {
            return Ok(connections.clone());
        }
        let connections = Arc::new(Connections::new(known.clone(), &self.trust)?);
        Ok(current.insert(connections).clone())
    }

    /// Requests that fail together share one reading.
    async fn read_unless_since(&self, moment: Instant) -> Result<()> {
        let mut last_read = self.last_read.lock().await;
        match *last_read {
            Some(at) if at > moment => return Ok(()),
            Some(at) => sleep_until(at + READ_GAP).await,
            None => {}
        }
        *last_read = Some(Instant::now());
        self.known.send_replace(self.directory.replicas().await?);
        // The CA's file may have changed too.
        self.connections.lock().take();
        Ok(())
    }
}

impl Source for ServerClient {
    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        Box::pin(async move {
            match &*request {
                Request::Delegated(ask) => self.ask(ask).await,
                _ => Err(Failure::new(
                    FailureKind::Refused,
                    "only the server may decide",
                )),
            }
        })
    }

    /// The refusal of a pod that does not exist shows that a server has accepted our token.
    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>> {
        Box::pin(async move {
            self.read_unless_since(Instant::now())
                .await
                .map_err(unavailable)?;
            match self.ask(&Delegation::of_no_pod()).await {
                Err(failure) if failure.kind != FailureKind::Refused => Err(failure),
                _ => Ok("the server".into()),
            }
        })
    }

    fn capacity(&self) -> usize {
        REQUESTS_AT_ONCE
    }

    /// Just after the server has renewed it.
    fn renewal(&self) -> Range<f64> {
        0.51..0.57
    }
}

fn unavailable(error: anyhow::Error) -> Failure {
    Failure::unavailable(format!("{error:#}"))
}
