//! What a pod can get from the real service before the agent runs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The instance's metadata options, as they were measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MetadataOptions {
    pub requires_tokens: bool,
    /// How far a token travels. A pod with its own network is two hops away.
    pub hop_limit: Option<u8>,
    /// There is no instance, and so no role to reach.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub off_ec2: bool,
}

impl MetadataOptions {
    /// As an instance has them unless it is told otherwise, so that every client works.
    pub const OFF_EC2: Self = Self {
        requires_tokens: false,
        hop_limit: None,
        off_ec2: true,
    };
    /// Whether a pod with its own network reaches the node's role, unless something of ours stops it.
    pub fn leave_gap(self) -> bool {
        !self.off_ec2 && (!self.requires_tokens || self.hop_limit != Some(1))
    }
}

impl fmt::Display for MetadataOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens = if self.requires_tokens {
            "requires tokens"
        } else {
            "allows IMDSv1"
        };
        match self.hop_limit {
            _ if self.off_ec2 => f.write_str("the node is not on EC2"),
            Some(hops) => write!(f, "the instance {tokens}, with a hop limit of {hops}"),
            None => write!(f, "the instance {tokens}, with an unknown hop limit"),
        }
    }
}

/// Whether pods with their own network reach the node's role between a reboot and the agent's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BootGap {
    /// The instance itself keeps them out.
    None,
    /// The instance leaves a gap, and a boot guard closes it.
    Guarded,
    Open,
    #[default]
    #[serde(other)]
    Unknown,
}

impl fmt::Display for BootGap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How to close the gap for good, on new nodes too.
pub const CLOSING_THE_GAP: &str = "require tokens on the instance, with a hop limit of 1";
