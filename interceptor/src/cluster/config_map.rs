//! Follows one ConfigMap.

use std::{future, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::watch;

use super::{Api, Change, Everything, Object, Resource, SharedInterest, Watch, objects::Metadata};
use crate::{
    model::{Texts, Versioned},
    support::clock::Moment,
};

/// The part of a ConfigMap that is read.
#[derive(Clone)]
pub struct ConfigMap {
    pub data: Texts,
    pub created: Option<Timestamp>,
}

/// What was last heard of it.
#[derive(Clone, Default)]
pub struct Reading {
    /// `None` if there is no such object.
    pub found: Option<Versioned<ConfigMap>>,
    /// When it was last asked for by a list. What the watch has told since is newer still.
    pub asked: Moment,
}

/// The receiver signals the first reading, and each change.
pub fn follow(
    api: &Arc<Api>,
    namespace: &str,
    name: &str,
    period: Duration,
) -> (Arc<Watch>, watch::Receiver<Reading>) {
    let resource = Resource {
        namespace: Some(namespace.into()),
        ..Resource::with_field::<ConfigMap>("metadata.name", name)
    };
    let (latest, readings) = watch::channel(Reading::default());
    let report = move |change| {
        latest.send_modify(|latest| match change {
            Change::All(mut all, asked) => {
                let found = all.pop();
                *latest = Reading { found, asked };
            }
            Change::Put(one) => latest.found = Some(one),
            Change::Gone(_) => latest.found = None,
        });
        future::ready(())
    };
    let watch = Watch::start(api, resource, period, Arc::new(Everything), report);
    (watch, readings)
}

/// A ConfigMap as the API server sends it.
#[derive(Clone, Deserialize)]
pub struct RawData {
    metadata: Metadata,
    data: Option<Texts>,
}

impl AsRef<Metadata> for RawData {
    fn as_ref(&self) -> &Metadata {
        &self.metadata
    }
}

impl Object for ConfigMap {
    const PLURAL: &'static str = "configmaps";
    const METADATA_ONLY: bool = false;
    type Raw = RawData;

    fn from_raw(raw: RawData, _: &SharedInterest) -> Self {
        Self {
            data: raw.data.unwrap_or_default(),
            created: raw.metadata.creation_timestamp,
        }
    }
}
