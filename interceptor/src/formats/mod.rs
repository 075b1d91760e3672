//! Everything that another release reads: stored, sent or printed.
//!
//! Here a field's name is a promise. Add fields, with defaults, and never rename or remove one.
//! `fixtures/` has what each release wrote.
//!
//! May use: nothing.

#[macro_use]
mod convert;

pub mod admin;
pub mod boot;
mod call;
mod cause;
pub mod checkpoint;
pub mod exposure;
pub mod history;
pub mod inventory;
pub mod ledger;
pub mod readiness;
pub mod record;
pub mod report;
pub mod revocation;
pub mod server;
pub mod serving;
#[cfg(test)]
mod tests;
pub mod wires;

pub use self::{
    call::{Call, Outcome, Route},
    cause::Cause,
    history::Finding,
};
