//! Makes an ELF core from the stream that an enclave gives. The file has holes where memory is zeros.

use super::notes::Notes;
use ratel_abi::core_dump::{Mapping, Process, Record};
use ratel_abi::messages::decode;
use ratel_sgx_arch::PAGE_SIZE;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use zerocopy::IntoBytes;

const HEADER_SIZE: u64 = 64;
const SEGMENT_SIZE: u64 = 56;
const PT_LOAD: u64 = 1;
const PT_NOTE: u64 = 4;
/// From so many segments on, their number is in the first section's header.
const PN_XNUM: u64 = 0xffff;

/// No enclave has a longer record, more mappings or threads, or more memory.
const LONGEST_RECORD: usize = 1 << 20;
const MOST_DESCRIBED: usize = 256 << 20;
const LARGEST_CORE: u64 = 1 << 50;

pub struct ElfWriter {
    file: File,
    /// How much more it may write. As on Linux, holes do not count.
    limit: u64,
    /// The size of the whole core, once that is known.
    end: u64,
    unparsed: Vec<u8>,
    described: usize,
    process: Option<Process>,
    notes: Notes,
    mappings: Vec<Mapping>,
    /// By address: the offset and the size of each part of memory that is in the file. It is there
    /// once the headers have been written.
    places: Option<BTreeMap<u64, (u64, u64)>>,
    is_complete: bool,
    /// Each with one of [`ratel_abi::ocall::denial`].
    pub denied: Vec<(Vec<u8>, u64)>,
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is malformed")
}

