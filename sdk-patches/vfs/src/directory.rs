//! The records that `getdents` and `getdents64` give.

use alloc::vec::Vec;
use linux_raw_sys::general::__NR_getdents64;
use ratel_syscalls::Call;

const LENGTH_OFFSET: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The type is a record's last byte.
    Old,
    /// The type comes before the name.
    Wide,
}

#[derive(Clone)]
pub struct Entry {
    pub name: Vec<u8>,
    /// Not 0.
    pub inode: u64,
    /// `DT_*`
    pub kind: u32,
}

impl Format {
    /// For `getdents` or `getdents64`.
    pub fn of(call: &Call) -> Self {
        if call.number == __NR_getdents64.into() { Self::Wide } else { Self::Old }
    }

    fn name_offset(self) -> usize {
        LENGTH_OFFSET + 2 + usize::from(self == Self::Wide)
    }

    /// Each record with its name, up to the first that is malformed.
    pub fn records(self, mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
        core::iter::from_fn(move || {
            let length = u16::from_ne_bytes(*bytes.get(LENGTH_OFFSET..)?.first_chunk()?);
            let (record, rest) = bytes.split_at_checked(length.into())?;
            let name = record.get(self.name_offset()..)?.split(|byte| *byte == 0).next()?;
            bytes = rest;
            Some((record, name))
        })
    }

    /// `next` is the position of the entry after it.
    pub fn record(self, Entry { name, inode, kind }: &Entry, next: u64) -> Vec<u8> {
        let length = (LENGTH_OFFSET + 4 + name.len()).next_multiple_of(8);
        let mut record = [*inode, next].map(u64::to_ne_bytes).concat();
        record.extend((length as u16).to_ne_bytes());
        record.resize(length, 0);
        record[self.name_offset()..][..name.len()].copy_from_slice(name);
        let type_offset = if self == Self::Wide { LENGTH_OFFSET + 2 } else { length - 1 };
        record[type_offset] = *kind as u8;
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn records_give_back_their_names(names in prop::collection::vec("[ -~]{1,40}", 0..8)) {
            for format in [Format::Old, Format::Wide] {
                let record = |name: &String| format.record(&Entry { name: name.clone().into(), inode: 1, kind: 8 }, 1);
                let bytes: Vec<u8> = names.iter().flat_map(record).collect();
                let found = format.records(&bytes).map(|(_, name)| name);
                prop_assert!(found.eq(names.iter().map(String::as_bytes)));
            }
        }

        #[test]
        fn any_bytes_give_records_that_start_them(
            bytes in prop::collection::vec(prop_oneof![Just(0), 0..40u8], 0..200),
        ) {
            let records: Vec<_> = Format::Wide.records(&bytes).map(|(record, _)| record).collect();
            prop_assert!(records.iter().all(|record| record.len() > LENGTH_OFFSET));
            prop_assert!(bytes.starts_with(&records.concat()));
        }
    }
}
