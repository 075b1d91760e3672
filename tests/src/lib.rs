//! What the harness and the probe share. The probe is the program that test pods run.

pub mod client;
pub mod order;
