//! What a volume needs of the host.

use crate::{Commit, Error, Inode, Record};
use alloc::{format, vec::Vec};
use ratel_syscalls::Errno;

pub const ROOT_NAME: &str = "ratel-root";
/// The directory for the files in format 1 that cannot be read.
pub const SET_ASIDE: &str = "ratel-unreadable";

/// One of the host's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part<'a> {
    /// The directory that holds the others. It is only flushed.
    Directory,
    /// The root's two slots, and the log.
    Root,
    Segment(u32),
    /// A file in format 1, by its path. It is only read.
    Old(&'a [u8]),
}

impl Part<'_> {
    /// Empty, or from a slash on.
    pub fn path(self) -> Vec<u8> {
        match self {
            Self::Directory => Vec::new(),
            Self::Root => format!("/{ROOT_NAME}").into(),
            Self::Segment(number) => format!("/ratel-{number:06}").into(),
            Self::Old(path) => path.into(),
        }
    }

    pub fn is_name_of_segment(name: &[u8]) -> bool {
        let digits = name.strip_prefix(b"ratel-").unwrap_or_default();
        digits.len() >= 6 && digits.iter().all(u8::is_ascii_digit)
    }

    /// Whether a name at the top of an encrypted directory is one of the volume's own.
    pub fn is_own_name(name: &[u8]) -> bool {
        [ROOT_NAME, SET_ASIDE].map(str::as_bytes).contains(&name) || Self::is_name_of_segment(name)
    }
}

/// Something to do to a file of the host's. Each pair of numbers is an offset and a length.
pub enum FileIo<'a> {
    /// Zeros stand for what lies past the end.
    Read(u64, &'a mut [u8]),
    Write(u64, &'a [u8]),
    Truncate(u64),
    /// Takes room on the disk, and changes no byte.
    Allocate(u64, u64),
    /// Gives room back. Those bytes are not read again before they are written.
    Punch(u64, u64),
    /// Returns once all that was done to the file would survive a loss of power.
    Flush,
}

impl FileIo<'_> {
    pub fn creates(&self) -> bool {
        matches!(self, Self::Write(..) | Self::Allocate(..))
    }
}

/// How the root's file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// With no lock.
    Look,
    /// With a lock that keeps writers out.
    Read,
    /// With a lock that keeps all others out.
    Write,
    /// The same, and it is made if it is missing.
    Create,
}

pub trait Disk: Send {
    /// Gives the user and the group that own the file.
    fn open_root(&mut self, access: Access) -> Result<[u32; 2], Errno>;

    /// Does the steps in order, up to the first that fails. A missing segment is made if one of
    /// them [`FileIo::creates`], and otherwise gives ENOENT.
    fn run(&mut self, part: Part, steps: &mut [FileIo]) -> Result<(), Errno>;

    fn remove_segment(&mut self, number: u32) -> Result<(), Errno>;

    fn random(&mut self, into: &mut [u8]);

    /// `None` unless a key server keeps the volume's root. The next two are only for such a volume.
    fn record(&mut self) -> Option<Record> {
        None
    }

    /// Takes a new epoch, if the root is still the one that was `seen`. Gives the record after that.
    fn take_epoch(&mut self, seen: &Record) -> Record {
        *seen
    }

    /// For a commit that would survive a loss of power. It may be the same as the last.
    fn advance_root(&mut self, _: Commit) {}

    /// False only in a test of the attack.
    fn encrypts_blocks(&self) -> bool {
        true
    }
}

/// An entry of one of the host's directories.
pub struct Listed {
    pub name: Vec<u8>,
    /// Its mode, owner, links and times, as the host has them.
    pub found: Inode,
}

/// The host's directory, as far as files in format 1 may lie in it. Each path is empty, or starts
/// with a slash.
pub trait Directory {
    /// Leaves out what belongs to another entry of the manifest.
    fn list(&self, path: &[u8]) -> Result<Vec<Listed>, Errno>;

    fn remove(&self, path: &[u8], is_directory: bool) -> Result<(), Errno>;

    /// Makes a directory, unless it is there.
    fn make(&self, path: &[u8]) -> Result<(), Errno>;

    /// Gives a directory the mode 0700.
    fn make_writable(&self, path: &[u8]) -> Result<(), Errno>;

    fn rename(&self, from: &[u8], to: &[u8]) -> Result<(), Errno>;

    /// Tells the user of a file that cannot be read, and that now lies under [`SET_ASIDE`].
    fn report(&self, path: &[u8], cause: Error);
}
