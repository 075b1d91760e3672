//! Follows one ConfigMap.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;

use super::{Api, Change, Everything, Object, Resource, SharedInterest, Watch, objects::Metadata};
use crate::model::Texts;

/// The part of a ConfigMap that is read.
#[derive(Clone)]
pub struct ConfigMap {
    pub data: Texts,
    pub created: Option<Timestamp>,
}

/// Reports it now and whenever it changes, and `None` when there is no such object.
pub fn follow(
    api: &Arc<Api>,
    namespace: &str,
    name: &str,
    period: Duration,
    report: impl Fn(Option<ConfigMap>) + Send + Sync + 'static,
) -> Arc<Watch> {
    let resource = Resource {
        namespace: Some(namespace.into()),
        ..Resource::with_field::<ConfigMap>("metadata.name", name)
    };
    let report = move |change| match change {
        Change::All(mut all) => report(all.pop()),
        Change::Put(one) => report(Some(one)),
        Change::Gone(_) => report(None),
    };
    Watch::start(api, resource, period, Arc::new(Everything), report)
}

/// As it arrives.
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
