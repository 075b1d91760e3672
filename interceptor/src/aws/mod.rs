//! Calls AWS.

mod identity;
mod metadata;
mod sts;
mod trust;

pub use self::{
    metadata::Upstream,
    sts::{Sts, StsSettings},
};
