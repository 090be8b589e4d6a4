//! The keys that a key server gives out, and that `ratel crypt` uses.

use crate::failure::Failure;
use crate::whole_files;
use std::ops::RangeInclusive;
use std::path::Path;

const LENGTHS: RangeInclusive<usize> = 16..=64;
const WHAT: &str =
    "a key of 16 to 64 bytes, raw or in hexadecimal; `ratel crypt keygen FILE` makes one";

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub fn create(path: &Path) -> Result<(), Failure> {
    let text = hex::encode(random::<32>()) + "\n";
    whole_files::create(path, whole_files::SECRET, text.as_bytes())
        .map_err(whole_files::cannot_write(path))
}

pub fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    parse(&whole_files::read_up_to(path, WHAT, 1)?).map_err(|cause| {
        let path = path.display();
        Failure::new(format_args!("{path} is no key: {cause}"), format_args!("name {WHAT}"))
    })
}

/// Other text is refused, since an editor could change its line ends and so the key.
fn parse(file: &[u8]) -> Result<Vec<u8>, String> {
    let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let digits = Vec::from_iter(text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
    let key = match digits.iter().all(u8::is_ascii_graphic) {
        true => {
            hex::decode(digits).map_err(|_| "it is text, but not pairs of hexadecimal digits")?
        }
        false => file.into(),
    };
    if LENGTHS.contains(&key.len()) { Ok(key) } else { Err(format!("it has {} bytes", key.len())) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::tests::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_spelling_gives_the_same_key(key in prop::collection::vec(any::<u8>(), LENGTHS)) {
            let (lower, upper) = (hex::encode(&key), hex::encode_upper(&key));
            for file in [key.clone(), format!("{lower}\n").into(), format!("\u{feff}{upper} \r\n\r\n").into()] {
                prop_assert_eq!(parse(&file), Ok(key.clone()));
            }
            prop_assert!(parse(&lower.as_bytes()[1..]).is_err() && parse(&key[..15]).is_err());
        }
    }
}
