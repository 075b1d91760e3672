//! What another release reads.

pub mod report;
