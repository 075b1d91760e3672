//! Requests to the API server. Each has a deadline, and none is retried here.

use std::{
    fmt::Debug,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures::future::BoxFuture;
use hyper::{Response, StatusCode, header::RETRY_AFTER};
use kube::{
    Client, Config,
    api::PostParams,
    client::ClientBuilder,
    core::{Request, params::GetParams},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use tower::{BoxError, util::MapResultLayer};

use super::{Object, SharedInterest};

/// For a single object. A pod's call may be waiting behind it.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// The API server itself asks for 32 s at most.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The API server has refused a request, and asks for this wait before the next.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the API server answered 429 Too Many Requests, and asks for a wait of {} s", .0.as_secs())]
pub(super) struct Busy(pub Duration);

/// A collection of the core API group.
#[derive(Clone)]
pub struct Resource {
    pub plural: &'static str,
    /// Without one, the whole cluster's.
    pub namespace: Option<String>,
    /// A field selector. With one, the collection is small and is listed in one piece.
    pub fields: Option<String>,
    /// A label selector.
    pub labels: Option<String>,
    /// With these, a list reads only the objects of those names. The watch still hears of all.
    pub names: Option<Names>,
}

/// Gives the names of the objects to read, anew at each list.
pub type Names = Arc<dyn Fn() -> BoxFuture<'static, Vec<String>> + Send + Sync>;

impl Resource {
    /// Every object of a kind.
    pub fn all<T: Object>() -> Self {
        Self {
            plural: T::PLURAL,
            namespace: None,
            fields: None,
            labels: None,
            names: None,
        }
    }

    /// Those whose `field` has this value.
    pub fn with_field<T: Object>(field: &str, value: &str) -> Self {
        Self {
            fields: Some(format!("{field}={value}")),
            ..Self::all::<T>()
        }
    }
}

/// The API server.
pub struct Api {
    connect: Box<dyn Fn() -> kube::Result<Client> + Send + Sync>,
    /// The client of the creations that are under way.
    creating: Mutex<Weak<Client>>,
}

impl Api {
    pub fn new(mut config: Config) -> Arc<Self> {
        config.connect_timeout = Some(Duration::from_secs(3));
        // kube's own retries can stall one call for minutes, unseen.
        config.default_retry = false;
        Self::reached_by(move || {
            let builder = ClientBuilder::try_from(config.clone())?;
            Ok(builder
                .with_layer(&MapResultLayer::new(fail_if_busy))
                .build())
        })
    }

    /// `connect` makes a client with connections of its own.
    pub fn reached_by(
        connect: impl Fn() -> kube::Result<Client> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            connect: Box::new(connect),
            creating: Mutex::default(),
        })
    }

    /// A client that shares no connection with another, so that none of theirs can stall it.
    pub fn fresh_client(&self) -> Result<Client> {
        (self.connect)().context("setting up the API client")
    }

    /// `None` if there is no such object.
    pub async fn get<T: Object>(
        &self,
        namespace: Option<&str>,
        name: &str,
        interest: &SharedInterest,
    ) -> Result<Option<T>> {
        let request = collection(namespace, T::PLURAL).get(name, &GetParams::default())?;
        let fetch = async move |client: Client| match client.request(request).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
            outcome => outcome.map(Some),
        };
        Ok(self
            .call(fetch)
            .await?
            .map(|raw| T::from_raw(raw, interest)))
    }

    /// Makes one request with the client that it is given.
    pub async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        // Each takes a new connection. They are rare, and a pooled one may have gone silent.
        within(TIMEOUT, request(self.fresh_client()?))
            .await
            .map_err(describe)
    }

    /// Creates an object that has no namespace, such as a review, and returns the answer.
    pub async fn create<K>(&self, object: K) -> Result<K>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let client = self.client_for_creating()?;
        let collection = kube::Api::all(Client::clone(&client));
        within(TIMEOUT, collection.create(&PostParams::default(), &object))
            .await
            .map_err(describe)
    }

    /// Creations that overlap share connections, so a fleet's reviews do not cost a handshake each.
    /// The connections close with the last of them, and so have no time to go silent.
    fn client_for_creating(&self) -> Result<Arc<Client>> {
        let mut creating = self.creating.lock();
        if let Some(client) = creating.upgrade() {
            return Ok(client);
        }
        let client = Arc::new(self.fresh_client()?);
        *creating = Arc::downgrade(&client);
        Ok(client)
    }
}

