//! `/etc/ld.so.cache`, in which the C library looks up each library's path. Any package that is
//! installed changes it, so an image holds a copy that has only the libraries that the image has.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PATH: &str = "/etc/ld.so.cache";
const MAGIC: [u8; 20] = *b"glibc-ld.so.cache1.1";
/// Before version 2.32 of the C library, a table in this older format came first.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0\0";
const OLD_RECORD_SIZE: usize = 12;
const LITTLE_ENDIAN: u32 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 20],
    count: u32,
    strings_size: u32,
    flags: u32,
    extension_and_unused: [u32; 4],
}

/// The offsets of its strings count from the header's start.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    flags: u32,
    name: u32,
    path: u32,
    os_version: u32,
    capabilities: [u32; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub struct Library<'a> {
    pub flags: u32,
    pub name: &'a [u8],
    pub path: &'a Path,
}

/// In the file's order, which its reader relies on, and without the builds for particular CPUs.
pub fn parse(file: &[u8]) -> Option<Vec<Library<'_>>> {
    let start = match file.strip_prefix(OLD_MAGIC) {
        Some(rest) => {
            let count = u32::read_from_prefix(rest).ok()?.0 as usize;
            (OLD_MAGIC.len() + 4 + count * OLD_RECORD_SIZE).next_multiple_of(8)
        }
        None => 0,
    };
    let file = file.get(start..)?;
    let (header, mut rest) =
        Header::read_from_prefix(file).ok().filter(|it| it.0.magic == MAGIC)?;
    let string =
        |at: u32| Some(CStr::from_bytes_until_nul(file.get(at as usize..)?).ok()?.to_bytes());
    let mut libraries = Vec::new();
    for _ in 0..header.count {
        let record = Record::read_from_bytes(rest.split_off(..size_of::<Record>())?).ok()?;
        let (name, path) = (string(record.name)?, OsStr::from_bytes(string(record.path)?).as_ref());
        libraries.extend((record.capabilities == [0, 0]).then_some(Library {
            flags: record.flags,
            name,
            path,
        }));
    }
    Some(libraries)
}

pub fn write(libraries: &[Library]) -> Vec<u8> {
    let (start, mut strings) =
        (size_of::<Header>() + libraries.len() * size_of::<Record>(), Vec::new());
    let mut add = |string: &[u8]| {
        strings.extend([string, b"\0"].concat());
        (start + strings.len() - string.len() - 1) as u32
    };
    let records = Vec::from_iter(libraries.iter().map(|it| Record {
        flags: it.flags,
        name: add(it.name),
        path: add(it.path.as_os_str().as_bytes()),
        os_version: 0,
        capabilities: [0, 0],
    }));
    let header = Header {
        magic: MAGIC,
        count: libraries.len() as u32,
        strings_size: strings.len() as u32,
        flags: LITTLE_ENDIAN,
        extension_and_unused: [0; 4],
    };
    [header.as_bytes(), records.as_bytes(), &strings].concat()
}
