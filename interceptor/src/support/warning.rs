//! A fault that lasts: it is logged when it begins, and shown by `status` until it ends.

use parking_lot::Mutex;
use tracing::warn;

/// The default has no fault, and logs one as it is.
#[derive(Default)]
pub struct Warning {
    /// What the log says first, for a fault that does not name its subject.
    subject: Option<&'static str>,
    fault: Mutex<Option<String>>,
}

impl Warning {
    /// It has no fault, and logs one as the reason for this `subject`.
    pub fn about(subject: &'static str) -> Self {
        Self {
            subject: Some(subject),
            ..Self::default()
        }
    }

    /// Takes the outcome of the latest try.
    pub fn set(&self, fault: Option<String>) {
        let mut current = self.fault.lock();
        match (&*current, &fault, self.subject) {
            (None, Some(why), Some(subject)) => warn!(why, "{subject}"),
            (None, Some(fault), None) => warn!("{fault}"),
            _ => {}
        }
        *current = fault;
    }

    /// The fault, while it lasts.
    pub fn get(&self) -> Option<String> {
        self.fault.lock().clone()
    }
}
