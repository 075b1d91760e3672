//! The plain types that every part speaks of. None is serialized: `formats` has types for that.
//!
//! May use: nothing.

pub mod arn;
mod pod;
mod request;
mod secret;
mod session;
mod text;
mod versioned;

pub use self::{
    arn::{Base, InvalidArn, RoleArn},
    pod::{Bypass, Few, MIRROR, Namespace, Pod, ServiceAccount, Texts},
    request::{AssumeRole, Delegation, Narrowing, Request, WebIdentity},
    secret::Secret,
    session::{Failure, FailureKind, Session, Source},
    text::{is_label_key, is_name_character, is_object_name, quote},
    versioned::Versioned,
};
