//! What the settings leave to the real metadata service. It changes when the instance is given another profile.

use std::sync::Arc;

use parking_lot::Mutex;

use super::AccessRule;
use crate::model::Base;

/// One answer of the service.
#[derive(Default)]
pub struct Discovered {
    base: Option<Base>,
    nodes_role: Option<String>,
    pub(super) default_role: Option<Arc<AccessRule>>,
}

impl Discovered {
    /// `nodes_role` becomes the default role.
    pub fn new(base: Option<Base>, nodes_role: Option<String>) -> Self {
        let rule = |role| AccessRule::default_role("--discover-default-role", role);
        Self {
            base,
            default_role: nodes_role.as_deref().map(rule),
            nodes_role,
        }
    }

    /// That of the instance profile's account.
    pub fn base(&self) -> Option<&Base> {
        self.base.as_ref()
    }

    /// Known only with `--discover-default-role`.
    pub fn nodes_role(&self) -> Option<String> {
        self.nodes_role.clone()
    }
}

/// The newest answer, which all copies of a policy share.
///
/// Decisions borrow from it, so an answer is never freed. Only an administrator can cause a new one.
#[derive(Clone, Default)]
pub struct LastDiscovered(Arc<Mutex<Option<&'static Discovered>>>);

impl LastDiscovered {
    pub(super) fn get(&self) -> Option<&Discovered> {
        *self.0.lock()
    }

    /// Tells whether the answer is a new one.
    pub fn set(&self, answer: Discovered) -> bool {
        let mut last = self.0.lock();
        let is_new = last
            .is_none_or(|last| last.base != answer.base || last.nodes_role != answer.nodes_role);
        if is_new {
            *last = Some(Box::leak(Box::new(answer)));
        }
        is_new
    }
}

impl From<Discovered> for LastDiscovered {
    fn from(answer: Discovered) -> Self {
        let last = Self::default();
        last.set(answer);
        last
    }
}