impl ElfWriter {
    pub fn new(file: File, limit: u64) -> Self {
        let (end, unparsed, described, process, notes, mappings, places, is_complete, denied) =
            Default::default();
        Self {
            file,
            limit,
            end,
            unparsed,
            described,
            process,
            notes,
            mappings,
            places,
            is_complete,
            denied,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Whether the file is of any use yet.
    pub fn has_headers(&self) -> bool {
        self.places.is_some()
    }

    /// `None` for a report of denied paths alone, which leaves the file empty.
    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    /// Takes the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut all = std::mem::take(&mut self.unparsed);
        all.extend(bytes);
        let mut rest = &all[..];
        while !self.is_complete
            && let Some(after) = self.take_record(rest)?
        {
            rest = after;
        }
        if !self.is_complete {
            self.unparsed = rest.into();
        }
        if self.unparsed.len() > LONGEST_RECORD { Err(malformed()) } else { Ok(()) }
    }

    /// Gives the bytes after it, unless it is not all there yet.
    fn take_record<'a>(&mut self, bytes: &'a [u8]) -> io::Result<Option<&'a [u8]>> {
        let split = |(length, rest): (&[u8; 4], &'a [u8])| {
            rest.split_at_checked(u32::from_le_bytes(*length) as usize)
        };
        let Some((record, mut rest)) = bytes.split_first_chunk().and_then(split) else {
            return Ok(None);
        };
        self.described += if self.places.is_none() { record.len() } else { 0 };
        match (decode(record).filter(|_| self.described <= MOST_DESCRIBED), &self.process) {
            (Some(Record::Memory { address, length }), Some(_)) => {
                let Some(memory) = rest.split_off(..length as usize) else { return Ok(None) };
                self.write_memory(address, memory)?;
            }
            (Some(Record::End), process) => {
                if process.is_some() {
                    self.write_headers()?;
                }
                // Only now, so that gdb never takes what is missing for zeros.
                if self.limit > 0 {
                    self.file.set_len(self.end)?;
                }
                self.is_complete = true;
            }
            _ if self.places.is_some() => return Err(malformed()),
            (Some(Record::Denied(path, kind)), _) => self.denied.push((path, kind)),
            (Some(Record::Process(process)), None) => self.process = Some(process),
            (Some(Record::Thread { tid, blocked_signals, registers }), Some(process)) => {
                self.notes.add_thread(process, tid, blocked_signals, &registers);
                self.described += super::xsave::SIZE;
            }
            (Some(Record::Mapping(mapping)), _) => self.mappings.push(mapping),
            _ => return Err(malformed()),
        }
        Ok(Some(rest))
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let length = self.limit.min(bytes.len() as u64);
        self.limit -= length;
        self.file.write_all_at(&bytes[..length as usize], offset)
    }

    fn write_memory(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_headers()?;
        let place = self.places.iter().find_map(|all| all.range(..=address).next_back());
        let (&start, &(offset, size)) = place.ok_or_else(malformed)?;
        if (address - start).saturating_add(bytes.len() as u64) > size {
            return Err(malformed());
        }
        match bytes.iter().fold(0, |all, byte| all | byte) {
            0 => Ok(()),
            _ => self.write_at(offset + (address - start), bytes),
        }
    }

    /// Unless that has been done.
    fn write_headers(&mut self) -> io::Result<()> {
        if self.places.is_some() {
            return Ok(());
        }
        self.notes.add_files(&self.mappings);
        let (count, mut places) = (self.mappings.len() as u64 + 1, BTreeMap::new());
        let section_at = HEADER_SIZE + count * SEGMENT_SIZE;
        let section = if count < PN_XNUM { &[][..] } else { &[0, 0, 0, 0, 0, count << 32, 0, 0] };
        let (notes_at, notes) = (section_at + section.as_bytes().len() as u64, &self.notes.0);
        let mut segments = vec![[PT_NOTE, notes_at, 0, 0, notes.len() as u64, 0, 4]];
        let mut end = (notes_at + notes.len() as u64).next_multiple_of(PAGE_SIZE);
        for &Mapping { start, size, dumped, prot, .. } in &self.mappings {
            // ELF has the bits for reading and for running the other way round.
            let flags = (prot & 1) << 2 | prot & 2 | (prot & 4) >> 2;
            segments.push([PT_LOAD | flags << 32, end, start, 0, dumped, size, PAGE_SIZE]);
            places.insert(start, (end, dumped));
            end = end.checked_add(dumped).filter(|it| *it <= LARGEST_CORE).ok_or_else(malformed)?;
        }
        let (kind, machine, sections) = (4u16, 62u16, u16::from(!section.is_empty()));
        let header = [
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
            [kind, machine, 1, 0].as_bytes(),
            [0, HEADER_SIZE, section_at * u64::from(sections)].as_bytes(),
            [0, 0, HEADER_SIZE as u16, SEGMENT_SIZE as u16].as_bytes(),
            [count.min(PN_XNUM) as u16, 64 * sections, sections, 0].as_bytes(),
        ]
        .concat();
        let headers = [&header, segments.as_bytes(), section.as_bytes(), notes].concat();
        (self.places, self.end) = (Some(places), end);
        self.write_at(0, &headers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use object::read::elf::{FileHeader, ProgramHeader};
    use object::{LittleEndian, elf::FileHeader64};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use ratel_abi::messages::encode;

    fn framed(record: &Record) -> Vec<u8> {
        let bytes = encode(record);
        [(bytes.len() as u32).as_bytes(), &bytes].concat()
    }

    /// Each mapping holds one of `contents`.
    fn stream(contents: &[Vec<u8>]) -> Vec<u8> {
        let address = |index: usize| (index as u64 + 1) * PAGE_SIZE;
        let mut all = framed(&Record::Process(Process::default()));
        all.extend(framed(&Record::Thread {
            tid: 1,
            blocked_signals: 0,
            registers: Default::default(),
        }));
        for (index, bytes) in contents.iter().enumerate() {
            let (start, dumped) = (address(index), bytes.len() as u64);
            all.extend(framed(&Record::Mapping(Mapping {
                start,
                size: PAGE_SIZE,
                dumped,
                ..Mapping::default()
            })));
        }
        for (index, bytes) in contents.iter().enumerate() {
            all.extend(framed(&Record::Memory {
                address: address(index),
                length: bytes.len() as u32,
            }));
            all.extend(bytes);
        }
        [all, framed(&Record::End), vec![0; 9]].concat()
    }

    fn convert(stream: &[u8], chunk: usize) -> io::Result<Option<Vec<u8>>> {
        let file = tempfile::NamedTempFile::new()?;
        let mut writer = ElfWriter::new(file.reopen()?, 16 << 20);
        stream.chunks(chunk).try_for_each(|part| writer.push(part))?;
        let read = || io::Read::bytes(io::BufReader::new(&file)).take(16 << 20).collect();
        writer.is_complete().then(read).transpose()
    }

    fn loaded(core: &[u8]) -> Vec<Vec<u8>> {
        let elf = FileHeader64::<LittleEndian>::parse(core).unwrap();
        let segments = elf.program_headers(LittleEndian, core).unwrap()[1..].iter();
        segments.map(|it| it.data(LittleEndian, core).unwrap().into()).collect()
    }

    #[test]
    fn more_mappings_than_the_header_can_count() {
        let contents = Vec::from_iter((0..70_000u32).map(|it| it.as_bytes().to_vec()));
        assert!(loaded(&convert(&stream(&contents), 65536).unwrap().unwrap()) == contents);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn memory_comes_out_as_it_went_in(contents: Vec<Vec<u8>>, chunk in 1..5000usize) {
            prop_assert_eq!(loaded(&convert(&stream(&contents), chunk).unwrap().unwrap()), contents);
        }

        #[test]
        fn a_damaged_stream_never_panics_and_a_cut_one_is_incomplete(
            contents: [Vec<u8>; 3],
            at: prop::sample::Index,
            byte: u8,
        ) {
            let mut stream = stream(&contents);
            let at = at.index(stream.len() - 9);
            prop_assert!(convert(&stream[..at], 100).unwrap().is_none());
            stream[at] = byte;
            let _ = convert(&stream, 100);
        }
    }
}
