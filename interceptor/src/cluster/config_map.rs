//! Follows some ConfigMaps of one namespace.

use std::{collections::BTreeMap, future, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::ByteString;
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
    pub name: String,
    pub annotations: Texts,
    pub data: Texts,
    pub created: Option<Timestamp>,
}

/// What was last heard of them.
#[derive(Clone, Default)]
pub struct Reading {
    /// By name.
    pub found: BTreeMap<String, Arc<Versioned<ConfigMap>>>,
    /// The cluster's version at the last list or change.
    pub version: u64,
    /// When they were last asked for by a list. What the watch has told since is newer still.
    pub asked: Moment,
}

impl Reading {
    fn take(&mut self, change: Change<Versioned<ConfigMap>>) {
        let named = |one: Versioned<ConfigMap>| (one.object.name.clone(), Arc::new(one));
        match change {
            Change::All(all, asked, version) => {
                let found = all.into_iter().map(named).collect();
                *self = Self {
                    found,
                    version,
                    asked,
                };
            }
            Change::Put(one) => {
                self.version = one.version;
                self.found.extend([named(one)]);
            }
            Change::Gone(one) => {
                self.version = one.version;
                self.found.remove(&one.object.name);
            }
        }
    }
}

/// Those in the `namespace` that have this `name`.
pub fn named(namespace: &str, name: &str) -> Resource {
    Resource {
        namespace: Some(namespace.into()),
        ..Resource::with_field::<ConfigMap>("metadata.name", name)
    }
}

/// Those in the `namespace` that fit a label `selector`.
pub fn labelled(namespace: &str, selector: String) -> Resource {
    Resource {
        namespace: Some(namespace.into()),
        labels: Some(selector),
        ..Resource::all::<ConfigMap>()
    }
}

/// The receiver signals the first reading, and each change.
pub fn follow(
    api: &Arc<Api>,
    wanted: Resource,
    period: Duration,
) -> (Arc<Watch>, watch::Receiver<Reading>) {
    let (latest, readings) = watch::channel(Reading::default());
    let report = move |change| {
        latest.send_modify(|latest| latest.take(change));
        future::ready(())
    };
    let watch = Watch::start(api, wanted, period, Arc::new(Everything), report);
    (watch, readings)
}

/// A ConfigMap as the API server sends it.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RawData {
    metadata: Metadata,
    data: Option<Texts>,
    /// kubectl puts a file here if it is not in UTF-8, as PowerShell's are not.
    binary_data: Option<BTreeMap<String, ByteString>>,
}

impl RawData {
    /// Each key's text.
    pub fn into_texts(self) -> Texts {
        let decode =
            |(key, ByteString(bytes))| (key, encoding_rs::UTF_8.decode(&bytes).0.into_owned());
        let decoded = self.binary_data.into_iter().flatten().map(decode);
        self.data.into_iter().flatten().chain(decoded).collect()
    }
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

    fn from_raw(mut raw: RawData, interest: &SharedInterest) -> Self {
        Self {
            annotations: raw.metadata.kept(interest),
            name: raw.metadata.name.clone(),
            created: raw.metadata.creation_timestamp,
            data: raw.into_texts(),
        }
    }
}
