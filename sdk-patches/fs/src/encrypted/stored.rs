//! Finds or makes what the host has at a path.

use super::contents::Contents;
use super::locks::LockFd;
use super::{EncryptedFs, OWNERS_RIGHTS};
use crate::{host_path::HostPath, memory};
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_catalog::{Mount, walk::ResolvedPath};
use ratel_platform::{HostFd, Stat, syscall};
use ratel_syscalls::Errno;
use ratel_vault::{Error, Metadata, names, tag_of};
use ratel_vfs::Caller;

/// Another process may be renaming the file that was found.
const ATTEMPTS: usize = 100;

pub struct Stored {
    pub pin: HostFd,
    /// The host's.
    pub stat: Stat,
    /// `None` for a directory, a socket or a FIFO.
    pub file: Option<StoredFile>,
}

pub struct StoredFile {
    pub fd: LockFd,
    pub contents: Contents,
    pub metadata: Metadata,
}

impl Stored {
    /// `S_IFREG` or the like, as the program is to see it.
    pub fn kind(&self) -> u32 {
        self.file.as_ref().map_or(self.stat.kind(), |file| file.metadata.mode & S_IFMT)
    }
}

impl EncryptedFs {
    /// Whatever names its header has.
    pub(super) fn stored_by_any_name(
        &'static self,
        cx: &Caller,
        path: &ResolvedPath,
        writes: bool,
    ) -> Result<Stored, Errno> {
        let pin = HostPath::of(cx, path)?.pin()?;
        let stat = pin.stat()?;
        let mut contents = Contents::new(self, path, stat.key());
        let file = match stat.kind() {
            S_IFDIR | S_IFSOCK => None,
            // Otherwise the host could make any file seem empty. Another process may be removing it.
            S_IFIFO if path.mount() == Some(&Mount::Private) => match memory::find(cx, path) {
                Ok(found) if found.kind() == S_IFIFO => None,
                _ => return Err(Errno::ENOENT),
            },
            S_IFREG => {
                let fd = self.open_lock_fd(pin.number(), stat.key(), writes)?;
                let metadata = contents.open(fd.number())?;
                Some(StoredFile { fd, contents, metadata })
            }
            _ => contents.end_run(Error::NotEncrypted),
        };
        Ok(Stored { pin, stat, file })
    }

    pub(super) fn stored(
        &'static self,
        cx: &Caller,
        path: &ResolvedPath,
        writes: bool,
    ) -> Result<Stored, Errno> {
        let mut attempts = 1..=ATTEMPTS;
        loop {
            let stored = self.stored_by_any_name(cx, path, writes)?;
            match stored.file.as_ref().filter(|file| !self.has_name(&file.metadata, path)) {
                None => return Ok(stored),
                Some(file) if attempts.next().is_none() => file.contents.end_run(Error::Altered),
                Some(_) => {}
            }
        }
    }

    fn has_name(&self, metadata: &Metadata, path: &ResolvedPath) -> bool {
        // A later version may have moved the directory, so only one that is still there is foreign.
        let directories = &self.run.manifest().encrypted_directories;
        let mut others = directories.iter().filter(|it| *it != path.root());
        let is_foreign = others.any(|other| tag_of(other) == metadata.home);
        metadata.names.contains(&tag_of(path.beneath())) && !is_foreign
            || !self.host.defends(defence::FILE_NAMES)
    }

    /// The file gets its name only when its header is whole.
    pub(super) fn create(
        &'static self,
        cx: &Caller,
        path: &ResolvedPath,
        mode: u32,
        bytes: &[u8],
    ) -> Result<(), Errno> {
        if path.inode != 0 {
            return Err(Errno::EEXIST);
        }
        let (host, on_host) = (self.host, HostPath::of(cx, path)?);
        let ((parent, name), unfinished) =
            (on_host.parent()?, names::unfinished(host.random_word()));
        let (directory, unfinished) = (parent.number(), &unfinished[..]);
        let temporary = [&parent.link(), &b"/"[..], unfinished].concat();
        let rights = mode & 0o777 | OWNERS_RIGHTS;
        let file = HostFd::open(host, &temporary, O_RDWR | O_CREAT | O_EXCL, rights)?;
        let give_name = |number, flags: u32| {
            syscall!(host, number, directory, unfinished, directory, name, flags)
        };
        let mut is_moved = false;
        let outcome = file.stat().and_then(|masked| {
            let mode = if mode & S_IFMT == S_IFLNK { mode } else { mode & (S_IFMT | masked.mode) };
            let metadata = Metadata::new(mode, tag_of(path.root()), path.beneath());
            Contents::new(self, path, (0, 0)).create(file.number(), metadata, bytes)?;
            match give_name(__NR_renameat2, RENAME_NOREPLACE) {
                // NFS does not know that flag.
                Err(Errno::EINVAL) => give_name(__NR_linkat, 0),
                moved => moved.inspect(|_| is_moved = true),
            }
        });
        if !is_moved {
            let _ = syscall!(host, __NR_unlinkat, directory, unfinished, 0);
        }
        outcome.map(drop)
    }
}
