//! Patterns of names. `*` stands for any bytes, `?` for one that is not a dot, and `#` for one or
//! more digits. After a backslash, a byte stands for itself.

use alloc::vec;

pub const SPECIAL: &[u8] = b"*?#\\";

/// Of several patterns that match a name, the one with the most bytes of its own counts.
pub fn narrowness(pattern: &[u8]) -> usize {
    pattern.iter().filter(|byte| !SPECIAL.contains(byte)).count()
}

/// It takes no longer than the two lengths multiplied.
pub fn matches(pattern: &[u8], name: &[u8]) -> bool {
    // For each length: whether the pattern so far matches that much of the name.
    let mut reached = vec![false; name.len() + 1];
    reached[0] = true;
    let mut rest = pattern.iter().copied();
    while let Some(symbol) = rest.next() {
        let literal = if symbol == b'\\' { rest.next() } else { Some(symbol) };
        let mut before = reached[0];
        reached[0] &= symbol == b'*';
        for (at, byte) in name.iter().enumerate() {
            let is_reached = match symbol {
                b'*' => reached[at] || reached[at + 1],
                b'#' => (before || reached[at]) && byte.is_ascii_digit(),
                b'?' => before && *byte != b'.',
                _ => before && Some(*byte) == literal,
            };
            before = core::mem::replace(&mut reached[at + 1], is_reached);
        }
    }
    reached[name.len()]
}
