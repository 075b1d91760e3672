//! The real metadata service, behind a cache: it allows a whole instance only 1024 packets a second.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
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

use crate::{
    imds::{TOKEN_HEADER, TTL_HEADER},
    policy::is_lasting,
    support::http,
};

const TIMEOUT: Duration = Duration::from_secs(2);
/// A spot interruption gives two minutes' notice, so changing items are kept only briefly.
const FRESH: Duration = Duration::from_secs(1);
const LARGEST_BODY: usize = 256 * 1024;
const TOKEN_LIFE: Duration = Duration::from_secs(21600);

/// An error is kept as text, so that everyone who shares the request gets it.
pub type Answer = Result<(StatusCode, Bytes), String>;
type SharedAnswer = Arc<OnceCell<(Answer, Instant)>>;

pub struct MetadataService {
    pub endpoint: String,
    client: Client<HttpConnector, Empty<Bytes>>,
    token: Mutex<Option<(HeaderValue, Instant)>>,
    renewing_token: tokio::sync::Mutex<()>,
    lasting: Mutex<BTreeMap<String, String>>,
    recent: Mutex<HashMap<String, SharedAnswer>>,
}

impl MetadataService {
    /// `known` holds what [`Self::known`] returned in an earlier process.
    pub fn new(endpoint: String, known: BTreeMap<String, String>) -> Self {
        let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build_http();
        Self {
            endpoint,
            client,
            token: None.into(),
            renewing_token: ().into(),
            lasting: Mutex::new(known),
            recent: Mutex::default(),
        }
    }

    /// The facts that will not change.
    pub fn known(&self) -> BTreeMap<String, String> {
        self.lasting.lock().clone()
    }

    /// A fact that the agent itself needs, and remembers.
    pub async fn fact(&self, item: &str) -> Result<String> {
        let path = format!("/latest/{item}");
        let (status, body) =
            self.get(&path, || true).await.context("unreachable")?.map_err(anyhow::Error::msg)?;
        ensure!(status.is_success(), "the metadata service answered {status} for {item}");
        let fact = String::from_utf8(body.into())?;
        self.lasting.lock().insert(path, fact.clone());
        Ok(fact)
    }

    /// Returns `None` if the answer is not at hand and the caller `may_ask` no more.
    pub async fn get(&self, path: &str, may_ask: impl FnOnce() -> bool) -> Option<Answer> {
        if let Some(fact) = self.lasting.lock().get(path) {
            return Some(Ok((StatusCode::OK, fact.clone().into())));
        }
        let shared = {
            let mut recent = self.recent.lock();
            recent.retain(|_, it| it.get().map_or(Arc::strong_count(it) > 1, |(_, at)| at.elapsed() < FRESH));
            if !recent.contains_key(path) && !may_ask() {
                return None;
            }
            recent.entry(path.into()).or_default().clone()
        };
        let ask = async || {
            let answer =
                self.as_agent(Method::GET, path).await.map(|reply| (reply.status(), reply.into_body()));
            if let Ok((StatusCode::OK, body)) = &answer
                && is_lasting(path)
            {
                self.lasting.lock().insert(path.into(), String::from_utf8_lossy(body).into());
            }
            (answer.map_err(|error| format!("{error:#}")), Instant::now())
        };
        Some(shared.get_or_init(ask).await.0.clone())
    }

    /// With the agent's own token.
    pub async fn as_agent(&self, method: Method, path: &str) -> Result<Response<Bytes>> {
        let send = async || {
            // Without a token, IMDSv1 may still work.
            let _ = timeout(TIMEOUT, self.renew_token(TOKEN_LIFE / 2, || true)).await;
            self.send(method.clone(), path, self.token().map(|(token, _)| (TOKEN_HEADER, token))).await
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
        Some((token, TOKEN_LIFE.checked_sub(asked.elapsed())?))
    }

    /// A failure leaves the last token in place.
    async fn renew_token(&self, oldest: Duration, may_ask: impl FnOnce() -> bool) -> Option<()> {
        let _turn = self.renewing_token.lock().await;
        if self.token().is_none_or(|(_, left)| left < TOKEN_LIFE - oldest) && may_ask() {
            let (asked, life) = (Instant::now(), (TTL_HEADER, TOKEN_LIFE.as_secs().into()));
            let reply = self.send(Method::PUT, "/latest/api/token", Some(life)).await;
            let granted = reply.ok().filter(|reply| reply.status().is_success())?;
            *self.token.lock() = Some((HeaderValue::from_maybe_shared(granted.into_body()).ok()?, asked));
        }
        Some(())
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        header: Option<(&str, HeaderValue)>,
    ) -> Result<Response<Bytes>> {
        let mut request = Request::builder().uri(format!("{}{path}", self.endpoint));
        if method == Method::PUT {
            request = request.header(hyper::header::CONTENT_LENGTH, 0);
        }
        let request = header
            .into_iter()
            .fold(request.method(method), |request, (name, value)| request.header(name, value));
        let exchange = async {
            let (head, body) = self.client.request(request.body(Empty::new())?).await?.into_parts();
            anyhow::Ok(Response::from_parts(head, http::read(body, LARGEST_BODY).await?))
        };
        let outcome = timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("no answer in {TIMEOUT:?}")));
        outcome.with_context(|| format!("cannot reach the metadata service at {}", self.endpoint))
    }
}
