//! The two ways to put a program on an interface.

pub mod filter;
pub mod tcx;

use crate::settings::Attachment;

/// What `wanted` comes to on this kernel.
pub fn possible(wanted: Attachment) -> Attachment {
    if wanted == Attachment::Auto && !tcx::is_supported() {
        Attachment::Filter
    } else {
        wanted
    }
}
