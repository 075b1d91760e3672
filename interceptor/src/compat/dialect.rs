//! The status code of each outcome, and the names of Events and metrics: our own, and those that
//! clients, dashboards and alerts of a previous tool look for.

use hyper::StatusCode;

use super::metrics::{Kiam, Kube2iam};
use crate::{formats::Outcome, support::metrics::Observer};

/// Whose words are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    #[default]
    Interceptor,
    Kube2iam,
    Kiam,
}

/// The `reason` of each Kubernetes Event.
#[derive(Clone, Copy)]
pub struct EventReasons {
    pub refused: &'static str,
    pub no_credentials: &'static str,
}

impl Dialect {
    /// The HTTP status by which this tool tells a pod of an outcome.
    pub fn status(self, outcome: Outcome) -> StatusCode {
        use Outcome::*;
        match (self, outcome) {
            (_, Served | Relayed) => StatusCode::OK,
            (_, NoRole | Blocked) => StatusCode::NOT_FOUND,
            (_, BadToken) => StatusCode::UNAUTHORIZED,
            (_, Limited) => StatusCode::TOO_MANY_REQUESTS,
            (_, BadRequest) => StatusCode::BAD_REQUEST,
            (Self::Interceptor, UnknownCaller | OtherRole) => StatusCode::NOT_FOUND,
            (Self::Interceptor, Refused | StsDenied) => StatusCode::FORBIDDEN,
            (Self::Interceptor, Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
            (Self::Kube2iam, UnknownCaller | Refused) => StatusCode::NOT_FOUND,
            (Self::Kube2iam, OtherRole) => StatusCode::FORBIDDEN,
            (Self::Kube2iam, StsDenied | Unavailable) | (Self::Kiam, _) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        }
    }

    /// What this tool calls its Events.
    pub fn event_reasons(self) -> EventReasons {
        match self {
            Self::Kiam => EventReasons {
                refused: "KiamRoleForbidden",
                no_credentials: "KiamCredentialError",
            },
            _ => EventReasons {
                refused: "RoleRefused",
                no_credentials: "CredentialsUnavailable",
            },
        }
    }

    /// What keeps this tool's main metrics, if it is another than ours.
    pub fn metrics(self) -> Option<Box<dyn Observer>> {
        match self {
            Self::Interceptor => None,
            Self::Kube2iam => Some(Box::new(Kube2iam::new())),
            Self::Kiam => Some(Box::new(Kiam::new())),
        }
    }
}
