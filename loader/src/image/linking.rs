//! What a program, a script or a library names that it needs. Only its headers are read.

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// As on Linux.
const LONGEST_FIRST_LINE: u64 = 256;

#[derive(Default)]
pub struct Linking {
    pub interpreter: Option<PathBuf>,
    /// The program of `#!/usr/bin/env PROGRAM`.
    pub found_by_env: Option<OsString>,
    /// Those of DT_NEEDED.
    pub libraries: Vec<OsString>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
}

fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn header(file: &ReadCache<File>) -> Option<&FileHeader64<LE>> {
    FileHeader64::parse(file)
        .ok()
        .filter(|it: &&FileHeader64<LE>| it.e_machine(LE) == elf::EM_X86_64)
}

pub fn is_for_x86_64(path: &Path) -> bool {
    open(path).is_some_and(|file| header(&ReadCache::new(file)).is_some())
}

pub fn of(path: &Path) -> Option<Linking> {
    let (file, mut start) = (open(path)?, Vec::new());
    (&file).take(LONGEST_FIRST_LINE).read_to_end(&mut start).ok()?;
    match start.strip_prefix(b"#!") {
        Some(rest) => of_script(rest.split(|byte| *byte == b'\n').next()?),
        None => of_elf(&ReadCache::new(file)),
    }
}

fn of_script(line: &[u8]) -> Option<Linking> {
    let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let interpreter = PathBuf::from(OsStr::from_bytes(words.next()?));
    let program = words.find(|word| word[0] != b'-' && !word.contains(&b'='));
    let found_by_env =
        program.filter(|_| interpreter.ends_with("env")).map(|it| OsStr::from_bytes(it).into());
    Some(Linking { interpreter: Some(interpreter), found_by_env, ..Linking::default() })
}

fn of_elf(file: &ReadCache<File>) -> Option<Linking> {
    let segments = header(file)?.program_headers(LE, file).ok()?;
    let interpreter = segments.iter().find_map(|it| it.interpreter(LE, file).ok()?);
    let dynamic = segments.iter().find_map(|it| it.dynamic(LE, file).ok()?)?;
    let values = |tag| {
        let entries = dynamic.iter().take_while(|entry| entry.d_tag(LE) != elf::DT_NULL);
        entries.filter(move |entry| entry.d_tag(LE) == tag).map(|entry| entry.d_val(LE))
    };
    let (address, end) = (values(elf::DT_STRTAB).next()?, file.len().ok()?);
    let table = segments.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD).find_map(|it| {
        address
            .checked_sub(it.p_vaddr(LE))
            .filter(|at| *at < it.p_filesz(LE))?
            .checked_add(it.p_offset(LE))
    })?;
    let strings = |tag| {
        values(tag).filter_map(|at| file.read_bytes_at_until(table.checked_add(at)?..end, 0).ok())
    };
    let list = |tag| strings(tag).next().map(|bytes| String::from_utf8_lossy(bytes).into());
    Some(Linking {
        interpreter: interpreter.map(|path| OsStr::from_bytes(path).into()),
        found_by_env: None,
        libraries: strings(elf::DT_NEEDED).map(|name| OsStr::from_bytes(name).into()).collect(),
        rpath: list(elf::DT_RPATH),
        runpath: list(elf::DT_RUNPATH),
    })
}
