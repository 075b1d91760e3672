//! Plain types.

pub mod arn;
mod call;
mod request;
mod secret;
mod session;

pub use self::{
    arn::{Base, RoleArn},
    call::{Outcome, Route},
    request::{AssumeRole, Delegation, Narrowing, Request, WebIdentity},
    secret::Secret,
    session::{Failure, FailureKind, Session, Source},
};
