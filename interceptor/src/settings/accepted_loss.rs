//! The administrator's word that one change may take credentials from pods.

use std::{fmt, str::FromStr};

use anyhow::{Result, ensure};

use crate::model::is_object_name;

/// `NAMESPACE` or `*`. What follows an `@` only makes it differ from one that is spent.
#[derive(Clone)]
pub struct AcceptedLoss(String);

impl AcceptedLoss {
    /// Stands for every namespace.
    pub const ALL: &str = "*";

    /// Whether it is for the pods of this namespace.
    pub fn covers(&self, namespace: &str) -> bool {
        [Self::ALL, namespace].contains(&self.namespace())
    }

    /// Without its suffix.
    pub fn namespace(&self) -> &str {
        self.0.split('@').next().unwrap_or_default()
    }
}

impl FromStr for AcceptedLoss {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let accepted = Self(text.trim().into());
        let namespace = accepted.namespace();
        ensure!(
            namespace == Self::ALL || is_object_name(namespace),
            "it must be a namespace's name, or * for all"
        );
        Ok(accepted)
    }
}

impl fmt::Display for AcceptedLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
