//! Follows one ConfigMap.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use super::{Api, Change, Everything, Object, Resource, SharedInterest, Watch, objects::Metadata};
use crate::model::Texts;

/// Reports its data now and whenever it changes, and `None` when there is no such object.
pub fn follow(
    api: &Arc<Api>,
    namespace: &str,
    name: &str,
    period: Duration,
    report: impl Fn(Option<Texts>) + Send + Sync + 'static,
) -> Arc<Watch> {
    let resource = Resource {
        namespace: Some(namespace.into()),
        ..Resource::with_field::<Data>("metadata.name", name)
    };
    let report = move |change| match change {
        Change::All(mut all) => report(all.pop().map(|Data(data)| data)),
        Change::Put(Data(data)) => report(Some(data)),
        Change::Gone(_) => report(None),
    };
    Watch::start(api, resource, period, Arc::new(Everything), report)
}

struct Data(Texts);

#[derive(Clone, Deserialize)]
struct RawData {
    metadata: Metadata,
    data: Option<Texts>,
}

impl AsRef<Metadata> for RawData {
    fn as_ref(&self) -> &Metadata {
        &self.metadata
    }
}

impl Object for Data {
    const PLURAL: &'static str = "configmaps";
    const METADATA_ONLY: bool = false;
    type Raw = RawData;

    fn from_raw(raw: RawData, _: &SharedInterest) -> Self {
        Self(raw.data.unwrap_or_default())
    }
}
