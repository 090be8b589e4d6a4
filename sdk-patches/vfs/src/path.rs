//! Paths as bytes.

/// A path's directory, with its last slash, and the name after that. Either may be empty.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

/// Without the empty ones, and without `.`.
pub fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

pub fn is_dots(name: &[u8]) -> bool {
    matches!(name, b"." | b"..")
}
