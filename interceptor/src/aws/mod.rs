//! Calls AWS: STS, and the real metadata service.
//!
//! May use: cluster, policy.

mod error;
mod http_client;
mod made_up;
mod metadata;
mod occupant;
mod options;
mod own_credentials;
mod pod_token;
mod providers;
mod sdk_types;
mod sts;
mod trust;

pub use self::{
    made_up::MadeUpInstance,
    metadata::{
        LONGEST_TOKEN_LIFE, MetadataService, REDISCOVERY, Reading, TOKEN_HEADER, TTL_HEADER,
    },
    occupant::check_address,
    options::InstanceOptions,
    sts::{Sts, StsSettings, capacity as sts_capacity},
};
