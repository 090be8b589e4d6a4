//! The program's files, for gdb to read symbols from. It only ever reads.

use crate::inferiors::Inferiors;
use ratel_abi::debugger::Source;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Where the host has the file that the program knows by a path, if it has that in the clear.
pub type Locate = Box<dyn Fn(&Path) -> Option<PathBuf>>;

/// gdb finds these by a build's id, and few manifests list them.
const DEBUG_FILES: &str = "/usr/lib/debug";

pub enum Opened {
    OnHost(File),
    Copy(Vec<u8>),
}

impl Opened {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::OnHost(file) => Ok(file.metadata()?.len()),
            Self::Copy(bytes) => Ok(bytes.len() as u64),
        }
    }

    pub fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        match self {
            Self::OnHost(file) => file.read_at(into, offset),
            Self::Copy(bytes) => {
                io::Read::read(&mut bytes.get(offset as usize..).unwrap_or_default(), into)
            }
        }
    }
}

/// For a path in `/proc`: the process, and the file's name.
pub fn in_proc(path: &Path) -> Option<(i32, &str)> {
    let mut names = path.strip_prefix("/proc").ok()?.iter().map(OsStr::to_str);
    Some((names.next()??.parse().ok()?, names.next_back()??))
}

fn on_host(path: PathBuf) -> Option<Opened> {
    // A FIFO must not make this wait.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    file.metadata().ok()?.is_file().then_some(Opened::OnHost(file))
}

/// Only the enclave can read a file that is encrypted, or that lies in its memory. The loader's name
/// for a library may lead through links, so a mapped file of the same name will do.
fn in_enclave(inferiors: &mut Inferiors, pid: i32, path: &Path) -> Option<Opened> {
    let maps = inferiors.read_all(pid, Source::Maps);
    let mapped = maps.split(|byte| *byte == b'\n').filter_map(|line| {
        let start = str::from_utf8(line.split(|byte| *byte == b'-').next()?).ok()?;
        let name =
            Path::new(OsStr::from_bytes(&line[line.iter().position(|byte| *byte == b'/')?..]));
        Some((name != path, u64::from_str_radix(start, 16).ok()?))
            .filter(|_| name.file_name() == path.file_name())
    });
    let bytes = inferiors.read_all(pid, Source::MappedFile(mapped.min()?.1));
    (!bytes.is_empty()).then_some(Opened::Copy(bytes))
}

pub fn open(inferiors: &mut Inferiors, pid: i32, locate: &Locate, path: &Path) -> Option<Opened> {
    match in_proc(path) {
        Some((pid, "maps")) => Some(Opened::Copy(inferiors.read_all(pid, Source::Maps))),
        Some((pid, "auxv")) => Some(Opened::Copy(inferiors.read_all(pid, Source::AuxiliaryVector))),
        Some((pid, name @ ("cmdline" | "comm"))) => {
            on_host(format!("/proc/{}/{name}", inferiors.own_view(pid)?).into())
        }
        // The others would describe the host.
        _ if path.starts_with("/proc") => None,
        _ => (locate(path).and_then(on_host))
            .or_else(|| path.starts_with(DEBUG_FILES).then(|| on_host(path.into()))?)
            .or_else(|| in_enclave(inferiors, pid, path)),
    }
}
