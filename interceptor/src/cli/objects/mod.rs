//! The objects that `plan`, `who-can` and `export` decide about, from a cluster or from manifests.

mod cluster;
mod manifests;
mod rule_sources;
mod side;
pub mod workloads;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::{cluster::Cluster, rule_sources::RuleSources, side::Side};
use super::{reach::ClusterFlags, release::Release};
use crate::cluster::{Everything, Object, SharedInterest};

#[derive(clap::Args)]
pub struct OriginFlags {
    /// Read these manifests or folders instead of the cluster; - is standard input
    #[arg(short, long, value_name = "PATH")]
    pub filename: Vec<PathBuf>,
    /// Only this namespace of the cluster; for manifests, the namespace of those that name none
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Every namespace of the cluster, as without -n
    #[arg(short = 'A', long, conflicts_with_all = ["namespace", "filename"])]
    all_namespaces: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// Where the objects come from.
pub enum Origin {
    Cluster(Cluster),
    Files(Vec<Value>),
}

impl OriginFlags {
    /// Reads the manifests, if there are any.
    pub async fn open(&self) -> Result<Origin> {
        let namespace = self.namespace.clone();
        if self.filename.is_empty() {
            let client = self.cluster.client().await?;
            return Ok(Origin::Cluster(Cluster { client, namespace }));
        }
        self.refuse_cluster("-f")?;
        let namespace = namespace.as_deref().unwrap_or("default");
        manifests::of_files(&self.filename, namespace).map(Origin::Files)
    }

    /// Fails if a cluster is named, though with this `flag` none is read.
    pub fn refuse_cluster(&self, flag: &str) -> Result<()> {
        ensure!(
            !self.cluster.is_named(),
            "with {flag} no cluster is read, so leave out --kubeconfig, --context and --as"
        );
        Ok(())
    }
}

impl Origin {
    /// The release that is installed, or is among the manifests.
    pub async fn release(&self) -> Result<Option<Release>> {
        let all = match self {
            Self::Cluster(cluster) => Release::all_in(&cluster.client).await?,
            Self::Files(objects) => Release::all_among(objects),
        };
        if let [first, _, ..] = &all[..] {
            super::output::warning(&format!("of several releases, only {first} is read"));
        }
        Ok(all.into_iter().next())
    }

    /// Its sources of rules.
    pub async fn rule_sources(&self, release: Option<&Release>) -> Result<RuleSources> {
        match (self, release) {
            (Self::Files(objects), _) => Ok(RuleSources::among(objects, release)),
            (Self::Cluster(cluster), Some(release)) => {
                RuleSources::of(&cluster.client, release).await
            }
            (Self::Cluster(_), None) => Ok(RuleSources::among(&[], None)),
        }
    }

    /// Namespaces, workloads and, `with_accounts`, service accounts.
    pub async fn objects(self, role_key: &str, with_accounts: bool) -> Result<Vec<Value>> {
        match self {
            Self::Cluster(cluster) => cluster.objects(role_key, with_accounts).await,
            Self::Files(objects) => Ok(objects),
        }
    }
}

/// In the order in which they were read.
pub fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

/// `Kind/name`
pub fn title(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    format!(
        "{}/{}",
        text(&object["kind"]),
        text(&object["metadata"]["name"])
    )
}

/// Reads a `part` of an object. An error names the object.
pub fn parse<T: DeserializeOwned>(part: &Value, of: &Value) -> Result<T> {
    T::deserialize(part).with_context(|| format!("reading {}", title(of)))
}

/// `default` if it names none.
pub fn namespace_of(object: &Value) -> String {
    object["metadata"]["namespace"]
        .as_str()
        .unwrap_or("default")
        .into()
}

/// The same into one of our slim objects.
pub fn read<T: Object>(part: &Value, of: &Value) -> Result<T> {
    let everything: SharedInterest = Arc::new(Everything);
    Ok(T::from_raw(parse(part, of)?, &everything))
}

/// Drops what is most of an object's size, and says nothing of what it will run.
fn tidy(object: &mut Value) {
    object["status"] = Value::Null;
    if let Some(fields) = object.pointer_mut("/metadata/managedFields") {
        *fields = Value::Null;
    }
    drop_nulls(object);
    if let Some(Value::Object(metadata)) = object.get_mut("metadata")
        && let Some(start) = metadata.get("generateName").and_then(Value::as_str)
    {
        let generated = format!("{start}xxxxx");
        metadata.entry("name").or_insert(generated.into());
    }
}

/// To Kubernetes, a key with no value is no key.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
