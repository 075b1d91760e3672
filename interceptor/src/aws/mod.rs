//! Calls AWS: STS, and the real metadata service.
//!
//! May use: cluster, policy.

mod error;
mod metadata;
mod own_credentials;
mod sts;
mod trust;

pub use self::{
    metadata::{LONGEST_TOKEN_LIFE, MetadataService, Reading, TOKEN_HEADER, TTL_HEADER},
    sts::{Sts, StsSettings},
};
