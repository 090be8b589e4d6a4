//! Finds the bytes that would load PKRU or leave the enclave, if a jump landed on them.

use super::{Code, Mapping};
use rangemap::RangeMap;

pub const LENGTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Wrpkru,
    Xrstor,
    Enclu,
}

impl Kind {
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x0f, 0x01, 0xef, ..] => Some(Self::Wrpkru),
            [0x0f, 0x01, 0xd7, ..] => Some(Self::Enclu),
            // The ModRM byte has 5 in its middle field. With a register operand it would be LFENCE.
            [0x0f, 0xae, 0x28..=0x2f | 0x68..=0x6f | 0xa8..=0xaf, ..] => Some(Self::Xrstor),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Wrpkru => "wrpkru",
            Self::Xrstor => "xrstor",
            Self::Enclu => "enclu",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    /// Of the first byte. The others may lie elsewhere in the file.
    pub offset: usize,
    pub kind: Kind,
    /// One of them, if the byte is mapped more than once.
    pub address: u64,
}

/// All on the executable pages, in the file's order.
pub fn find(code: &Code) -> Vec<Pattern> {
    // A later segment replaces an earlier one, and neighbours that continue each other merge.
    let pages = || code.executable_segments().map(Mapping::whole_pages);
    let memory: RangeMap<u64, u64> = pages().map(|pages| (pages.addresses, pages.bias)).collect();
    let merged: Vec<Mapping> =
        memory.into_iter().map(|(addresses, bias)| Mapping { addresses, bias }).collect();

    // Where a pattern can start and lie in one mapping. The segment that owns a byte comes last.
    let mut starts = RangeMap::new();
    for mapping in pages().chain(merged.iter().cloned()).chain(code.executable_segments()) {
        let part = code.part(&mapping);
        if part.len() >= LENGTH {
            starts.insert(part.start..part.end - (LENGTH - 1), mapping.bias);
        }
    }
    let mut found = Vec::new();
    for (range, bias) in starts {
        for offset in memchr::memchr_iter(0x0f, &code.bytes[range.clone()]) {
            let offset = range.start + offset;
            let address = bias.wrapping_add(offset as u64);
            found.extend(Kind::of(&code.bytes[offset..]).map(|kind| Pattern {
                offset,
                kind,
                address,
            }));
        }
    }
    for [low, high] in merged.array_windows() {
        if low.addresses.end == high.addresses.start {
            found.extend(across(code, low, high));
        }
    }
    found.sort_unstable();
    found.dedup_by_key(|pattern| (pattern.offset, pattern.kind));
    found
}

fn across(code: &Code, low: &Mapping, high: &Mapping) -> Option<Pattern> {
    let edge = high.addresses.start;
    let offset_of = |address: u64| {
        address.wrapping_sub(if address < edge { low.bias } else { high.bias }) as usize
    };
    let byte_at = |address| code.bytes.get(offset_of(address)).copied().unwrap_or(0);
    [edge - 2, edge - 1].into_iter().find_map(|address| {
        let kind = Kind::of(&[address, address + 1, address + 2].map(byte_at))?;
        Some(Pattern { offset: offset_of(address), kind, address })
    })
}
