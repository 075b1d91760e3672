//! What is said on a daemon's admin socket. Agents of two releases say it to each other in an upgrade.
//!
//! A client sends one [`Command`] as a line of JSON, and reads lines of [`Answer`].

use serde::{Deserialize, Serialize};

use super::record::KeyQuery;

/// `{"Ok": ...}`, or `{"Err": "..."}` with a message for a person.
pub type Answer<T> = Result<T, String>;

/// Each says what it is answered with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Command {
    /// Nothing.
    Alive,
    /// What is outstanding.
    Ready,
    /// Nothing. The agent lets go of the node's lock.
    Yield {
        /// Always true. Without it, an agent of 0.2.0 takes its filters and wires away.
        #[serde(default)]
        keeps_filters: bool,
        /// It will copy the listeners, which an agent of 0.2.0 does not.
        #[serde(default)]
        takes_listeners: bool,
    },
    /// A `Serving`.
    Serving,
    /// A `Status`. A server's has only warnings.
    Status,
    /// An `Inventory`.
    Inventory,
    /// A `RulesHealth`.
    Rules,
    /// A `Holder` for each pod, in a list.
    Holders,
    /// An `Explanation`.
    Explain {
        namespace: String,
        /// Its name, or a workload's as `Kind/name`.
        pod: String,
        /// It tells the pod from an earlier one of that name.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        uid: Option<String>,
        /// Only this one's role and calls count.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        container: Option<String>,
        /// Always true. Without it, an agent of 0.2.0 gives coarser verdicts.
        #[serde(default)]
        reads_any_verdict: bool,
    },
    /// A `Status`, from before the agent forgets its unguarded pods.
    Acknowledge,
    /// A `FoundKeys`.
    Trace(KeyQuery),
    /// A `Tailed` for each call.
    Tail,
    /// A `Flushed`.
    Flush { role: String },
}
