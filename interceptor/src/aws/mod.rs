//! Calls AWS.

mod metadata;
mod own_credentials;
mod sts;
mod trust;

pub use self::{
    metadata::MetadataService,
    sts::{Sts, StsSettings},
};
