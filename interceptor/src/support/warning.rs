//! A fault that lasts: it is logged when it begins, and shown by `status` until it ends.

use parking_lot::Mutex;
use tracing::warn;

/// The default has no fault.
#[derive(Default)]
pub struct Warning(Mutex<Option<String>>);

impl Warning {
    /// Takes the outcome of the latest try.
    pub fn set(&self, fault: Option<String>) {
        let mut current = self.0.lock();
        if let (None, Some(fault)) = (&*current, &fault) {
            warn!("{fault}");
        }
        *current = fault;
    }

    /// The fault, while it lasts.
    pub fn get(&self) -> Option<String> {
        self.0.lock().clone()
    }
}
