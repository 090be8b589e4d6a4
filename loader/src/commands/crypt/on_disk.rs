//! A volume's files, for a command that runs outside the enclave.

use super::{errno, explain, failure};
use crate::image::code::printable_path;
use crate::util::encrypted_directory::check_migration;
use crate::util::failure::{Failure, say};
use ratel_syscalls::Errno;
use ratel_volume::*;
use rustix::fs::{FallocateFlags, fallocate};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

const MEMORY: usize = 256 << 20;
/// A run that was killed takes a moment to let go.
const PATIENCE: Duration = Duration::from_secs(2);

/// `path` is empty, or starts with a slash.
pub fn under(top: &Path, path: &[u8]) -> PathBuf {
    OsStr::from_bytes(&[top.as_os_str().as_bytes(), path].concat()).into()
}

pub fn inode_like(found: &Metadata) -> Inode {
    let times = [
        [found.atime(), found.atime_nsec()],
        [found.mtime(), found.mtime_nsec()],
        [found.ctime(), found.ctime_nsec()],
    ];
    let (owner, times) = ([found.uid(), found.gid()], times.map(|time| time.map(|it| it as u64)));
    Inode {
        mode: found.mode(),
        owner,
        links: found.nlink(),
        size: found.len(),
        times,
        ..Inode::default()
    }
}

pub fn now() -> Time {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    [time.as_secs(), time.subsec_nanos().into()]
}

#[derive(Default)]
pub struct OnDisk {
    top: PathBuf,
    root: Option<File>,
    writes: bool,
    /// The other file that was used last.
    last: Option<(Vec<u8>, File)>,
}

impl OnDisk {
    pub fn new(top: &Path) -> Self {
        Self { top: top.into(), ..Self::default() }
    }

    fn open(&self, part: Part, writes: bool, creates: bool) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(writes).create(creates).custom_flags(libc::O_NONBLOCK);
        options.open(under(&self.top, &part.path()))
    }

    fn file(&mut self, part: Part, creates: bool) -> io::Result<&File> {
        let (path, writes) = (part.path(), self.writes && matches!(part, Part::Segment(_)));
        if part == Part::Root {
            return self.root.as_ref().ok_or(io::ErrorKind::NotFound.into());
        }
        let file = match self.last.take().filter(|(known, _)| *known == path) {
            Some((_, file)) => file,
            None => self.open(part, writes, false).or_else(|error| {
                let (Some(root), io::ErrorKind::NotFound, true) =
                    (&self.root, error.kind(), creates)
                else {
                    return Err(error);
                };
                let (like, new) = (root.metadata()?, self.open(part, true, true)?);
                let _ = (
                    new.set_permissions(like.permissions()),
                    fchown(&new, Some(like.uid()), Some(like.gid())),
                );
                Ok(new)
            })?,
        };
        Ok(&self.last.insert((path, file)).1)
    }
}

fn read(file: &File, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
    while let count @ 1.. = file.read_at(into, offset)? {
        (offset, into) = (offset + count as u64, &mut into[count..]);
    }
    into.fill(0);
    Ok(())
}

impl Disk for OnDisk {
    fn open_root(&mut self, access: Access) -> Result<[u32; 2], Errno> {
        (self.root, self.writes) = (None, access >= Access::Write);
        let root = self.open(Part::Root, self.writes, access == Access::Create).map_err(errno)?;
        let began = Instant::now();
        while access != Access::Look
            && let Err(error) = if self.writes { root.try_lock() } else { root.try_lock_shared() }
        {
            match error {
                TryLockError::WouldBlock if began.elapsed() < PATIENCE => {
                    std::thread::sleep(PATIENCE / 100)
                }
                TryLockError::WouldBlock => return Err(Errno::EAGAIN),
                TryLockError::Error(error) => return Err(errno(error)),
            }
        }
        if access == Access::Create && root.metadata().map_err(errno)?.len() == 0 {
            let like = self.top.metadata().map_err(errno)?;
            let _ = fchown(&root, Some(like.uid()), Some(like.gid()));
        }
        self.root.insert(root).metadata().map(|found| [found.uid(), found.gid()]).map_err(errno)
    }

