//! The names and numbers that dashboards and alerts of a previous tool look for.

use hyper::StatusCode;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    #[default]
    Interceptor,
    Kube2iam,
    Kiam,
}

/// The status of each way in which a credential route can fail.
pub struct Statuses {
    pub unknown_pod: StatusCode,
    pub refused: StatusCode,
    pub other_role: StatusCode,
    pub denied: StatusCode,
    pub unavailable: StatusCode,
}

/// The `reason` of each Kubernetes Event.
pub struct Reasons {
    pub refused: &'static str,
    pub no_credentials: &'static str,
}

impl Dialect {
    pub fn statuses(self) -> Statuses {
        use StatusCode as S;
        const ERROR: S = S::INTERNAL_SERVER_ERROR;
        let [unknown_pod, refused, other_role, denied, unavailable] = match self {
            Self::Interceptor => {
                [S::NOT_FOUND, S::FORBIDDEN, S::NOT_FOUND, S::FORBIDDEN, S::SERVICE_UNAVAILABLE]
            }
            Self::Kube2iam => [S::NOT_FOUND, S::NOT_FOUND, S::FORBIDDEN, ERROR, ERROR],
            Self::Kiam => [ERROR; 5],
        };
        Statuses { unknown_pod, refused, other_role, denied, unavailable }
    }

    pub fn reasons(self) -> Reasons {
        match self {
            Self::Kiam => Reasons { refused: "KiamRoleForbidden", no_credentials: "KiamCredentialError" },
            _ => Reasons { refused: "RoleRefused", no_credentials: "CredentialsUnavailable" },
        }
    }
}