/// kube drops a refusal's headers, and priority and fairness names its wait only there.
fn fail_if_busy<B>(outcome: Result<Response<B>, BoxError>) -> Result<Response<B>, BoxError> {
    let reply = outcome?;
    let header = reply.headers().get(RETRY_AFTER);
    match header.and_then(|seconds| seconds.to_str().ok()?.parse().ok()) {
        Some(seconds) if reply.status() == StatusCode::TOO_MANY_REQUESTS => {
            Err(Busy(LONGEST_WAIT.min(Duration::from_secs(seconds))).into())
        }
        _ => Ok(reply),
    }
}

/// Makes requests for a collection of the core group.
pub(super) fn collection(namespace: Option<&str>, plural: &str) -> Request {
    Request::new(match namespace {
        Some(namespace) => format!("/api/v1/namespaces/{namespace}/{plural}"),
        None => format!("/api/v1/{plural}"),
    })
}

/// Fails the request if it takes longer than `limit`.
pub(super) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    let late = || kube::Error::Service(format!("no answer within {} s", limit.as_secs()).into());
    tokio::time::timeout(limit, request)
        .await
        .unwrap_or_else(|_| Err(late()))
}

/// The cause in one line, with the API server's own words.
pub fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => {
            let name = StatusCode::from_u16(status.code)
                .ok()
                .and_then(|status| status.canonical_reason());
            anyhow!(
                "the API server answered {} {}: {}",
                status.code,
                name.unwrap_or_default(),
                status.message
            )
        }
        kube::Error::Service(cause) if let Some(&busy) = cause.downcast_ref::<Busy>() => {
            busy.into()
        }
        kube::Error::Service(cause) => {
            anyhow!(
                "cannot reach the API server: {}",
                crate::support::http::causes(&*cause)
            )
        }
        other => anyhow!(
            "cannot talk to the API server: {}",
            crate::support::http::causes(&other)
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use k8s_openapi::api::authentication::v1::TokenReview;

    use super::*;
    use crate::support::http;

    /// It answers every review, and counts its connections.
    fn api_server() -> (Arc<Api>, Arc<AtomicUsize>) {
        let listener = http::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let connections = Arc::new(AtomicUsize::new(0));
        let counted = connections.clone();
        tokio::spawn(http::accept(listener, move |stream, _| {
            counted.fetch_add(1, SeqCst);
            let review = |_| async { http::json(StatusCode::CREATED, &TokenReview::default()) };
            async move { http::serve(&http::server(TIMEOUT), stream, review).await }
        }));
        (Api::new(Config::new(url.parse().unwrap())), connections)
    }

    #[tokio::test]
    async fn a_refusal_keeps_the_wait_that_its_header_names() {
        let listener = http::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(http::accept(listener, |stream, _| async move {
            let refuse = |_| async {
                let mut reply = http::text(StatusCode::TOO_MANY_REQUESTS, "Too many requests");
                reply.headers_mut().insert(RETRY_AFTER, 7.into());
                reply
            };
            http::serve(&http::server(TIMEOUT), stream, refuse).await
        }));
        let api = Api::new(Config::new(url.parse().unwrap()));
        let error = api.create(TokenReview::default()).await.unwrap_err();
        assert_eq!(error.downcast::<Busy>().unwrap().0, Duration::from_secs(7));
    }

    #[tokio::test]
    async fn creations_share_a_connection_only_while_one_is_under_way() {
        let (api, connections) = api_server();
        let under_way = api.client_for_creating().unwrap();
        for _ in 0..3 {
            api.create(TokenReview::default()).await.unwrap();
        }
        assert_eq!(connections.load(SeqCst), 1);

        drop(under_way);
        api.create(TokenReview::default()).await.unwrap();
        assert_eq!(connections.load(SeqCst), 2);
    }
}