    fn run(&mut self, part: Part, steps: &mut [FileIo]) -> Result<(), Errno> {
        let file = self.file(part, steps.iter().any(FileIo::creates)).map_err(errno)?;
        let if_known = |mode, offset, length| match fallocate(file, mode, offset, length) {
            Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
            outcome => Ok(outcome?),
        };
        let outcome = steps.iter_mut().try_for_each(|step| match step {
            FileIo::Read(offset, into) => read(file, *offset, into),
            FileIo::Write(offset, bytes) => file.write_all_at(bytes, *offset),
            FileIo::Truncate(size) => file.set_len(*size),
            FileIo::Allocate(offset, length) => if_known(FallocateFlags::empty(), *offset, *length),
            FileIo::Punch(offset, length) => {
                if_known(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, *offset, *length)
            }
            FileIo::Flush => file.sync_data(),
        });
        outcome.map_err(errno)
    }

    fn remove_segment(&mut self, number: u32) -> Result<(), Errno> {
        self.last = None;
        fs::remove_file(under(&self.top, &Part::Segment(number).path())).map_err(errno)
    }

    fn random(&mut self, into: &mut [u8]) {
        getrandom::fill(into).expect("the kernel gives random bytes");
    }
}

struct HostDirectory<'a> {
    top: &'a Path,
    /// Files in format 1 are looked for only here.
    wanted: &'a Path,
}

impl Directory for HostDirectory<'_> {
    fn list(&self, path: &[u8]) -> Result<Vec<Listed>, Errno> {
        let mut all = Vec::new();
        for entry in fs::read_dir(under(self.top, path)).map_err(errno)? {
            let entry = entry.map_err(errno)?;
            if entry.path().starts_with(self.wanted) || self.wanted.starts_with(entry.path()) {
                let found = inode_like(&entry.metadata().map_err(errno)?);
                all.push(Listed { name: entry.file_name().into_vec(), found });
            }
        }
        Ok(all)
    }

    fn remove(&self, path: &[u8], is_directory: bool) -> Result<(), Errno> {
        let path = under(self.top, path);
        let outcome = if is_directory { fs::remove_dir(path) } else { fs::remove_file(path) };
        outcome.map_err(errno)
    }

    fn make(&self, path: &[u8]) -> Result<(), Errno> {
        fs::create_dir_all(under(self.top, path)).map_err(errno)
    }

    fn make_writable(&self, path: &[u8]) -> Result<(), Errno> {
        fs::set_permissions(under(self.top, path), fs::Permissions::from_mode(0o700)).map_err(errno)
    }

    fn rename(&self, from: &[u8], to: &[u8]) -> Result<(), Errno> {
        fs::rename(under(self.top, from), under(self.top, to)).map_err(errno)
    }

    fn report(&self, path: &[u8], error: Error) {
        say(format_args!(
            "warning: {} is left out of the directory's new format, since {}\n  \
             help: it now lies under {SET_ASIDE} in that directory; restore it from a backup",
            printable_path(&under(self.top, path)),
            explain(error).0
        ));
    }
}

/// The first key is the one to write under. `wanted` is `top`, or a path under it.
pub fn open(
    keys: &[MasterKey],
    top: &Path,
    wanted: &Path,
    usage: Usage,
    verb: &str,
) -> Result<Volume, Failure> {
    if usage == Usage::Write {
        check_migration(top)?;
    }
    let options = Options {
        keys: &Vec::from_iter(keys.iter().map(|key| key as &dyn Keys)),
        directory: &HostDirectory { top, wanted },
        usage,
        memory: MEMORY,
        top: inode_like(&top.metadata().map_err(|error| failure(verb, top, errno(error)))?),
        now: now(),
        other_homes: Vec::new(),
    };
    match Volume::open(Box::new(OnDisk::new(top)), &options) {
        Ok(volume) if usage == Usage::Write && !volume.is_writable() => {
            Err(failure(verb, top, Errno::EACCES))
        }
        outcome => {
            outcome.map_err(|Refusal { error, path }| failure(verb, &under(top, &path), error))
        }
    }
}
