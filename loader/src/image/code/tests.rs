use super::patterns::{self, Kind};
use super::*;
use crate::image::parts;
use crate::image::scan::Scan;
use crate::util::testing::seeded;
use proptest::prelude::*;
use std::collections::{BTreeMap, BTreeSet};

const PAGE: usize = PAGE_SIZE as usize;

/// Offset, address and size.
type Load = (usize, usize, usize);

/// A file with these executable segments. The headers follow the body, and replace its start.
fn file_of(mut body: Vec<u8>, loads: &[Load]) -> Vec<u8> {
    let table = body.len() as u64;
    body[..64].copy_from_slice(&parts::MONITORS[..64]);
    body[32..40].copy_from_slice(&table.to_le_bytes());
    body[40..48].fill(0);
    body[56..58].copy_from_slice(&(loads.len() as u16).to_le_bytes());
    for &(offset, address, size) in loads {
        let words = [1 | 5 << 32, offset, address, 0, size, size, PAGE];
        body.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }
    body
}

/// Maps the segments page by page as a loader does, and looks at every address after each.
fn by_brute_force(file: &[u8], loads: &[Load]) -> BTreeSet<(usize, Kind)> {
    let look = |pages: &BTreeMap<usize, usize>| -> Vec<_> {
        let offset_of =
            |address: usize| Some(pages.get(&(address / PAGE))? * PAGE + address % PAGE);
        let byte_at = |address| offset_of(address).map_or(0, |offset| file[offset]);
        (pages.keys().flat_map(|page| page * PAGE..(page + 1) * PAGE))
            .filter_map(|at| Some((offset_of(at)?, Kind::of(&[at, at + 1, at + 2].map(byte_at))?)))
            .collect()
    };
    let (mut memory, mut found) = (BTreeMap::new(), BTreeSet::new());
    for &(offset, address, size) in loads {
        let pages =
            (address / PAGE..(address + size).div_ceil(PAGE)).zip(offset / PAGE..).collect();
        found.extend(look(&pages));
        memory.extend(pages);
    }
    found.extend(look(&memory));
    found
}

prop_compose! {
    /// Pages with the pieces of patterns at their edges.
    fn any_body()(edges in prop::collection::vec((0..6usize, 0..6usize), 6)) -> Vec<u8> {
        let starts: [&[u8]; 6] = [&[0xef], &[0x01, 0xef], &[0xd7], &[0xae, 0x28], &[0xe8], &[0x0f, 0x01, 0xd7]];
        let ends: [&[u8]; 6] = [&[0x0f], &[0x0f, 0x01], &[0x0f, 0xae], &[0x0f], &[], &[0x0f, 0xae, 0xaf]];
        let page = |(start, end): (usize, usize)| {
            [starts[start], &vec![0x90; PAGE - starts[start].len() - ends[end].len()], ends[end]].concat()
        };
        edges.into_iter().flat_map(page).collect()
    }
}

prop_compose! {
    fn any_load()(page in 1..4usize, place in 0..5usize, into in 0..PAGE, size in 1..2 * PAGE) -> Load {
        (page * PAGE + into, place * PAGE + into, size)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..seeded() })]

    #[test]
    fn every_pattern_in_memory_is_found_once(body in any_body(), loads in prop::collection::vec(any_load(), 1..5)) {
        let file = file_of(body, &loads);
        let found = patterns::find(&Code::parse(&file).unwrap());
        let found: Vec<_> = found.iter().map(|pattern| (pattern.offset, pattern.kind)).collect();
        prop_assert_eq!(found, Vec::from_iter(by_brute_force(&file, &loads)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn a_damaged_file_is_scanned_or_refused(
        changes in prop::collection::vec((0..0x800usize, prop_oneof![Just(0xff), Just(0), any::<u8>()], 1..9usize, any::<bool>()), 1..12),
        cut in prop_oneof![4 => Just(usize::MAX), 1 => 0..0x4000usize],
    ) {
        let mut file = parts::TOOLS[0].1.to_vec();
        file[0x1100..0x1103].copy_from_slice(&[0x0f, 0x01, 0xef]);
        for (at, byte, length, from_the_end) in changes {
            let at = if from_the_end { file.len() - 8 - at } else { at };
            file[at..at + length].fill(byte);
        }
        file.truncate(cut);
        if let Ok(code) = Code::parse(&file) {
            let scan = Scan::of(&code);
            for (pattern, _) in &scan.findings {
                prop_assert_eq!(file[pattern.offset], 0x0f);
                prop_assert!(scan.names.at(pattern.offset).is_none_or(|name| !name.contains(char::is_control)));
            }
        }
    }
}

/// One pass for each segment would take hours.
#[test]
fn bytes_that_every_segment_maps_are_read_once() {
    let mut body = vec![0x90; 4 << 20];
    body[PAGE..][..5].copy_from_slice(&[0x0f, 0x05, 0x0f, 0x01, 0xef]);
    let loads: Vec<Load> =
        (0..65000).map(|n| (0, (n << 23) + n % 7 * PAGE, body.len() - n)).collect();
    let file = file_of(body, &loads);
    let scan = Scan::of(&Code::parse(&file).unwrap());
    assert_eq!((scan.findings.len(), scan.rewritten["syscall"]), (1, 1));
}

#[test]
fn the_patterns_are_those_that_the_decoder_knows() {
    use iced_x86::{Decoder, Mnemonic};
    for [second, third] in (0..=u16::MAX).map(u16::to_le_bytes) {
        let bytes = [0x0f, second, third, 0, 0, 0, 0, 0];
        let expected = match Decoder::new(64, &bytes, 0).decode().mnemonic() {
            Mnemonic::Wrpkru => Some(Kind::Wrpkru),
            Mnemonic::Xrstor => Some(Kind::Xrstor),
            Mnemonic::Enclu => Some(Kind::Enclu),
            _ => None,
        };
        assert_eq!(Kind::of(&bytes), expected, "{bytes:x?}");
    }
}

#[test]
fn names_stay_text() {
    assert_eq!(printable("é \"a\"\n\x1b[2J".as_bytes()), r#"é "a"\n\u{1b}[2J"#);
    assert_eq!(printable(b"a\xffb"), r"a\xffb");
}
