//! Reads a collection once, and the version from which to watch it.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Client,
    core::{
        ListMeta, Request,
        params::{GetParams, ListParams},
    },
};
use serde::Deserialize;

use super::{
    Object, Resource, SharedInterest,
    api::{collection, describe, within},
};

/// For each request.
const TIMEOUT: Duration = Duration::from_secs(15);
/// kubectl's own size.
const PAGE: u32 = 500;
/// Objects that are read by name. Each at once takes a connection.
const NAMES_AT_ONCE: usize = 4;

#[derive(Deserialize)]
struct Page<Raw> {
    metadata: ListMeta,
    items: Option<Vec<Raw>>,
}

/// The objects are no older than the version.
pub async fn read<T: Object>(
    client: &Client,
    resource: &Resource,
    interest: &SharedInterest,
) -> Result<(Vec<T>, Option<String>)> {
    let request = collection(resource.namespace.as_deref(), resource.plural);
    let Some(names) = &resource.names else {
        return all(client, &request, resource, interest).await;
    };
    let version = page::<T>(client, &request, &ListParams::default().limit(1))
        .await?
        .metadata
        .resource_version;
    let found: Vec<Option<T>> = stream::iter(names().await)
        .map(|name| one(client, &request, name, interest))
        .buffer_unordered(NAMES_AT_ONCE)
        .try_collect()
        .await?;
    Ok((found.into_iter().flatten().collect(), version))
}

async fn all<T: Object>(
    client: &Client,
    request: &Request,
    resource: &Resource,
    interest: &SharedInterest,
) -> Result<(Vec<T>, Option<String>)> {
    let mut params = ListParams {
        // Before 1.31 a list reads every pod from etcd, and each further page would again.
        limit: resource.fields.is_none().then_some(PAGE),
        field_selector: resource.fields.clone(),
        label_selector: resource.labels.clone(),
        ..ListParams::default()
    };
    let mut objects = Vec::new();
    loop {
        let Page { metadata, items } = page::<T>(client, request, &params).await?;
        objects.extend(
            items
                .into_iter()
                .flatten()
                .map(|raw| T::from_raw(raw, interest)),
        );
        params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok((objects, metadata.resource_version));
        }
    }
}

async fn page<T: Object>(
    client: &Client,
    request: &Request,
    params: &ListParams,
) -> Result<Page<T::Raw>> {
    let request = if T::METADATA_ONLY {
        request.list_metadata(params)
    } else {
        request.list(params)
    };
    within(TIMEOUT, client.request(request?))
        .await
        .map_err(describe)
}

async fn one<T: Object>(
    client: &Client,
    request: &Request,
    name: String,
    interest: &SharedInterest,
) -> Result<Option<T>> {
    match within(
        TIMEOUT,
        client.request(request.get(&name, &GetParams::default())?),
    )
    .await
    {
        Ok(raw) => Ok(Some(T::from_raw(raw, interest))),
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        Err(error) => Err(describe(error)),
    }
}
