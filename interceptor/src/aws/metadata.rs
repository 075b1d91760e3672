//! The real metadata service, behind a cache: it allows a whole instance only 1024 packets a second.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::{Method, Request, Response, StatusCode, header::HeaderValue};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};

use super::MadeUpInstance;
use crate::{
    model::Base,
    policy::{ROLES, is_lasting},
    support::http,
};

/// The service is on the same host, and answers in milliseconds or not at all.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The patience for a fact that is remembered, while pods or an operator may be waiting.
pub const REDISCOVERY: Duration = Duration::from_millis(100);
/// A spot interruption gives two minutes' notice, so changing items are kept only briefly.
const FRESH: Duration = Duration::from_secs(1);
/// Far above user-data's 16 KiB, the largest item.
const LARGEST_BODY: usize = 256 * 1024;
/// Real tokens have about 56 characters.
const LONGEST_TOKEN: usize = 512;
/// A token that has expired passes for this much longer.
const VERDICT_LIFE: Duration = Duration::from_secs(60);
/// More than a node has pods.
const MOST_VERDICTS: usize = 512;
/// EC2's limit.
pub const LONGEST_TOKEN_LIFE: Duration = Duration::from_secs(21600);

/// Off EC2, the one fact that is worth remembering. No path is spelt so.
const ACCOUNT: &str = "account";

/// Carries an IMDSv2 token.
pub const TOKEN_HEADER: &str = "x-aws-ec2-metadata-token";
/// Asks for a token's life in seconds, and states it.
pub const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";

/// What came of asking for a path.
#[derive(Clone)]
pub enum Reading {
    Answered(StatusCode, Bytes),
    /// Everyone who shared the request gets the error.
    Failed(Arc<anyhow::Error>),
    /// The answer is not at hand, and the caller may ask no more.
    Limited,
}

/// One request that many callers share, and when it ended.
type SharedReading = Arc<OnceCell<(Reading, Instant)>>;

/// The one client of the real service, which all pods share.
pub struct MetadataService {
    pub endpoint: String,
    /// Off EC2 it answers, and nothing is dialled.
    made_up: Option<MadeUpInstance>,
    client: Client<HttpConnector, Empty<Bytes>>,
    token: Mutex<Option<(HeaderValue, Instant)>>,
    renewing_token: tokio::sync::Mutex<()>,
    lasting: Mutex<BTreeMap<String, String>>,
    recent: Mutex<HashMap<String, SharedReading>>,
    /// Whether the service accepted each token that a pod presented, and when it said so.
    verdicts: Mutex<HashMap<HeaderValue, (bool, Instant)>>,
}

