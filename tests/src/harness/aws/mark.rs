//! Tells whether a probe has reached the mock, even if the reply was too late or was dropped.

use std::collections::BTreeSet;

use parking_lot::Mutex;

static ARRIVED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A text that only one probe carries.
pub struct Mark(pub String);

impl Mark {
    pub fn unique() -> Self {
        Self(fastrand::u64(..).to_string())
    }

    pub fn has_arrived(&self) -> bool {
        ARRIVED.lock().contains(&self.0)
    }

    pub(super) fn note_arrival(text: &str) {
        ARRIVED.lock().insert(text.into());
    }
}
