//! Requests to the API server. Each has a deadline, and none is retried here.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use hyper::{Method, header::CONTENT_TYPE};
use kube::{
    Client, Config,
    core::{Request, params::GetParams},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Keep, Object};

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// A collection of the core API group.
#[derive(Clone)]
pub struct Resource {
    pub plural: &'static str,
    /// A field selector. With one, the collection is small and is listed in one piece.
    pub fields: Option<String>,
}

impl Resource {
    pub fn all<T: Object>() -> Self {
        Self { plural: T::PLURAL, fields: None }
    }

    pub fn with_field<T: Object>(field: &str, value: &str) -> Self {
        Self { plural: T::PLURAL, fields: Some(format!("{field}={value}")) }
    }
}

pub struct Api {
    config: Config,
}

impl Api {
    pub fn new(mut config: Config) -> Arc<Self> {
        config.connect_timeout = Some(Duration::from_secs(3));
        // kube's own retries can stall one call for minutes, unseen.
        config.default_retry = false;
        Arc::new(Self { config })
    }

    /// A client that shares no connection with another, so that none of theirs can stall it.
    pub fn fresh_client(&self) -> Result<Client> {
        Client::try_from(self.config.clone()).context("setting up the API client")
    }

    pub async fn get<T: Object>(
        &self,
        namespace: Option<&str>,
        name: &str,
        keep: &Keep,
    ) -> Result<Option<T>> {
        let within = namespace.map(|namespace| format!("namespaces/{namespace}/")).unwrap_or_default();
        let request =
            Request::new(format!("/api/v1/{within}{}", T::PLURAL)).get(name, &GetParams::default())?;
        match self.send(request).await {
            Ok(raw) => Ok(Some(T::from_raw(raw, keep))),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(error) => Err(describe(error)),
        }
    }

    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(hyper::Request::get(path).body(Vec::new())?).await.map_err(describe)
    }

    pub async fn create<T: DeserializeOwned>(&self, path: &str, object: &Value) -> Result<T> {
        self.write(Method::POST, path, "application/json", object).await
    }

    /// Applies a JSON patch if `patch` is a list, and else a merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        let kind =
            if patch.is_array() { "application/json-patch+json" } else { "application/merge-patch+json" };
        self.write::<serde::de::IgnoredAny>(Method::PATCH, path, kind, patch).await.map(drop)
    }

    async fn write<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        kind: &str,
        body: &Value,
    ) -> Result<T> {
        let request = hyper::Request::builder().method(method).uri(path).header(CONTENT_TYPE, kind);
        self.send(request.body(serde_json::to_vec(body)?)?).await.map_err(describe)
    }

    /// Each takes a new connection. They are rare, and a pooled one may have gone silent.
    async fn send<T: DeserializeOwned>(&self, request: hyper::Request<Vec<u8>>) -> kube::Result<T> {
        within(TIMEOUT, Client::try_from(self.config.clone())?.request(request)).await
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    let late = || kube::Error::Service(format!("no answer within {} s", limit.as_secs()).into());
    tokio::time::timeout(limit, request).await.unwrap_or_else(|_| Err(late()))
}

/// The cause in one line, with the API server's own words.
pub fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => {
            let name = hyper::StatusCode::from_u16(status.code).ok().and_then(|it| it.canonical_reason());
            anyhow!(
                "the API server answered {} {}: {}",
                status.code,
                name.unwrap_or_default(),
                status.message
            )
        }
        kube::Error::Service(cause) => {
            anyhow!("cannot reach the API server: {}", crate::support::http::causes(&*cause))
        }
        other => anyhow!("cannot talk to the API server: {}", crate::support::http::causes(&other)),
    }
}
