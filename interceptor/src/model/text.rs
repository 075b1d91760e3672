//! Users' text.

/// Enough to recognise a value by.
const LONGEST_QUOTE: usize = 200;

/// A user's text for a message: quoted, with control characters escaped, and not too long.
pub fn quote(text: &str) -> String {
    match text.floor_char_boundary(LONGEST_QUOTE) {
        end if end < text.len() => format!("{:?}...", &text[..end]),
        _ => format!("{text:?}"),
    }
}

/// What IAM allows in role and session names.
pub fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_+=,.@-".contains(character)
}
