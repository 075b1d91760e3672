//! The ways in. Each yields a stream and its caller.

mod socket;

pub use self::socket::{Connection, Listeners, Responder};
