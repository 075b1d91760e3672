//! Calls AWS: STS, and the real metadata service.
//!
//! May use: cluster, policy.

mod error;
mod http_client;
mod metadata;
mod options;
mod own_credentials;
mod pod_token;
mod sdk_types;
mod sts;
mod trust;

pub use self::{
    metadata::{LONGEST_TOKEN_LIFE, MetadataService, Reading, TOKEN_HEADER, TTL_HEADER},
    options::InstanceOptions,
    sts::{Sts, StsSettings, capacity as sts_capacity},
};
