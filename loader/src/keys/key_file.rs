//! The keys that a key server gives out, and that `ratel crypt` uses.

use crate::util::failure::Failure;
use crate::util::whole_files::{self, Secret};
use std::ops::RangeInclusive;
use std::path::Path;
use zeroize::Zeroizing;

const LENGTHS: RangeInclusive<usize> = 16..=64;
const BOM: &[u8] = "\u{feff}".as_bytes();
pub const WHAT: &str =
    "a key of 16 to 64 bytes, raw or in hexadecimal; `ratel crypt keygen FILE` makes one";

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub fn create(path: &Path) -> Result<(), Failure> {
    let (key, mut text) = (Zeroizing::new(random::<32>()), Zeroizing::new([b'\n'; 65]));
    hex::encode_to_slice(&key[..], &mut text[..64]).expect("each byte has two digits");
    whole_files::create(path, whole_files::SECRET, &text[..])
        .map_err(whole_files::cannot_write(path))
}

pub fn read(path: &Path) -> Result<Secret, Failure> {
    from_bytes(path, &whole_files::read_secret(path, WHAT, 1)?)
}

pub fn from_bytes(path: &Path, file: &[u8]) -> Result<Secret, Failure> {
    parse(file).map_err(|cause| {
        let help = match is_meant_as_hexadecimal(file) {
            // Data may have been encrypted under the bytes of such a file.
            true if LENGTHS.contains(&file.len()) && !is_plain_text(file) => {
                "save only its digits, in ASCII; or if its raw bytes are the key, use what `xxd -p FILE` prints".into()
            }
            true => "save only the key's 32 to 128 hexadecimal digits, in ASCII".into(),
            false => format!("name {WHAT}"),
        };
        Failure::new(format_args!("{} is no key: {cause}", path.display()), help)
    })
}

/// Other text is refused, since an editor could change its line ends and so the key.
fn parse(file: &[u8]) -> Result<Secret, String> {
    let is_text = is_plain_text(file) || is_meant_as_hexadecimal(file);
    let key = if is_text { decode(file)? } else { Zeroizing::new(file.into()) };
    if LENGTHS.contains(&key.len()) { Ok(key) } else { Err(format!("it has {} bytes", key.len())) }
}

/// Each with its offset.
fn without_spaces(file: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let start = if file.starts_with(BOM) { BOM.len() } else { 0 };
    file.iter().copied().enumerate().skip(start).filter(|(_, byte)| !byte.is_ascii_whitespace())
}

fn is_plain_text(file: &[u8]) -> bool {
    without_spaces(file).all(|(_, byte)| byte.is_ascii_graphic())
}

/// It has nearly the digits of the shortest key, or half of them and little else. Fewer than one
/// random key in 10^10 looks like that.
fn is_meant_as_hexadecimal(file: &[u8]) -> bool {
    let digits = file.iter().filter(|byte| byte.is_ascii_hexdigit()).count();
    let others = without_spaces(file).filter(|(_, byte)| *byte != 0).count() - digits;
    digits >= 28 || digits >= 16 && others <= 4
}

fn decode(file: &[u8]) -> Result<Secret, String> {
    let mut digits = Zeroizing::new(Vec::with_capacity(file.len()));
    digits.extend(without_spaces(file).map(|(_, byte)| byte));
    let is_wide = file.iter().filter(|byte| **byte == 0).count() * 3 > file.len();
    match without_spaces(file).find(|(_, byte)| !byte.is_ascii_hexdigit()) {
        None => {
            let mut key = Zeroizing::new(vec![0; digits.len() / 2]);
            match hex::decode_to_slice(&digits[..], &mut key) {
                Ok(()) => Ok(key),
                Err(_) => {
                    Err(format!("it has an odd number of hexadecimal digits, {}", digits.len()))
                }
            }
        }
        Some(_) if !is_meant_as_hexadecimal(file) => {
            Err("it is text, but not pairs of hexadecimal digits".into())
        }
        Some(_) if is_wide => {
            Err("it is hexadecimal in UTF-16 or UTF-32, or padded with NULs".into())
        }
        Some(_) if matches!(digits[..], [b'0', b'x' | b'X', ..]) => Err("it starts with 0x".into()),
        Some((offset, byte)) => {
            let next = file[offset..].utf8_chunks().next().and_then(|it| it.valid().chars().next());
            let stray = next
                .map_or(format!("the byte {byte:#04x}"), |it| format!("U+{:04X}", u32::from(it)));
            Err(format!(
                "it is text with {stray} at offset {offset}, which is no hexadecimal digit"
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_spelling_gives_the_same_key(key in prop::collection::vec(any::<u8>(), LENGTHS)) {
            let (lower, upper) = (hex::encode(&key), hex::encode_upper(&key));
            for file in [key.clone(), format!("{lower}\n").into(), format!("\u{feff}{upper} \r\n\r\n").into()] {
                prop_assert_eq!(parse(&file), Ok(key.clone().into()));
            }
            prop_assert!(parse(&lower.as_bytes()[1..]).is_err() && parse(&key[..15]).is_err());
        }

        #[test]
        fn damaged_hexadecimal_is_never_another_key(
            digits in "([0-9a-f]{2}){8,32}",
            strays in prop::collection::vec((any::<prop::sample::Index>(), "[^0-9a-fA-F]|[\\x00-\\x20\u{a0}\u{200b}\u{feff}]"), 0..2),
            mark in "\u{feff}?",
        ) {
            let mut text = digits.clone();
            for (at, stray) in strays {
                text.insert_str(at.index(text.len() + 1), &stray);
            }
            let wide = |text: &str, order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
            let marked = mark + &digits;
            for file in [text.into_bytes(), wide(&marked, u16::to_le_bytes), wide(&marked, u16::to_be_bytes)] {
                prop_assert!(parse(&file).ok().is_none_or(|key| hex::encode(key) == digits), "{file:?}");
            }
        }
    }
}