impl MetadataService {
    /// `known` holds what [`Self::known`] returned in an earlier process.
    pub fn new(endpoint: String, known: BTreeMap<String, String>) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build_http();
        Self {
            endpoint,
            made_up: None,
            client,
            token: None.into(),
            renewing_token: ().into(),
            lasting: Mutex::new(known),
            recent: Mutex::default(),
            verdicts: Mutex::default(),
        }
    }

    /// The same for a node that is not on EC2.
    pub fn made_up(instance: MadeUpInstance, mut known: BTreeMap<String, String>) -> Self {
        known.retain(|key, _| key == ACCOUNT);
        Self {
            made_up: Some(instance),
            ..Self::new(String::new(), known)
        }
    }

    /// Whether the node is not on EC2.
    pub fn is_made_up(&self) -> bool {
        self.made_up.is_some()
    }

    /// The facts that will not change.
    pub fn known(&self) -> BTreeMap<String, String> {
        let mut known = self.lasting.lock().clone();
        known.retain(|key, _| !self.is_made_up() || key == ACCOUNT);
        known
    }

    /// Puts a made-up instance in the account that `ask` finds. The last answer stands in if none comes within `patience`.
    pub async fn learn_account(
        &self,
        ask: impl Future<Output = Result<Base>>,
        patience: Duration,
    ) -> Result<()> {
        let Some(instance) = &self.made_up else {
            return Ok(());
        };
        let remembered = self
            .lasting
            .lock()
            .get(ACCOUNT)
            .and_then(|text| text.parse().ok());
        let account: Base = match remembered {
            Some(remembered) => timeout(patience, ask)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or(remembered),
            None => ask.await?,
        };
        // What was read of the instance may name another account.
        *self.lasting.lock() = [(ACCOUNT.into(), account.as_str().into())].into();
        *instance.account.lock() = Some(account);
        Ok(())
    }

    /// The account of a made-up instance.
    pub fn account(&self) -> Option<Base> {
        self.made_up.as_ref()?.account.lock().clone()
    }

    /// A fact that the agent itself needs, and that never changes.
    pub async fn fact(&self, item: &str) -> Result<String> {
        let path = format!("/latest/{item}");
        let remembered = self.lasting.lock().get(&path).cloned();
        match remembered {
            Some(fact) => Ok(fact),
            None => self.ask_for_fact(path).await,
        }
    }

    /// A fact that can change while the instance runs. The last answer stands in if none comes within `patience`.
    pub async fn rediscover(&self, item: &str, patience: Duration) -> Result<String> {
        let path = format!("/latest/{item}");
        let remembered = self.lasting.lock().get(&path).cloned();
        let Some(remembered) = remembered else {
            return self.ask_for_fact(path).await;
        };
        let fact = timeout(patience, self.ask_for_fact(path)).await;
        Ok(fact.ok().and_then(Result::ok).unwrap_or(remembered))
    }

    /// The name of the node's own role. It is empty while the instance has no profile.
    pub async fn nodes_role(&self, patience: Duration) -> Result<String> {
        let listing = self.rediscover(&format!("{ROLES}/"), patience).await?;
        Ok(listing.trim().into())
    }

    async fn ask_for_fact(&self, path: String) -> Result<String> {
        let reply = self.as_agent(Method::GET, &path).await?;
        let fact = match reply.status() {
            status if status.is_success() => String::from_utf8(reply.into_body().into())?,
            // The profile was removed. That is an answer, so the former role must not stand in.
            StatusCode::NOT_FOUND if path == format!("/latest/{ROLES}/") => String::new(),
            status => bail!("the metadata service answered {status} for {path}"),
        };
        self.lasting.lock().insert(path, fact.clone());
        Ok(fact)
    }

    /// From the cache, or else from the real service if the caller `may_ask`.
    pub async fn get(&self, path: &str, may_ask: impl FnOnce() -> bool) -> Reading {
        if let Some(fact) = self.lasting.lock().get(path) {
            return Reading::Answered(StatusCode::OK, fact.clone().into());
        }
        let is_current = |shared: &SharedReading| match shared.get() {
            Some((_, ended)) => ended.elapsed() < FRESH,
            None => Arc::strong_count(shared) > 1,
        };
        let shared = {
            let mut recent = self.recent.lock();
            recent.retain(|_, shared| is_current(shared));
            if !recent.contains_key(path) && !may_ask() {
                return Reading::Limited;
            }
            recent.entry(path.into()).or_default().clone()
        };
        let (reading, _) = shared
            .get_or_init(async || (self.read(path).await, Instant::now()))
            .await;
        reading.clone()
    }

    async fn read(&self, path: &str) -> Reading {
        let reply = match self.as_agent(Method::GET, path).await {
            Ok(reply) => reply,
            Err(error) => return Reading::Failed(error.into()),
        };
        if reply.status() == StatusCode::OK && is_lasting(path) {
            self.lasting
                .lock()
                .insert(path.into(), String::from_utf8_lossy(reply.body()).into());
        }
        Reading::Answered(reply.status(), reply.into_body())
    }

    /// Whether the service accepts a token. `None` if it does not say, or the caller may not ask.
    pub async fn accepts(
        &self,
        token: &HeaderValue,
        may_ask: impl FnOnce() -> bool,
    ) -> Option<bool> {
        if token.len() > LONGEST_TOKEN {
            return Some(false);
        }
        let known = self.verdicts.lock().get(token).copied();
        if let Some((verdict, _)) = known.filter(|(_, at)| at.elapsed() < VERDICT_LIFE) {
            return Some(verdict);
        }
        may_ask().then_some(())?;
        // A copy, since the original keeps the whole request's buffer alive.
        let token = HeaderValue::from_bytes(token.as_bytes()).ok()?;
        let reply = self
            .send(
                Method::GET,
                "/latest/meta-data/instance-id",
                Some((TOKEN_HEADER, token.clone())),
            )
            .await
            .ok()?;
        let verdict = reply.status() != StatusCode::UNAUTHORIZED;
        let mut verdicts = self.verdicts.lock();
        if verdicts.len() >= MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(token, (verdict, Instant::now()));
        Some(verdict)
    }

    /// Asks the real service, with the agent's own token.
    pub async fn as_agent(&self, method: Method, path: &str) -> Result<Response<Bytes>> {
        let send = async || {
            // Without a token, IMDSv1 may still work.
            let _ = timeout(TIMEOUT, self.renew_token(LONGEST_TOKEN_LIFE / 2, || true)).await;
            self.send(
                method.clone(),
                path,
                self.token().map(|(token, _)| (TOKEN_HEADER, token)),
            )
            .await
        };
        let reply = send().await?;
        if reply.status() != StatusCode::UNAUTHORIZED {
            return Ok(reply);
        }
        self.token.lock().take();
        send().await
    }

    /// A real token and its remaining life. All pods share it, so that none goes without when many ask.
    pub async fn shared_token(
        &self,
        patience: Duration,
        may_ask: impl FnOnce() -> bool,
    ) -> Option<(HeaderValue, Duration)> {
        let _ = timeout(patience, self.renew_token(FRESH, may_ask)).await;
        self.token()
    }

    fn token(&self) -> Option<(HeaderValue, Duration)> {
        let (token, asked) = self.token.lock().clone()?;
        Some((token, LONGEST_TOKEN_LIFE.checked_sub(asked.elapsed())?))
    }

    /// A failure leaves the last token in place.
    async fn renew_token(&self, oldest: Duration, may_ask: impl FnOnce() -> bool) {
        let _turn = self.renewing_token.lock().await;
        let is_due = self
            .token()
            .is_none_or(|(_, left)| left < LONGEST_TOKEN_LIFE - oldest);
        if !is_due || !may_ask() {
            return;
        }
        let asked = Instant::now();
        let life = (TTL_HEADER, LONGEST_TOKEN_LIFE.as_secs().into());
        if let Ok(reply) = self
            .send(Method::PUT, "/latest/api/token", Some(life))
            .await
            && reply.status().is_success()
            && let Ok(token) = HeaderValue::from_maybe_shared(reply.into_body())
        {
            *self.token.lock() = Some((token, asked));
        }
    }

    /// One request, with no token but `header`, and not from the cache.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        header: Option<(&str, HeaderValue)>,
    ) -> Result<Response<Bytes>> {
        if let Some(instance) = &self.made_up {
            let has_token = header.is_some_and(|(name, _)| name == TOKEN_HEADER);
            return Ok(instance.answer(&method, path, has_token));
        }
        let mut request = Request::builder().uri(format!("{}{path}", self.endpoint));
        if method == Method::PUT {
            request = request.header(hyper::header::CONTENT_LENGTH, 0);
        }
        let request = header
            .into_iter()
            .fold(request.method(method), |request, (name, value)| {
                request.header(name, value)
            });
        let exchange = async {
            let (head, body) = self
                .client
                .request(request.body(Empty::new())?)
                .await?
                .into_parts();
            anyhow::Ok(Response::from_parts(
                head,
                http::read(body, LARGEST_BODY).await?,
            ))
        };
        let outcome = timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("no answer in {TIMEOUT:?}")));
        outcome.with_context(|| format!("cannot reach the metadata service at {}", self.endpoint))
    }
}
