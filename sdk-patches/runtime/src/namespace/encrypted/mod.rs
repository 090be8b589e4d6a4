//! Encrypted and private directories. The host keeps the directories, and for each file or link one
//! of its own, in the format of [`ratel_vault`].

mod file;
mod keys;
mod locks;
mod naming;

pub use file::Encrypted;
pub use keys::check_keys;
pub use locks::{Aside, close};
pub(super) use naming::give_name;

use super::handle::{Contents, Handle};
use super::{MEMORY, Protected, Request, fixed, lookup, plain, proc, unsupported};
use crate::arch::cpu;
use crate::calls::link::{Link, OWN, own_call};
use crate::files::{self, hidden, hidden::HiddenFile};
use alloc::{format, sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::{Mount, walk::ResolvedPath};
use ratel_core::directory::{Entry, Format, is_dots};
use ratel_core::{proc_path, status::Status};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use ratel_vault::{Error, Metadata, may_be_link, names};

/// Another process may be renaming the file that was found.
const ATTEMPTS: usize = 100;
/// Ratel must read a file to write it, and write it to rename it. The header has the real mode.
const OWNERS_RIGHTS: u32 = 0o600;
/// A hostile host could list for ever.
const MOST_ENTRIES: usize = 1 << 21;

/// What the host has at a place.
struct Stored {
    pin: HiddenFile,
    status: Status,
    /// `None` for a directory or a socket.
    file: Option<(Aside, Encrypted, Metadata)>,
}

impl Stored {
    /// Under whatever name.
    fn any(place: &ResolvedPath, writes: bool) -> Result<Self, Errno> {
        let pin = plain::pin(place)?;
        let status = hidden::status(pin.descriptor())?;
        let file = match status.kind() {
            S_IFDIR | S_IFSOCK => None,
            S_IFREG => {
                let aside = Aside::open(pin.descriptor(), status.key(), writes)?;
                let (file, metadata) = Encrypted::open(aside.descriptor(), place, &status)?;
                Some((aside, file, metadata))
            }
            _ => Encrypted::new(place, status.key()).end_run(Error::NotEncrypted),
        };
        Ok(Self { pin, status, file })
    }

    fn at(place: &ResolvedPath, writes: bool) -> Result<Self, Errno> {
        for attempt in 1.. {
            let stored = Self::any(place, writes)?;
            match &stored.file {
                Some((_, file, metadata))
                    if !file::has_name(metadata, place) && attempt == ATTEMPTS =>
                {
                    file.end_run(Error::Altered)
                }
                Some((_, _, metadata)) if !file::has_name(metadata, place) => {}
                _ => return Ok(stored),
            }
        }
        unreachable!("the last attempt returns")
    }

    fn link_target(&self) -> Result<Option<Vec<u8>>, Errno> {
        let link = self.file.as_ref().filter(|(.., metadata)| metadata.is_link());
        let read = |(aside, file, _): &(Aside, Encrypted, _)| {
            file.look(aside.descriptor(), |session| session.read(0, PATH_MAX as usize))
        };
        link.map(read).transpose()
    }
}

pub fn link_target(place: &ResolvedPath) -> Result<Option<Vec<u8>>, Errno> {
    let status: Status = hidden::ask_about(__NR_lstat, &plain::host_path(place))?;
    if status.kind() != S_IFREG || !may_be_link(status.size) {
        return Ok(None);
    }
    Stored::at(place, false)?.link_target()
}

pub(super) fn serve(mut request: Request, place: &ResolvedPath) -> Result<u64, Failure> {
    if names::is_unfinished(proc_path::split(place.beneath()).1) {
        return Err(Errno::EPERM.into());
    }
    let writes = match request.file.act {
        FileOp::Open { flags, .. } if flags & __O_TMPFILE != 0 => {
            return Err(Errno::EOPNOTSUPP.into());
        }
        FileOp::Open { flags, mode } => return open(request.link, place, flags, mode),
        FileOp::MakeSymlink(address) => {
            let target = MEMORY.read_c_string(address, PATH_MAX as usize - 1)?;
            target.first().ok_or(Errno::ENOENT)?;
            return Ok(create(place, S_IFLNK | 0o777, &target).map(|()| 0)?);
        }
        FileOp::MakeNode(mode) if matches!(mode & S_IFMT, 0 | S_IFREG) => {
            return Ok(create(place, S_IFREG | mode, &[]).map(|()| 0)?);
        }
        FileOp::MakeNode(_) => {
            return Err(unsupported(Errno::EPERM, "a FIFO among encrypted files"));
        }
        FileOp::RemoveDirectory if place.inode == 0 => {
            remove_unfinished(place);
            return plain::forward(&mut request, place);
        }
        FileOp::Unlink => {
            let _names = locks::NamesLock::take()?;
            request.link.go_to_the_end();
            return plain::forward(&mut request, place);
        }
        FileOp::MakeDirectory | FileOp::RemoveDirectory => {
            return plain::forward(&mut request, place);
        }
        FileOp::StatFs(_) | FileOp::SetOwnerOrTimes => return plain::forward(&mut request, place),
        act => matches!(act, FileOp::Truncate { .. } | FileOp::SetMode(_)),
    };
    let stored = Stored::at(place, writes)?;
    match (request.file.act, &stored.file) {
        (FileOp::ReadLink { buffer, size }, _) => {
            Ok(proc::give_target(&stored.link_target()?.ok_or(Errno::EINVAL)?, buffer, size)?)
        }
        (FileOp::Truncate { .. }, Some((.., metadata))) if !permits(metadata, W_OK) => {
            Err(Errno::EACCES.into())
        }
        (_, Some((aside, file, _))) => act(&mut request, aside.descriptor(), Some(file)),
        (_, None) => act(&mut request, stored.pin.descriptor(), None),
    }
}

/// By the owner's rights. The host sees to those of others.
fn permits(metadata: &Metadata, wanted: u32) -> bool {
    wanted & !(metadata.mode >> 6) == 0
        || own_call(__NR_geteuid, &[], &mut []) == Ok(0) && wanted & X_OK == 0
}

/// For a file, or for a directory or socket if there is none.
pub(super) fn act(
    request: &mut Request,
    fd: i32,
    file: Option<&Encrypted>,
) -> Result<u64, Failure> {
    let by_link =
        |number, argument: u32| own_call(number, &[OWN, argument.into()], &mut hidden::link_to(fd));
    match (request.file.act, file) {
        (FileOp::SetOwnerOrTimes, _) => request.go_on(),
        (FileOp::Access(wanted @ ..8), Some(file)) if !permits(&file.metadata(fd)?, wanted) => {
            Err(Errno::EACCES.into())
        }
        (FileOp::Access(wanted), _) => Ok(by_link(__NR_access, wanted)?),
        (FileOp::SetMode(mode), None) => Ok(by_link(__NR_chmod, mode)?),
        (FileOp::SetMode(mode), Some(file)) => {
            by_link(__NR_chmod, mode | OWNERS_RIGHTS)?;
            naming::amend(fd, file, |metadata, _| {
                metadata.mode = metadata.mode & S_IFMT | mode & !S_IFMT & 0xffff;
                Ok(())
            })?;
            Ok(0)
        }
        (FileOp::Truncate { length }, Some(file)) => Ok(file.truncate(fd, length).map(|()| 0)?),
        (FileOp::Truncate { .. }, None) => Err(Errno::EISDIR.into()),
        (act, Some(file)) => fixed::answer(&file.status(fd)?, act),
        (act, None) => match hidden::status(fd)? {
            status if matches!(status.kind(), S_IFDIR | S_IFSOCK) => fixed::answer(&status, act),
            _ => Err(Errno::EIO.into()),
        },
    }
}

/// Two names in one directory.
fn call_on_names(
    number: u32,
    directory: i32,
    [old, new]: [&[u8]; 2],
    flags: u32,
) -> Result<u64, Errno> {
    let args = [directory as u64, OWN, directory as u64, OWN + old.len() as u64 + 1, flags.into()];
    own_call(number, &args, &mut [old, b"\0", new].concat())
}

/// The file gets its name only when its header is whole.
fn create(place: &ResolvedPath, mode: u32, contents: &[u8]) -> Result<(), Errno> {
    let (root, rest) = plain::host_parts(place);
    let ((parent, name), mut unfinished) =
        (proc_path::split(&rest), names::unfinished(cpu::random()));
    if place.inode != 0 {
        return Err(Errno::EEXIST);
    }
    let pin = HiddenFile::beneath(&root, parent, O_PATH | O_DIRECTORY, 0)?;
    let directory = pin.descriptor();
    let path = [&hidden::link_to(directory), &b"/"[..], &unfinished].concat();
    let rights = mode & 0o777 | OWNERS_RIGHTS;
    let file = HiddenFile::open(&path, O_RDWR | O_CREAT | O_EXCL, rights.into())?;
    let mut is_moved = false;
    let outcome = hidden::status(file.descriptor()).and_then(|masked| {
        let mode = if mode & S_IFMT == S_IFLNK { mode } else { mode & (S_IFMT | masked.mode) };
        Encrypted::create(file.descriptor(), place, mode, contents)?;
        match call_on_names(__NR_renameat2, directory, [&unfinished, name], RENAME_NOREPLACE) {
            // NFS does not know that flag.
            Err(Errno::EINVAL) => call_on_names(__NR_linkat, directory, [&unfinished, name], 0),
            moved => moved.inspect(|_| is_moved = true),
        }
    });
    if !is_moved {
        let _ = own_call(__NR_unlinkat, &[directory as u64, OWN, 0], &mut unfinished);
    }
    outcome.map(drop)
}

/// What a killed run has left would keep a directory from being removed.
fn remove_unfinished(place: &ResolvedPath) {
    let (root, rest) = plain::host_parts(place);
    let Ok(directory) = HiddenFile::beneath(&root, &rest, O_DIRECTORY, 0) else { return };
    let entries = host_entries(directory.descriptor()).unwrap_or_default();
    if entries.iter().all(|entry| names::is_unfinished(&entry.name)) {
        for mut entry in entries {
            let _ =
                own_call(__NR_unlinkat, &[directory.descriptor() as u64, OWN, 0], &mut entry.name);
        }
    }
}

fn open(link: &mut Link, place: &ResolvedPath, flags: u32, mode: u32) -> Result<u64, Failure> {
    let act = FileOp::Open { flags, mode };
    let must_be_new = act.creates() && flags & O_EXCL != 0;
    let mut is_new = false;
    let stored = loop {
        match if must_be_new && !is_new { Err(Errno::ENOENT) } else { Stored::at(place, false) } {
            Err(Errno::ENOENT) if act.creates() && !is_new => {
                match create(place, S_IFREG | mode, &[]) {
                    Err(Errno::EEXIST) if !must_be_new => break Stored::at(place, false)?,
                    created => is_new = created.map(|()| true)?,
                }
            }
            stored => break stored?,
        }
    };
    // The file may have been made, so the call cannot start over.
    link.go_to_the_end();
    let path = hidden::link_to(stored.pin.descriptor());
    let kept = flags & (O_CLOEXEC | O_NONBLOCK | O_DIRECTORY | O_SYNC);
    let Some((aside, file, metadata)) = stored.file else {
        if act.writes() || act.creates() || stored.status.kind() != S_IFDIR {
            return Err(
                if stored.status.kind() == S_IFDIR { Errno::EISDIR } else { Errno::ENXIO }.into()
            );
        }
        let fd = plain::open_on_host(link, path, kept, 0)?;
        return Ok(Handle::install(
            fd,
            place,
            flags,
            Contents::Directory(Default::default()),
            None,
        ));
    };
    drop(aside);
    let reads = flags & O_PATH == 0 && flags & O_ACCMODE != O_WRONLY;
    let wanted = if reads { R_OK } else { 0 } | if act.writes() { W_OK } else { 0 };
    if metadata.is_link() && flags & O_PATH == 0 {
        return Err(Errno::ELOOP.into());
    } else if !is_new && !permits(&metadata, wanted) {
        return Err(Errno::EACCES.into());
    }
    let fd = plain::open_on_host(link, path, kept | if act.writes() { O_RDWR } else { 0 }, 0)?;
    if act.writes() && flags & O_TRUNC != 0 && !is_new {
        file.truncate(fd as i32, 0).inspect_err(|_| files::close(link, fd))?;
    }
    let contents = Contents::File(Arc::new(Protected::Encrypted(file)));
    Ok(Handle::install(fd, place, flags, contents, None))
}

/// `memfd_create`, as a private file that has been removed.
pub fn open_nameless(link: &mut Link, closes_on_exec: bool) -> Result<u64, Failure> {
    let place =
        lookup::place(AT_FDCWD, format!("/tmp/memfd-{:x}", cpu::random()).as_bytes(), false)?;
    if place.mount() != Some(&Mount::Private) {
        return Err(unsupported(Errno::ENOSYS, "memfd_create without a private /tmp"));
    }
    let flags = O_RDWR | O_CREAT | O_EXCL | if closes_on_exec { O_CLOEXEC } else { 0 };
    let outcome = open(link, &place, flags, 0o777);
    let _ = own_call(__NR_unlink, &[OWN], &mut plain::host_path(&place));
    outcome
}

pub fn open_program(place: &ResolvedPath) -> Result<(HiddenFile, Encrypted), Errno> {
    let stored = Stored::at(place, false)?;
    let may_run =
        |(.., metadata): &(_, _, Metadata)| !metadata.is_link() && metadata.mode & 0o111 != 0;
    let (_, file, _) = stored.file.filter(may_run).ok_or(Errno::EACCES)?;
    let _turn = locks::take_turn();
    Ok((HiddenFile::open(&hidden::link_to(stored.pin.descriptor()), O_RDONLY, 0)?, file))
}

/// Without the dots.
fn host_entries(fd: i32) -> Result<Vec<Entry>, Errno> {
    own_call(__NR_lseek, &[fd as u64, 0, SEEK_SET.into()], &mut [])?;
    let (mut entries, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    while entries.len() < MOST_ENTRIES {
        let length =
            own_call(__NR_getdents64, &[fd as u64, OWN, buffer.len() as u64], &mut buffer)?;
        if length == 0 {
            return Ok(entries);
        }
        let records = Format::Wide.records(&buffer[..length as usize]);
        entries.extend(records.filter(|(_, name)| !is_dots(name)).map(|(record, name)| Entry {
            name: name.into(),
            inode: u64::from_ne_bytes(*record.first_chunk().expect("a record starts with it")),
            // Only its header tells a link from a file.
            kind: if u32::from(record[18]) == DT_DIR { DT_DIR } else { DT_UNKNOWN },
        }));
    }
    Err(Errno::EOVERFLOW)
}

/// `fd` is the host's directory.
pub fn entries(fd: i32, place: &ResolvedPath) -> Result<Vec<Entry>, Errno> {
    let key = (place.mount() == Some(&Mount::Private)).then(plain::names_key);
    let entries = host_entries(fd)?.into_iter().filter(|entry| !names::is_unfinished(&entry.name));
    let revealed = entries.filter_map(|entry| match &key {
        Some(key) => Some(Entry { name: names::reveal(key, &entry.name)?, ..entry }),
        None => Some(entry),
    });
    Ok(revealed.collect())
}
