//! Recognises the files under `/proc` that describe a process, where the host would show Ratel.

use ratel_vfs::path::{self, split};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OwnFile {
    Cmdline,
    Environ,
    Auxv,
    Maps,
    Smaps,
    SmapsRollup,
    NumaMaps,
    Stat,
    Statm,
    Status,
    Limits,
    /// `comm`
    Name,
    /// `fdinfo/N`
    DescriptorInfo(i32),
    /// `mem` or `pagemap`
    Memory,
    Executable,
    Descriptor(i32),
    /// `map_files/START-END`
    MappedFile(u64, u64),
    /// `fd` or `fdinfo`
    Descriptors,
    Threads,
    MappedFiles,
}

impl OwnFile {
    pub fn is_link(self) -> bool {
        matches!(self, Self::Executable | Self::Descriptor(_) | Self::MappedFile(..))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The id under `/proc`, which may be that of any of the process's threads.
    pub process: i32,
    pub thread: i32,
    pub file: OwnFile,
}

/// Reads an absolute path as it is written. `pid` and `tid` are the caller's.
pub fn parse(path: &[u8], pid: i32, tid: i32) -> Option<Entry> {
    let mut names = path::names(path.strip_prefix(b"/")?);
    names.next().filter(|name| *name == b"proc")?;
    let (process, mut thread, mut is_thread) = match names.next()? {
        b"self" => (pid, pid, false),
        b"thread-self" => (pid, tid, true),
        id => number(id).map(|id| (id, id, false))?,
    };
    let (mut name, mut next) = (names.next()?, names.next());
    if let (b"task", Some(id), false) = (name, next, is_thread) {
        (thread, is_thread) = (number(id)?, true);
        (name, next) = (names.next()?, names.next());
    }
    let file = match (name, next) {
        (b"task", None) if !is_thread => OwnFile::Threads,
        (b"fd" | b"fdinfo", None) => OwnFile::Descriptors,
        (b"fd", Some(fd)) => OwnFile::Descriptor(number(fd)?),
        (b"fdinfo", Some(fd)) => OwnFile::DescriptorInfo(number(fd)?),
        (b"map_files", None) if !is_thread => OwnFile::MappedFiles,
        (b"map_files", Some(name)) if !is_thread => {
            address_range(name).map(|(start, end)| OwnFile::MappedFile(start, end))?
        }
        (name, None) => by_name(name)?,
        _ => return None,
    };
    let is_directory =
        matches!(file, OwnFile::Descriptors | OwnFile::Threads | OwnFile::MappedFiles);
    let ends_well = is_directory || !matches!(split(path).1, [] | [b'.']);
    (names.next().is_none() && ends_well).then_some(Entry { process, thread, file })
}

/// `is_own` says whether a number is the id of this process or of one of its threads.
pub fn own_file(path: &[u8], is_own: impl Fn(i32) -> bool) -> Option<OwnFile> {
    const SELF: i32 = -1;
    let entry = parse(path, SELF, SELF)?;
    (entry.process == SELF || is_own(entry.process)).then_some(entry.file)
}

/// What a name means directly in a process's directory, unless that is a directory too.
pub fn by_name(name: &[u8]) -> Option<OwnFile> {
    Some(match name {
        b"cmdline" => OwnFile::Cmdline,
        b"environ" => OwnFile::Environ,
        b"auxv" => OwnFile::Auxv,
        b"maps" => OwnFile::Maps,
        b"smaps" => OwnFile::Smaps,
        b"smaps_rollup" => OwnFile::SmapsRollup,
        b"numa_maps" => OwnFile::NumaMaps,
        b"stat" => OwnFile::Stat,
        b"statm" => OwnFile::Statm,
        b"status" => OwnFile::Status,
        b"comm" => OwnFile::Name,
        b"limits" => OwnFile::Limits,
        b"mem" | b"pagemap" => OwnFile::Memory,
        b"exe" => OwnFile::Executable,
        _ => return None,
    })
}

/// An id or a descriptor, spelt as `/proc` accepts it.
pub fn number(name: &[u8]) -> Option<i32> {
    digits(name, 10)?.try_into().ok()
}

/// The name of an entry of `map_files`.
pub fn address_range(name: &[u8]) -> Option<(u64, u64)> {
    let dash = name.iter().position(|byte| *byte == b'-')?;
    let (start, end) = (digits(&name[..dash], 16)?, digits(&name[dash + 1..], 16)?);
    (start < end && (start | end).is_multiple_of(ratel_sgx_arch::PAGE_SIZE)).then_some((start, end))
}

fn digits(name: &[u8], radix: u32) -> Option<u64> {
    if matches!(name, [] | [b'0', _, ..]) {
        return None;
    }
    name.iter().try_fold(0u64, |value, byte| {
        value.checked_mul(radix.into())?.checked_add(char::from(*byte).to_digit(radix)?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_process_is_recognised() {
        let file = |path: &str| own_file(path.as_bytes(), |id| id == 42);
        for path in ["/proc/self/maps", "//proc/./42/maps", "/proc/self/task/42/maps"] {
            assert_eq!(file(path), Some(OwnFile::Maps), "{path}");
        }
        assert_eq!(file("/proc/thread-self/exe"), Some(OwnFile::Executable));
        for path in ["/proc/43/maps", "proc/self/maps", "/proc/self/maps/x", "/proc/self", ""] {
            assert_eq!(file(path), None, "{path}");
        }
    }

    #[test]
    fn a_path_names_a_process_a_thread_and_a_file() {
        let entry =
            |path: &str| parse(path.as_bytes(), 7, 8).map(|e| (e.process, e.thread, e.file));
        assert_eq!(entry("/proc/self/stat"), Some((7, 7, OwnFile::Stat)));
        assert_eq!(entry("/proc/thread-self/fd/3"), Some((7, 8, OwnFile::Descriptor(3))));
        assert_eq!(entry("/proc/5/task/6/fdinfo/0"), Some((5, 6, OwnFile::DescriptorInfo(0))));
        assert_eq!(entry("/proc/5/task/."), Some((5, 5, OwnFile::Threads)));
        assert_eq!(
            entry("/proc/5/map_files/1000-a000"),
            Some((5, 5, OwnFile::MappedFile(0x1000, 0xa000)))
        );
    }

    #[test]
    fn what_linux_would_not_find_is_not_recognised() {
        for path in [
            "/proc/self/exe/",
            "/proc/self/exe/.",
            "/proc/07/stat",
            "/proc/+7/stat",
            "/proc/self/fd/4294967299",
            "/proc/thread-self/task/8/stat",
            "/proc/thread-self/map_files",
            "/proc/self/map_files/01000-2000",
            "/proc/self/net/stat",
            "/proc/stat",
        ] {
            assert_eq!(parse(path.as_bytes(), 7, 8), None, "{path}");
        }
    }
}
