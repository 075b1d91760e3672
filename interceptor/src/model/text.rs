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

/// Whether Kubernetes could give a namespace or a service account this name.
pub fn is_object_name(text: &str) -> bool {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    !text.is_empty() && text.bytes().all(is_allowed)
}

/// Whether the key of a label could be spelt so.
pub fn is_label_key(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte);
    !text.is_empty() && text.bytes().all(is_allowed)
}
