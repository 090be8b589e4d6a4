//! Decides, as `execve` does, whether a file can run, and says why not.

use alloc::{vec, vec::Vec};
use core::ops::Range;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::{LittleEndian as LE, pod};
use ratel_sgx_arch::PAGE_SIZE;
use serde::{Deserialize, Serialize};

/// Linux reads this much of a `#!` line.
const HEAD_SIZE: usize = 256;
const MAX_PROGRAM_HEADERS_SIZE: usize = 65536;
const PATH_MAX: u64 = 4096;
const END_OF_USER_SPACE: u64 = 1 << 47;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("it is neither an ELF program nor a script that starts with #!")]
    UnknownFormat,
    #[error("it starts with a byte order mark, which hides its #! line")]
    ByteOrderMark,
    #[error("its #! line names no interpreter, or one longer than 253 bytes")]
    BadInterpreterLine,
    #[error("the file is truncated")]
    Truncated,
    #[error("it is a 32-bit program")]
    ThirtyTwoBit,
    #[error("it is built for a foreign architecture (ELF machine {0})")]
    Foreign(u16),
    #[error("it is an ELF file but not a program")]
    NotAProgram,
    #[error("its ELF headers are malformed")]
    Malformed,
}

impl Unfit {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::UnknownFormat | Self::BadInterpreterLine => {
                "if it is a script, give it a first line such as #!/bin/sh"
            }
            Self::ByteOrderMark => "save it as UTF-8 without a byte order mark",
            Self::Truncated | Self::Malformed => "copy or install it again",
            Self::ThirtyTwoBit | Self::Foreign(_) => "use a build for x86-64 Linux",
            Self::NotAProgram => "link it into an executable first",
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Executable {
    Script { interpreter: Vec<u8>, argument: Option<Vec<u8>> },
    Elf(Elf),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Elf {
    pub position_independent: bool,
    pub entry: u64,
    /// The pages that it covers, at its link addresses.
    pub extent: Range<u64>,
    pub segments: Vec<Segment>,
    pub interpreter: Option<Vec<u8>>,
    pub executable_stack: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub address: u64,
    pub memory_size: u64,
    pub offset: u64,
    pub file_size: u64,
    pub writable: bool,
    pub executable: bool,
}

/// `read` fills a buffer from an offset of a file of `file_size` bytes, and says how far it got.
pub fn identify(
    file_size: u64,
    mut read: impl FnMut(u64, &mut [u8]) -> usize,
) -> Result<Executable, Unfit> {
    let mut head = [0; HEAD_SIZE];
    let length = read(0, &mut head);
    match &head[..length] {
        [b'#', b'!', ..] => script(&head[2..]),
        [0xef, 0xbb, 0xbf, b'#', b'!', ..] => Err(Unfit::ByteOrderMark),
        head if head.starts_with(&elf::ELFMAG) => {
            let read_exact = |offset, length| {
                let mut bytes = vec![0; length];
                let whole = offset <= file_size && read(offset, &mut bytes) == length;
                if whole { Ok(bytes) } else { Err(Unfit::Truncated) }
            };
            program(head, file_size, read_exact).map(Executable::Elf)
        }
        _ => Err(Unfit::UnknownFormat),
    }
}

/// `head` is what follows the `#!`, padded with NULs.
fn script(head: &[u8]) -> Result<Executable, Unfit> {
    let blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let skip_blanks = |text: &[u8]| text.iter().take_while(|byte| blank(byte)).count();
    let end = head.iter().position(|byte| matches!(byte, b'\n' | 0));
    let line = &head[..end.unwrap_or(head.len() - 1)];
    let line = &line[skip_blanks(line)..];
    let (interpreter, rest) = line.split_at(line.iter().position(blank).unwrap_or(line.len()));
    // An argument may be cut short, but not the interpreter's name.
    if interpreter.is_empty() || end.is_none() && rest.is_empty() {
        return Err(Unfit::BadInterpreterLine);
    }
    let rest = &rest[skip_blanks(rest)..];
    let argument = rest.iter().rposition(|byte| !blank(byte)).map(|last| rest[..=last].to_vec());
    Ok(Executable::Script { interpreter: interpreter.to_vec(), argument })
}

fn program(
    head: &[u8],
    file_size: u64,
    mut read: impl FnMut(u64, usize) -> Result<Vec<u8>, Unfit>,
) -> Result<Elf, Unfit> {
    let (header, _) = pod::from_bytes::<FileHeader64<LE>>(head).map_err(|()| Unfit::Truncated)?;
    let machine = header.e_machine.get(LE);
    if header.e_ident.data != elf::ELFDATA2LSB {
        return Err(Unfit::Foreign(machine.0.swap_bytes()));
    }
    if machine != elf::EM_X86_64 && machine != elf::EM_386 {
        return Err(Unfit::Foreign(machine.0));
    }
    if header.e_ident.class != elf::ELFCLASS64 || machine == elf::EM_386 {
        return Err(Unfit::ThirtyTwoBit);
    }
    let kind = header.e_type.get(LE);
    if kind != elf::ET_EXEC && kind != elf::ET_DYN {
        return Err(Unfit::NotAProgram);
    }
    let entry_size = size_of::<ProgramHeader64<LE>>();
    let table_size = usize::from(header.e_phnum.get(LE)) * entry_size;
    if usize::from(header.e_phentsize.get(LE)) != entry_size
        || table_size > MAX_PROGRAM_HEADERS_SIZE
    {
        return Err(Unfit::Malformed);
    }
    let table = read(header.e_phoff.get(LE), table_size)?;
    let table = pod::slice_from_all_bytes::<ProgramHeader64<LE>>(&table);

    let (mut segments, mut interpreter, mut executable_stack) = (Vec::new(), None, false);
    for entry in table.map_err(|()| Unfit::Malformed)? {
        match entry.p_type.get(LE) {
            elf::PT_LOAD => segments.push(segment(entry, file_size)?),
            elf::PT_INTERP if interpreter.is_none() => {
                let length = entry.p_filesz.get(LE).min(PATH_MAX) as usize;
                let mut path = read(entry.p_offset.get(LE), length)?;
                path.truncate(path.iter().position(|byte| *byte == 0).ok_or(Unfit::Malformed)?);
                interpreter = Some(path);
            }
            elf::PT_GNU_STACK => executable_stack = entry.p_flags.get(LE).0 & elf::PF_X.0 != 0,
            _ => {}
        }
    }
    let start = segments.iter().map(|s| s.address).min().ok_or(Unfit::NotAProgram)?;
    let end = segments.iter().map(|s| s.address + s.memory_size).fold(start, u64::max);
    Ok(Elf {
        position_independent: kind == elf::ET_DYN,
        entry: header.e_entry.get(LE),
        extent: start / PAGE_SIZE * PAGE_SIZE..end.next_multiple_of(PAGE_SIZE),
        segments,
        interpreter,
        executable_stack,
    })
}

fn segment(entry: &ProgramHeader64<LE>, size_of_file: u64) -> Result<Segment, Unfit> {
    let flags = entry.p_flags.get(LE).0;
    let segment = Segment {
        address: entry.p_vaddr.get(LE),
        memory_size: entry.p_memsz.get(LE),
        offset: entry.p_offset.get(LE),
        file_size: entry.p_filesz.get(LE),
        writable: flags & elf::PF_W.0 != 0,
        executable: flags & elf::PF_X.0 != 0,
    };
    if segment.file_size > segment.memory_size
        || segment.address.saturating_add(segment.memory_size) > END_OF_USER_SPACE
        || segment.file_size > 0 && segment.address % PAGE_SIZE != segment.offset % PAGE_SIZE
    {
        return Err(Unfit::Malformed);
    }
    if segment.file_size > 0 && segment.offset.saturating_add(segment.file_size) > size_of_file {
        return Err(Unfit::Truncated);
    }
    Ok(segment)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn identify_bytes(file: &[u8]) -> Result<Executable, Unfit> {
        identify(file.len() as u64, |offset, into| crate::read_at(file, offset, into))
    }

    fn script(interpreter: &str, argument: Option<&str>) -> Result<Executable, Unfit> {
        Ok(Executable::Script {
            interpreter: interpreter.into(),
            argument: argument.map(Vec::from),
        })
    }

    #[test]
    fn interpreter_lines_split_as_on_linux() {
        assert_eq!(identify_bytes(b"#!/bin/sh"), script("/bin/sh", None));
        assert_eq!(identify_bytes(b"#! /a \t b  c \nd"), script("/a", Some("b  c")));
        assert_eq!(identify_bytes(b"#!/bin/sh\r\n"), script("/bin/sh\r", None));
        assert_eq!(identify_bytes(b"#!  \n"), Err(Unfit::BadInterpreterLine));
        let long = [b"#!".as_slice(), &[b'a'; 300]].concat();
        assert_eq!(identify_bytes(&long), Err(Unfit::BadInterpreterLine));
    }

    #[test]
    fn a_real_program_is_fit_until_it_is_cut() {
        let file = std::fs::read("/bin/true").unwrap();
        let Ok(Executable::Elf(elf)) = identify_bytes(&file) else { panic!("not an ELF") };
        assert_eq!(elf.interpreter.unwrap(), b"/lib64/ld-linux-x86-64.so.2");
        for length in [4, 63, 100, 5000] {
            assert_eq!(identify_bytes(&file[..length]), Err(Unfit::Truncated), "{length}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn damaged_headers_never_place_a_segment_outside_the_file(
            edits in prop::collection::vec((4..800usize, any::<u8>()), 1..12),
        ) {
            let mut file = std::fs::read("/bin/true").unwrap();
            for (index, byte) in edits {
                file[index] = byte;
            }
            if let Ok(Executable::Elf(elf)) = identify_bytes(&file) {
                for s in &elf.segments {
                    prop_assert!(s.file_size == 0 || s.offset + s.file_size <= file.len() as u64);
                    prop_assert!(elf.extent.start <= s.address);
                    prop_assert!(s.address + s.memory_size <= elf.extent.end);
                }
            }
        }
    }
}
