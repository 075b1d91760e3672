//! How metrics, `tail` and `explain` describe a call. The sets of words are fixed, which bounds the
//! metrics' labels.

use std::fmt;

use jiff::Timestamp;
use prometheus_client::encoding::{EncodeLabelValue, LabelValueEncoder};
use serde::{Deserialize, Serialize};

/// One request of a pod, and how it was answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    pub time: Timestamp,
    pub cgroup: u64,
    pub route: Route,
    pub outcome: Outcome,
    pub status: u16,
    pub imdsv2: bool,
    pub reason: Option<String>,
}

/// What a request asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Token,
    RoleName,
    Credentials,
    IamInfo,
    /// Only metrics have it, since asking why is no part of a pod's history.
    Explain,
    #[serde(other)]
    Metadata,
}

/// What came of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Served,
    /// Passed to the real service for an exempt pod.
    Relayed,
    NoRole,
    Refused,
    UnknownCaller,
    OtherRole,
    StsDenied,
    Unavailable,
    /// A path that is not on the allow-list.
    Blocked,
    BadToken,
    Limited,
    #[serde(other)]
    BadRequest,
}

macro_rules! spelt_as_in_json {
    ($($word:ty),*) => {$(
        impl fmt::Display for $word {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }

        impl EncodeLabelValue for $word {
            fn encode(&self, encoder: &mut LabelValueEncoder) -> fmt::Result {
                fmt::Write::write_fmt(encoder, format_args!("{self}"))
            }
        }
    )*};
}

spelt_as_in_json!(Route, Outcome, super::Cause, super::report::Diagnosis);
