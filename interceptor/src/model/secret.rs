//! Text that must not reach a log.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Has no `Display`, and hides from `Debug`. It does serialize, for replies and the checkpoint.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// Only for a reply, a signature or the checkpoint.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
