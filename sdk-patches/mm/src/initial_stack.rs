//! The stack that Linux gives a new process: arguments, environment and auxiliary vector.

use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::auxvec::{AT_EXECFN, AT_NULL, AT_PLATFORM, AT_RANDOM};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

pub struct Contents<'a> {
    pub arguments: &'a [Vec<u8>],
    pub environment: &'a [Vec<u8>],
    pub executable: &'a [u8],
    pub random: [u8; 16],
    /// Those that are addresses on this stack get their values here.
    pub auxiliary: &'a [(u32, u64)],
}

/// Where the parts are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    pub pointer: u64,
    pub auxiliary: Range<u64>,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
}

/// The bytes from the stack pointer up to `top`.
pub fn build(top: u64, contents: &Contents) -> (Vec<u8>, Layout) {
    let mut strings = Vec::from(contents.random);
    let mut add = |text: &[u8]| {
        let offset = strings.len() as u64;
        strings.extend_from_slice(text);
        strings.push(0);
        offset
    };
    let platform = add(b"x86_64");
    let arguments: Vec<u64> = contents.arguments.iter().map(|text| add(text)).collect();
    let environment: Vec<u64> = contents.environment.iter().map(|text| add(text)).collect();
    let executable = add(contents.executable);
    strings.extend_from_slice(&[0; 8]);
    let base = top - strings.len() as u64;
    let first_variable = *environment.first().unwrap_or(&executable);
    let first_argument = *arguments.first().unwrap_or(&first_variable);

    let mut words = Vec::from([arguments.len() as u64]);
    for list in [arguments, environment] {
        words.extend(list.iter().map(|offset| base + offset));
        words.push(0);
    }
    let auxiliary = words.as_bytes().len() as u64;
    for (key, value) in contents.auxiliary.iter().chain(&[(AT_NULL, 0)]) {
        let value = match *key {
            AT_RANDOM => base,
            AT_EXECFN => base + executable,
            AT_PLATFORM => base + platform,
            _ => *value,
        };
        words.extend([u64::from(*key), value]);
    }

    let mut bytes = Vec::from(words.as_bytes());
    let pointer = (base - bytes.len() as u64) & !15;
    let layout = Layout {
        pointer,
        auxiliary: pointer + auxiliary..pointer + bytes.len() as u64,
        arguments: base + first_argument..base + first_variable,
        environment: base + first_variable..base + executable,
    };
    bytes.resize((base - pointer) as usize, 0);
    bytes.extend(strings);
    (bytes, layout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_says_where_each_part_is() {
        let contents = Contents {
            arguments: &[b"a".into(), Vec::new()],
            environment: &[b"B=c".into()],
            executable: b"./a",
            random: [7; 16],
            auxiliary: &[(AT_EXECFN, 0), (6, 4096)],
        };
        let (bytes, layout) = build(0x8000, &contents);
        let at = |range: &Range<u64>| {
            &bytes[(range.start - layout.pointer) as usize..(range.end - layout.pointer) as usize]
        };
        assert_eq!((layout.pointer % 16, layout.pointer + bytes.len() as u64), (0, 0x8000));
        assert_eq!(at(&layout.arguments), b"a\0\0");
        assert_eq!(at(&layout.environment), b"B=c\0");
        let name = layout.environment.end;
        assert_eq!(at(&(name..name + 4)), b"./a\0");
        assert_eq!(at(&layout.auxiliary), [AT_EXECFN.into(), name, 6, 4096, 0, 0].as_bytes());
    }
}
