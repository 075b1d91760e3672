//! An object with its resource version, by which the newer of two copies wins.

/// One copy of an object.
#[derive(Clone, Debug)]
pub struct Versioned<T> {
    pub object: T,
    /// Zero if it is not known.
    pub version: u64,
}

impl<T> Versioned<T> {
    /// A copy that any other replaces.
    pub fn unknown(object: T) -> Self {
        Self { object, version: 0 }
    }
}
