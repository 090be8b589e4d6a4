//! The stack that Linux gives a new process: arguments, environment and auxiliary vector.

use alloc::vec::Vec;
use linux_raw_sys::auxvec::{AT_EXECFN, AT_NULL, AT_PLATFORM, AT_RANDOM};
use zerocopy::IntoBytes;

pub struct Contents<'a> {
    pub arguments: &'a [Vec<u8>],
    pub environment: &'a [Vec<u8>],
    pub executable: &'a [u8],
    pub random: [u8; 16],
    /// The entries that hold no address on this stack.
    pub auxiliary: &'a [(u32, u64)],
}

/// The bytes from the stack pointer up to `top`.
pub fn build(top: u64, contents: &Contents) -> Vec<u8> {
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

    let mut words = Vec::from([arguments.len() as u64]);
    for list in [arguments, environment] {
        words.extend(list.iter().map(|offset| base + offset));
        words.push(0);
    }
    let addresses =
        [(AT_RANDOM, base), (AT_EXECFN, base + executable), (AT_PLATFORM, base + platform)];
    for (key, value) in contents.auxiliary.iter().chain(&addresses).chain(&[(AT_NULL, 0)]) {
        words.extend([u64::from(*key), *value]);
    }

    let mut bytes = Vec::from(words.as_bytes());
    let stack_pointer = (base - bytes.len() as u64) & !15;
    bytes.resize((base - stack_pointer) as usize, 0);
    bytes.extend(strings);
    bytes
}
