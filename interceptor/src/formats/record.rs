//! What a node keeps on disk, for `trace` and `inventory`. It holds no secret.
//!
//! Each file has its version in its name, so a release never opens one that it does not know.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::inventory::Remembered;

/// One [`Line`] after another, as JSON.
pub const KEYS_FILE: &str = "keys-v1.jsonl";
/// A [`StoredInventory`].
pub const INVENTORY_FILE: &str = "inventory-v1.json";

/// One line of the file of keys.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Line {
    Key(Box<GivenKey>),
    /// It adds to what earlier ones have said.
    Coverage(Coverage),
}

/// The first time that one pod was given one access key.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GivenKey {
    pub time: Timestamp,
    pub access_key_id: String,
    /// An ARN, or for one of the node's own keys the role's name.
    pub role: String,
    /// `None` for one of the node's own keys.
    pub session_name: Option<String>,
    pub expires: Option<Timestamp>,
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub workload: String,
    pub service_account: String,
    pub node: String,
    /// The rule, flag or annotation.
    pub by: String,
}

/// The time of which a record is whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// `None` if that is not known.
    pub since: Option<Timestamp>,
    /// The namespaces that have outgrown their share, and since when each is whole.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub namespaces: BTreeMap<String, Timestamp>,
    /// From when to when nothing was recorded.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<(Timestamp, Timestamp)>,
}

impl Coverage {
    /// A record with more is not trusted before them.
    const MOST_GAPS: usize = 32;

    /// That of a record which begins then.
    pub fn beginning(since: Timestamp) -> Self {
        Self {
            since: Some(since),
            ..Self::default()
        }
    }

    /// It says only that nothing was recorded meanwhile.
    pub fn gap(from: Timestamp, to: Timestamp) -> Self {
        Self {
            gaps: vec![(from, to)],
            ..Self::default()
        }
    }

    /// Notes that what a namespace did until then may have been forgotten.
    pub fn cut(&mut self, namespace: &str, until: Timestamp) {
        let whole_since = self.namespaces.entry(namespace.into()).or_insert(until);
        *whole_since = until.max(*whole_since);
    }

    /// Leaves only the time that both cover.
    pub fn narrow(&mut self, other: Self) {
        self.since = self.since.max(other.since);
        other
            .namespaces
            .iter()
            .for_each(|(name, &until)| self.cut(name, until));
        self.gaps.extend(other.gaps);
        let too_many = self.gaps.len().saturating_sub(Self::MOST_GAPS);
        self.since = self
            .since
            .max(self.gaps.drain(..too_many).map(|(_, to)| to).max());
        self.gaps.retain(|&(_, to)| Some(to) > self.since);
        self.namespaces
            .retain(|_, &mut until| Some(until) > self.since);
    }
}

/// The inventory, as it outlives a reboot.
#[derive(Serialize, Deserialize)]
pub struct StoredInventory {
    pub coverage: Coverage,
    pub written: Timestamp,
    pub workloads: Vec<Remembered>,
}

/// Which keys are wanted. Each part that is given must fit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeyQuery {
    pub access_key_id: Option<String>,
    /// A name or an ARN.
    pub role: Option<String>,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    /// Those that were given, or still valid, at that time or later.
    pub since: Option<Timestamp>,
}

/// One agent's answer to a [`KeyQuery`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FoundKeys {
    /// Oldest first.
    pub keys: Vec<GivenKey>,
    /// How many older ones are left out of this answer.
    pub left_out: usize,
    pub coverage: Coverage,
    /// Its pods' calls go past it.
    pub stands_by: bool,
}
