//! What a helper knows of the program's descriptors. It must never make a call that could wait for
//! a signal, since no signal reaches it.

use crate::os::call;
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat, fstatfs, major, minor};
use rustix::net::{AddressFamily, sockopt::socket_domain};
use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{RwLock, RwLockReadGuard};

const UNPOISONED: &str = "a panic ends the process";

/// Numbers that are equal modulo this share a record of their changes.
const STRIPES: usize = 64;
/// How many descriptors a helper remembers.
const REMEMBERED: usize = 1024;

/// Their files hold only data, whoever asks. Elsewhere a regular file can wait, or be a command.
pub const PLAIN_FILE_SYSTEMS: [i64; 9] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
    0x2fc1_2fc1, // ZFS
    0x7371_7368, // squashfs
    0xe0f5_e1e2, // EROFS
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A plain file, `/dev/null` or `/dev/zero`.
    File,
    Pipe,
    /// A Unix or Internet one.
    Socket,
    /// A file of `/proc`, by which a thread can change its own security label.
    Control,
    Other,
}

impl Kind {
    fn of(fd: BorrowedFd) -> rustix::io::Result<Self> {
        use AddressFamily as Family;
        let status = fstat(fd)?;
        let device = (major(status.st_rdev), minor(status.st_rdev));
        Ok(match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => match fstatfs(fd)?.f_type {
                system if PLAIN_FILE_SYSTEMS.contains(&system) => Self::File,
                libc::PROC_SUPER_MAGIC => Self::Control,
                _ => Self::Other,
            },
            FileType::CharacterDevice if matches!(device, (1, 3 | 5)) => Self::File,
            FileType::Fifo => Self::Pipe,
            FileType::Socket => match socket_domain(fd)? {
                Family::UNIX | Family::INET | Family::INET6 => Self::Socket,
                _ => Self::Other,
            },
            _ => Self::Other,
        })
    }
}

/// Another process can change this at any time, so it is never remembered.
pub fn is_nonblocking(fd: RawFd) -> bool {
    call::examine(fd, |fd| fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)))
}

#[derive(Default)]
pub struct Changes {
    begun: u64,
    ended: u64,
}

/// Tells helpers when a number may have come to stand for another file.
pub struct Numbers([RwLock<Changes>; STRIPES]);

impl Default for Numbers {
    fn default() -> Self {
        Self(std::array::from_fn(|_| RwLock::default()))
    }
}

/// While this lives, no helper uses the numbers.
pub struct Change<'a>(&'a Numbers, RangeInclusive<u32>);

impl Change<'_> {
    fn note(&self, note: fn(&mut Changes)) {
        for fd in self.1.clone().take(STRIPES) {
            note(&mut self.0.0[fd as usize % STRIPES].write().expect(UNPOISONED));
        }
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.note(|changes| changes.ended += 1);
    }
}

impl Numbers {
    /// Waits for the helpers that are using the numbers.
    pub fn begin_change(&self, fds: RangeInclusive<u32>) -> Change<'_> {
        let change = Change(self, fds);
        change.note(|changes| changes.begun += 1);
        change
    }

    fn hold(&self, fd: RawFd) -> Option<RwLockReadGuard<'_, Changes>> {
        let changes = self.0[fd as usize % STRIPES].try_read().ok();
        changes.filter(|changes| changes.begun == changes.ended)
    }
}

/// One helper's memory: a number, its count of changes, and what it stood for then.
pub struct Kinds(Vec<Option<(RawFd, u64, Kind)>>);

impl Kinds {
    pub fn new() -> Self {
        Self(vec![None; REMEMBERED])
    }

    /// The answer holds while the guard lives.
    pub fn hold<'a>(
        &mut self,
        numbers: &'a Numbers,
        fd: RawFd,
    ) -> Option<(Kind, RwLockReadGuard<'a, Changes>)> {
        let known = &mut self.0[usize::try_from(fd).ok()? % REMEMBERED];
        loop {
            let held = numbers.hold(fd)?;
            let changes = held.ended;
            match *known {
                Some((number, then, kind)) if (number, then) == (fd, changes) => {
                    return Some((kind, held));
                }
                // The look may have to ask a file server, which may be closing a descriptor.
                _ => drop(held),
            }
            *known = Some((fd, changes, call::examine(fd, Kind::of).ok()?));
        }
    }
}
